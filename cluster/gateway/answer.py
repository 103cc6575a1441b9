"""An engine's tokens, as the text that the caller sees."""

from collections.abc import Sequence

from cluster.gateway.codec import Codec, Detokenizer
from deployments.engines.contract import Output, Request, Token
from lorafleet.v1 import inference_pb2 as pb

FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


class Answer:
    def __init__(self, request: Request, codec: Codec, stop: Sequence[str]) -> None:
        self._request = request
        self._codec = codec
        self._stop = stop
        self._detokenizer = Detokenizer(codec, request.prompt)
        self._unsent = ""  # text that may yet turn out to begin a stop string
        self._num_tokens = 0

    def add(self, output: Output) -> pb.Generation:
        """The next part. It has a finish reason if the answer ends here."""
        part = pb.Generation()
        for token in output.tokens:
            part.token_ids.append(token.id)
            self._num_tokens += 1
            if token.logprob is not None:
                part.logprobs.append(self._logprob(token))
            if token.id not in self._request.stop_token_ids:
                self._unsent += self._detokenizer.add(token.id)
            if self._stop_index() is not None:
                return self._finish(part, "stop")
        if output.finish_reason:
            self._unsent += self._detokenizer.rest()
            return self._finish(part, output.finish_reason)
        safe = self._safe_length()
        part.text, self._unsent = self._unsent[:safe], self._unsent[safe:]
        return part

    def _finish(self, part: pb.Generation, reason: str) -> pb.Generation:
        end = self._stop_index()
        part.text = self._unsent[:end]
        part.finish_reason = FINISH_REASONS[reason if end is None else "stop"]
        part.usage.prompt_tokens = len(self._request.prompt)
        part.usage.output_tokens = self._num_tokens
        return part

    def _stop_index(self) -> int | None:
        return min((self._unsent.find(s) for s in self._stop if s in self._unsent), default=None)

    def _safe_length(self) -> int:
        longest = max(map(len, self._stop), default=0)
        for start in range(max(len(self._unsent) - longest, 0), len(self._unsent)):
            if any(stop.startswith(self._unsent[start:]) for stop in self._stop):
                return start
        return len(self._unsent)

    def _logprob(self, token: Token) -> pb.TokenLogprob:
        top = [self._logprob(Token(token_id, logprob)) for token_id, logprob in token.top]
        return pb.TokenLogprob(
            token_id=token.id,
            text=self._codec.spell(token.id),
            logprob=token.logprob or 0.0,
            top=top,
        )

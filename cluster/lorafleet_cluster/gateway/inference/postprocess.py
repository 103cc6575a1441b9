"""A prompt, as the beginning of its answers."""

import asyncio
import codecs
from collections.abc import Iterator, Sequence

from lorafleet.v1 import inference_pb2 as pb
from lorafleet_cluster.gateway.events import Part, logprob_message, pack
from lorafleet_cluster.gateway.inference.detokenizer import Decoder, Detokenizer, StopChecker
from lorafleet_cluster.gateway.inference.reasoning import ReasoningParser
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.inference.tool_parsers import ToolParser
from lorafleet_cluster.gateway.request import Options
from lorafleet_deployments.protocol import EngineOutput, EngineRequest, ReasoningTags, Token


class Echo:
    """Made once, and shared by all the prompt's answers."""

    def __init__(self, decoder: Decoder, prompt: str | Sequence[int]) -> None:
        self.text = ""
        self.packed: list[bytes] = []  # its log-probabilities, as a `Part` has them
        self._codec, self._decode = decoder.codec, decoder.decode
        self._prompt = prompt
        self._is_begun = False
        self._is_made = asyncio.Event()

    async def make(self, tokens: Sequence[Token]) -> None:
        """`tokens` are the prompt's, if their log-probabilities were asked for."""
        if not self._is_begun:
            self._is_begun = True
            await self._codec.processors.in_slices(self._codec.share, self._steps(tokens))
            self._is_made.set()
        await self.wait()

    async def wait(self) -> None:
        """For the answer that makes it. If that fails, so does the request."""
        await self._is_made.wait()

    def _steps(self, tokens: Sequence[Token]) -> Iterator[None]:
        prompt, spell = self._prompt, self._codec.spell
        text = self.text = prompt if isinstance(prompt, str) else self._decode(prompt)
        utf8, characters = text.encode(), codecs.getincrementaldecoder("utf-8")("replace")
        position = offset = 0  # in bytes, and in characters
        blocks: list[bytearray] = []
        for token in tokens:
            rated = pb.Generation(prompt_logprobs=[logprob_message(spell, token, offset)])
            pack(blocks, rated.SerializeToString())
            piece = spell(token.id)
            if not utf8.startswith(piece, position):  # the tokenizer added it, or a space to it
                piece = self._decode([token.id]).encode()
            position += len(piece)
            offset = min(offset + len(characters.decode(piece)), len(text))
            yield
        self.packed = list(map(bytes, blocks))


# An engine's tokens, as the reasoning, the text and the calls that the caller sees.


FINISH_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}
PART_TOKENS, PART_LOGPROBS = 128, 256  # at most, so that a part takes a millisecond or two


class OutputProcessor:
    def __init__(
        self,
        index: int,
        request: EngineRequest,
        codec: ModelTokenizer,
        options: Options,
        reader: ToolParser,
        echo: Echo | None = None,
        *,
        is_chat: bool = False,  # its text then stands alone, and does not continue the prompt's
        reasoning: ReasoningTags | None = None,
    ) -> None:
        self.request = request
        self.index = index
        self.is_prompts_first = index % options.n == 0
        self._codec = codec
        self._options = options
        self._reader = reader
        self._echo = echo
        tags = (reasoning.opening, reasoning.closing) if reasoning else ()
        sought = (*options.stop, *reader.markers, *tags)
        decoder = Decoder(codec, options.skip_special_tokens, sought)
        self._detokenizer = Detokenizer(decoder, () if is_chat else request.prompt)
        self._splitter = ReasoningParser(reasoning) if reasoning else None
        self._stops = StopChecker(options.stop)
        self.num_tokens = 0
        self._num_characters = 0

    def cut(self, output: EngineOutput) -> Iterator[EngineOutput]:
        """Into outputs that are short enough for `add`."""
        size = min(PART_TOKENS, PART_LOGPROBS // (1 + (self._options.logprobs or 0)))
        for start in range(0, len(output.tokens), size):
            reason = output.finish_reason if start + size >= len(output.tokens) else None
            yield EngineOutput(output.tokens[start : start + size], reason, output.prompt)

    async def add(self, output: EngineOutput) -> Part:
        """The next part. It has a finish reason if the answer ends here."""
        processors, share = self._codec.processors, self._codec.share
        if self.num_tokens or not (echo := self._echo):
            return await processors.call(share, lambda: Part(self._message(output)))
        is_maker = self.is_prompts_first or self._options.logprobs is None
        await (echo.make(output.prompt) if is_maker else echo.wait())
        return await processors.call(share, lambda: self._echoing(echo, output))

    def _echoing(self, echo: Echo, output: EngineOutput) -> Part:
        self._num_characters = len(echo.text)
        message = self._message(output)
        message.text = echo.text + message.text  # last, as each change would copy it
        return Part(message, echo.packed)

    def _message(self, output: EngineOutput) -> pb.Generation:
        part = pb.Generation(index=self.index)
        if self._options.return_prompt_token_ids and self.is_prompts_first and not self.num_tokens:
            part.prompt_token_ids.extend(self.request.prompt)
        if self._options.max_tokens == 0:
            return self._finish(part, "length")
        for token in output.tokens:
            self._add_token(part, token)
            if self._stops.is_reached or self._reader.is_done:
                return self._finish(part, "stop")
        if output.finish_reason:
            self._add_text(part, self._detokenizer.rest())
            return self._finish(part, "stop" if self._stops.is_reached else output.finish_reason)
        return part

    def _add_token(self, part: pb.Generation, token: Token) -> None:
        part.token_ids.append(token.id)
        self.num_tokens += 1
        if token.logprob is not None:
            part.logprobs.append(logprob_message(self._codec.spell, token, self._num_characters))
        if token.id not in self.request.stop_token_ids:
            self._add_text(part, self._detokenizer.add(token.id))

    def _add_text(self, part: pb.Generation, text: str) -> None:
        self._num_characters += len(text)
        self._sort(part, self._stops.add(text))

    def _sort(self, part: pb.Generation, text: str, is_last: bool = False) -> None:
        if self._splitter:
            thought, text = self._splitter.add(text, is_last)
            part.reasoning_content += thought
        self._reader.read(text, part)

    def _finish(self, part: pb.Generation, reason: str) -> pb.Generation:
        self._sort(part, self._stops.rest(), is_last=True)
        self._reader.finish(part)
        has_called = reason == "stop" and self._reader.num_calls
        part.finish_reason = pb.FINISH_REASON_TOOL_CALLS if has_called else FINISH_REASONS[reason]
        part.usage.prompt_tokens = len(self.request.prompt) if self.is_prompts_first else 0
        part.usage.output_tokens = self.num_tokens
        return part

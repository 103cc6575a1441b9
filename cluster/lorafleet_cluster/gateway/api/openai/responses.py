"""Renders answers as OpenAI's completions and chat completions, whole or as chunks."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from lorafleet.errors import LorafleetError
from lorafleet_cluster.gateway.api.dialect import render_served, server_sent_events
from lorafleet_cluster.gateway.api.errors import error_reply
from lorafleet_cluster.gateway.api.json_stream import Batches, encode_batch, in_batches
from lorafleet_cluster.gateway.events import (
    CompletionOutput,
    Logprobs,
    Served,
    TokenLogprob,
    ToolCall,
)
from lorafleet_cluster.gateway.request import InferenceRequest, Json

TokenName = Callable[[int], str]  # by id


class CompletionRenderer:
    """Writes one reply of `/v1/completions`."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: InferenceRequest, request_id: str, include_usage: bool) -> None:
        self._request = request
        self._id = f"{self.id_prefix}-{request_id}"
        self._include_usage = include_usage
        self._created = int(time.time())
        self._model = ""
        self._served: dict[int, Served] = {}  # from the first part of each answer
        self._prompt_tokens = self._cached_tokens = 0
        self._output_tokens = self._reasoning_tokens = 0
        self._echoes_logprobs = request.echo and "logprobs" in request.sampling_options()
        self._lists_prompt_logprobs = "prompt_logprobs" in request.sampling_options()
        self._prompt_columns: dict[tuple[str, Logprobs], list[str]] = {}

    def whole(self, answers: Sequence[CompletionOutput]) -> Json:
        def choice(answer: CompletionOutput) -> Json:
            is_alone = len(answers) == 1  # or each may have gone to another replica
            return self._choice(answer) | (
                {} if is_alone else {"served": render_served(answer.served)}
            )

        for answer in answers:
            self._count(answer)
        choices = ([choice(answer)] for answer in answers)
        extras = {"usage": self._usage(), "served": render_served(answers[0].served)}
        return self._envelope(choices) | self._once(answers[0]) | extras

    def stream_part(self, part: CompletionOutput) -> Iterator[str]:
        self._count(part)
        chunks = [] if self._served else self._opening_chunks(part)
        chunk = self._envelope([self._choice(part)])
        first = self._served.setdefault(part.index, part.served)
        if part.finished:
            chunk["served"] = render_served(part.served.after(first))
        return server_sent_events(*chunks, chunk)

    def stream_end(self) -> Iterator[str]:
        if self._include_usage:
            yield from server_sent_events(self._envelope([]) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def stream_error(self, error: LorafleetError) -> Iterator[str]:
        return server_sent_events(error_reply(error))

    def _envelope(self, choices: list[Json] | Batches) -> Json:
        return {
            "id": self._id,
            "object": self.chunk_object if self._request.stream else self.whole_object,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        } | ({"usage": None} if self._include_usage else {})

    def _choice(self, part: CompletionOutput) -> Json:
        choice: Json = {"index": part.index} | self._content(part)
        if self._request.return_prompt_token_ids:
            choice["token_ids"] = in_batches(part.token_ids)
        return choice | {"finish_reason": part.finished and part.finished.reason}

    def _content(self, part: CompletionOutput) -> Json:
        content: Json = {"text": part.text, "logprobs": None}
        if part.logprobs or (part.prompt_logprobs and self._echoes_logprobs):
            content["logprobs"] = {name: self._column(name, part) for name in COLUMNS}
        return content | self._about_the_prompt(part) if part.is_first else content

    def _about_the_prompt(self, first: CompletionOutput) -> Json:
        fields: Json = {}
        if self._request.return_prompt_token_ids:
            fields["prompt_token_ids"] = in_batches(first.prompt_token_ids)
        if self._lists_prompt_logprobs and (logprobs := first.prompt_logprobs):
            fields["prompt_logprobs"] = _prompt_logprobs(logprobs)
        return fields

    def _token_names(self, logprobs: Logprobs) -> TokenName:
        if self._request.return_tokens_as_token_ids:
            return "token_id:{}".format
        return lambda token_id: _token_name(logprobs.token_bytes(token_id))

    def _opening_chunks(self, first: CompletionOutput) -> list[Json]:
        return []

    def _once(self, first: CompletionOutput) -> Json:
        """Returns the fields that a reply has once, beside its choices."""
        return {}

    def _count(self, part: CompletionOutput) -> None:
        self._model = part.model
        if part.finished:
            self._prompt_tokens += part.finished.prompt_tokens
            self._output_tokens += part.finished.output_tokens
            self._cached_tokens += part.finished.cached_tokens
            self._reasoning_tokens += part.finished.reasoning_tokens

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._output_tokens,
            "total_tokens": self._prompt_tokens + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
        }

    def _column(self, name: str, part: CompletionOutput) -> Batches:
        """Yields one list of `logprobs`. A prompt's is rendered once for all its answers."""
        if self._echoes_logprobs and (prompt := part.prompt_logprobs):
            if (name, prompt) in self._prompt_columns:
                yield from self._prompt_columns[name, prompt]
            else:
                encoded = self._prompt_columns[name, prompt] = []
                for values in _column_batches(name, prompt, self._token_names(prompt)):
                    if name in NEED_CONTEXT and not encoded:
                        values[0] = None
                    encoded.append(encode_batch(values))
                    yield encoded[-1]
        if part.logprobs:
            yield from _column_batches(name, part.logprobs, self._token_names(part.logprobs))


class ChatRenderer(CompletionRenderer):
    """Writes one reply of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, request: InferenceRequest, request_id: str, include_usage: bool) -> None:
        super().__init__(request, request_id, include_usage)
        self._num_calls = [0] * request.n  # sent so far, by answer

    def _content(self, part: CompletionOutput) -> Json:
        is_stream, text = self._request.stream, part.text
        message: Json = {"content": text}
        if not is_stream:
            message |= {"role": "assistant", "refusal": None}
        if reasoning := part.reasoning:
            message["reasoning_content"] = reasoning
        if calls := self._tool_calls(part):
            message |= {"content": text or None, "tool_calls": calls}
        logprobs = _chat_logprobs(own, self._token_names(own)) if (own := part.logprobs) else None
        return {"delta" if is_stream else "message": message, "logprobs": logprobs}

    def _tool_calls(self, part: CompletionOutput) -> list[Json]:
        calls = list(map(_tool_call, part.tool_calls))
        if not self._request.stream:
            return calls
        begun = self._num_calls[part.index]
        self._num_calls[part.index] += len(calls)
        deltas = [call | {"index": index} for index, call in enumerate(calls, begun)]
        if more := part.more_arguments:
            deltas.insert(0, {"index": begun - 1, "function": {"arguments": more}})
        return deltas

    def _opening_chunks(self, first: CompletionOutput) -> list[Json]:
        """Opens every choice, since the `openai` package's helpers need them in order."""
        choice = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        chunks = [
            self._envelope([{"index": index, "logprobs": None} | choice])
            for index in range(self._request.n)
        ]
        chunks[0] |= self._once(first)
        return chunks

    def _once(self, first: CompletionOutput) -> Json:
        return self._about_the_prompt(first)


def _tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


# Log-probabilities, in the two shapes that OpenAI has for them, and in vLLM's for a prompt


def _prompt_logprobs(logprobs: Logprobs) -> Batches:
    def entry(token_id: int, logprob: float, rank: int) -> Json:
        text = logprobs.token_bytes(token_id).decode(errors="replace")
        return {"logprob": logprob, "rank": rank, "decoded_token": text}

    def by_id(token: TokenLogprob) -> Json | None:
        if not token.rank:  # the first
            return None
        top = {str(each[0]): entry(*each, rank) for rank, each in enumerate(token.top, 1)}
        return {str(token.id): entry(token.id, token.logprob, token.rank)} | top

    return (list(map(by_id, tokens)) for tokens in logprobs.batches())


def _chat_logprobs(logprobs: Logprobs, name_of: TokenName) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        utf8 = logprobs.token_bytes(token_id)
        return {"token": name_of(token_id), "logprob": logprob, "bytes": list(utf8)}

    def with_its_top(token: TokenLogprob) -> Json:
        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*t) for t in token.top]}

    content = (list(map(with_its_top, tokens)) for tokens in logprobs.batches())
    return {"content": content, "refusal": None}


def _column_batches(name: str, logprobs: Logprobs, name_of: TokenName) -> Iterator[list[object]]:
    value_of = partial(COLUMNS[name], name_of)
    return (list(map(value_of, tokens)) for tokens in logprobs.batches())


def _top_logprobs(name_of: TokenName, token: TokenLogprob) -> Json:
    """Returns the alternatives and the chosen token. The likelier of two spelt alike wins."""
    top: Json = {}
    for token_id, logprob in (*token.top, (token.id, token.logprob)):
        top.setdefault(name_of(token_id), logprob)
    return top


def _token_name(utf8: bytes) -> str:
    try:
        return utf8.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)


COLUMNS: dict[str, Callable[[TokenName, TokenLogprob], object]] = {
    "tokens": lambda name_of, token: name_of(token.id),
    "token_logprobs": lambda _, token: token.logprob,
    "top_logprobs": _top_logprobs,
    "text_offset": lambda _, token: token.text_offset,
}
NEED_CONTEXT = ("token_logprobs", "top_logprobs")  # so a prompt's first token has neither

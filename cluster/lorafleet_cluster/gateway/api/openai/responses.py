"""Answers, in OpenAI's shapes."""

import time
from collections.abc import Callable, Sequence

from google.protobuf.json_format import MessageToDict

from lorafleet.v1 import inference_pb2 as pb
from lorafleet_cluster.gateway.api.json_stream import Batches, in_batches, written
from lorafleet_cluster.gateway.api.openai.requests import Body, ChatBody
from lorafleet_cluster.gateway.events import Part
from lorafleet_cluster.gateway.request import Json

FINISH_REASONS = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Replies:
    """Writes one request's reply, whole or as chunks, for `json_pieces`."""

    def __init__(self, body: Body, prompt_ids: Sequence[Sequence[int]]) -> None:
        self._body = body
        self._is_chat = isinstance(body, ChatBody)
        self._prompt_ids = prompt_ids  # for each answer
        self._created = int(time.time())
        self._served: dict[int, pb.Served] = {}  # of the answers that have begun
        self._num_calls = [0] * len(prompt_ids)
        self._usage = pb.Usage()
        self._completion_logprobs = CompletionLogprobs()
        self.num_unfinished = len(prompt_ids)  # in a stream

    def whole(self, answers: Sequence[Part]) -> Json:
        def choice(answer: Part) -> Json:
            is_alone = len(answers) == 1  # or each may have gone to another replica
            served = {} if is_alone else {"served": _served(answer.message.served)}
            return self._choice(answer) | served

        for answer in answers:
            self._count(answer.message.usage)
        first = answers[0].message
        extras = {"usage": self._total_usage(), "served": _served(first.served)}
        choices = ([choice(answer)] for answer in answers)
        return self._envelope(first, choices) | self._chat_prompt_ids() | extras

    def opening_chunks(self, first: pb.Generation) -> list[Json]:
        """The `openai` package's helpers need a chat's choices to appear in order."""
        choice = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        chunks = [
            self._envelope(first, [{"index": index, "logprobs": None} | choice])
            for index in range(len(self._prompt_ids) if self._is_chat else 0)
        ]
        if chunks:
            chunks[0] |= self._chat_prompt_ids()
        return chunks

    def chunk(self, part: Part) -> Json:
        message = part.message
        chunk = self._envelope(message, [self._choice(part)])
        self._note(message)
        if message.finish_reason:
            chunk["served"] = _served(self._served[message.index])
        return chunk

    def closing_chunks(self, last: pb.Generation) -> list[Json]:
        chunk = self._envelope(last, []) | {"usage": self._total_usage()}
        return [chunk] if self._body.stream_options.include_usage else []

    def _envelope(self, part: pb.Generation, choices: list[Json] | Batches) -> Json:
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion" + (".chunk" if self._body.stream else "")
        return {
            "id": f"{prefix}-{part.request_id}",
            "object": kind,
            "created": self._created,
            "model": part.model,
            "choices": choices,
        } | ({"usage": None} if self._body.stream_options.include_usage else {})

    def _choice(self, part: Part) -> Json:
        message = part.message
        choice: Json = {"index": message.index}
        if self._is_chat:
            key = "delta" if self._body.stream else "message"
            choice |= {key: self._message(message), "logprobs": chat_logprobs(part)}
        else:
            choice |= {"text": message.text, "logprobs": self._completion_logprobs.of(part)}
        if self._body.return_token_ids:
            choice["token_ids"] = in_batches(message.token_ids)
            if not self._is_chat and message.index not in self._served:
                choice["prompt_token_ids"] = in_batches(self._prompt_ids[message.index])
        return choice | {"finish_reason": FINISH_REASONS.get(message.finish_reason)}

    def _message(self, part: pb.Generation) -> Json:
        message: Json = {"content": part.text}
        if not self._body.stream:
            message |= {"role": "assistant", "refusal": None}
        if part.reasoning_content:
            message["reasoning_content"] = part.reasoning_content
        if part.tool_calls:
            message["content"] = part.text or None
            message["tool_calls"] = [
                _call(call) | ({"index": index} if self._body.stream else {})
                for index, call in enumerate(part.tool_calls, self._num_calls[part.index])
            ]
        return message

    def _note(self, part: pb.Generation) -> None:
        self._num_calls[part.index] += len(part.tool_calls)
        if part.finish_reason or part.index not in self._served:  # the first has the route
            self._served.setdefault(part.index, pb.Served()).MergeFrom(part.served)
        if part.finish_reason:
            self._count(part.usage)
            self.num_unfinished -= 1

    def _count(self, usage: pb.Usage) -> None:
        self._usage.prompt_tokens += usage.prompt_tokens
        self._usage.output_tokens += usage.output_tokens

    def _chat_prompt_ids(self) -> Json:
        is_wanted = self._is_chat and self._body.return_token_ids
        return {"prompt_token_ids": in_batches(self._prompt_ids[0])} if is_wanted else {}

    def _total_usage(self) -> Json:
        return {
            "prompt_tokens": self._usage.prompt_tokens,
            "completion_tokens": self._usage.output_tokens,
            "total_tokens": self._usage.prompt_tokens + self._usage.output_tokens,
        }


def _call(call: pb.ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _served(served: pb.Served) -> Json:
    fields = MessageToDict(
        served, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    fields["tier"] = served.tier and fields["tier"].removeprefix("TIER_").lower()
    return {name: value or None for name, value in fields.items()}


# Log-probabilities, in the two shapes that OpenAI has for them.


NEED_CONTEXT = ("token_logprobs", "top_logprobs")  # so a prompt's first token has neither


def chat_logprobs(part: Part) -> Json | None:
    content = (list(map(_with_its_top, tokens)) for tokens in part.logprobs())
    return {"content": content, "refusal": None} if part.has_logprobs else None


class CompletionLogprobs:
    """Of one request. A prompt's are written once, however many answers repeat them."""

    def __init__(self) -> None:
        self._written: dict[tuple[str, bytes, bool], str] = {}

    def of(self, part: Part) -> Json | None:
        return {name: self._column(name, part) for name in COLUMNS} if part.has_logprobs else None

    def _column(self, name: str, part: Part) -> Batches:
        for number, block in enumerate(part.of_the_prompt):
            starts_blank = name in NEED_CONTEXT and not number
            if (key := (name, block, starts_blank)) not in self._written:
                values = list(map(COLUMNS[name], pb.Generation.FromString(block).prompt_logprobs))
                self._written[key] = written([None, *values[1:]] if starts_blank else values)
            yield self._written[key]
        for tokens in part.logprobs():
            yield list(map(COLUMNS[name], tokens))


def _with_its_top(token: pb.TokenLogprob) -> Json:
    return _entry(token) | {"top_logprobs": list(map(_entry, token.top))}


def _entry(token: pb.TokenLogprob) -> Json:
    return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.utf8)}


def _top(token: pb.TokenLogprob) -> Json:
    """With the chosen token too. The likeliest wins where two are spelt alike."""
    top: Json = {}
    for each in (*token.top, token):
        top.setdefault(_name(each), each.logprob)
    return top


def _name(token: pb.TokenLogprob) -> str:
    if token.text.encode() == token.utf8:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)  # part of a character


COLUMNS: dict[str, Callable[[pb.TokenLogprob], object]] = {
    "tokens": _name,
    "token_logprobs": lambda token: token.logprob,
    "top_logprobs": _top,
    "text_offset": lambda token: token.text_offset,
}

"""Answers, in OpenAI's shapes."""

import time
from collections.abc import Sequence

from google.protobuf.json_format import MessageToDict

from lorafleet.v1 import inference_pb2 as pb
from lorafleet_cluster.gateway.openai_api.bodies import Body, ChatBody
from lorafleet_cluster.gateway.openai_api.json_pieces import Batches, in_batches
from lorafleet_cluster.gateway.openai_api.logprobs import CompletionLogprobs, chat_logprobs
from lorafleet_cluster.gateway.request import Json
from lorafleet_cluster.gateway.text.parts import Part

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

"""Renders an answer as Anthropic's message, whole or as events, and errors in its shape."""

from collections.abc import Iterator

from lorafleet.errors import LorafleetError, OverloadedError
from lorafleet_cluster.gateway.api.blocks import Block, BlockRenderer
from lorafleet_cluster.gateway.api.json_stream import Encoded
from lorafleet_cluster.gateway.events import Finished
from lorafleet_cluster.gateway.request import Json

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    504: "timeout_error",
}


def error_reply(error: LorafleetError) -> Json:
    kind = "api_error" if error.http_status >= 500 else "invalid_request_error"
    if isinstance(error, OverloadedError):
        kind = "overloaded_error"
    fields = {
        "type": ERROR_TYPES.get(error.http_status, kind),
        "message": str(error),
        "code": error.reason.lower(),
    }
    return {"type": "error", "error": fields | ({"quota": error.quota} if error.quota else {})}


class MessageRenderer(BlockRenderer):
    """Writes one reply of `/v1/messages`."""

    def __init__(self, request_id: str) -> None:
        super().__init__()
        self._id = f"msg_{request_id}"

    def reply(self) -> Json:
        assert self.finished
        message = self._message(list(map(_content, self.blocks)), _usage(self.finished))
        return message | self._ending(self.finished) | {"served": self.served()}

    def opening_events(self, prompt_tokens: int) -> list[Json]:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self._message([], usage)}]

    def start_events(self, block: Block) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def delta_event(self, block: Block, text: str) -> Json:
        if block.call:
            delta = {"type": "input_json_delta", "partial_json": text}
        elif block.is_reasoning:
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            delta = {"type": "text_delta", "text": text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def stop_events(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def closing_events(self) -> list[Json]:
        assert self.finished
        totals = {"delta": self._ending(self.finished), "usage": _usage(self.finished)}
        last = {"type": "message_delta"} | totals | {"served": self.served()}
        return [last, {"type": "message_stop"}]

    def stream_error(self, error: LorafleetError) -> Iterator[str]:
        return self.send([error_reply(error)])

    def _ending(self, finished: Finished) -> Json:
        reason = STOP_REASONS[finished.reason]
        if reason == "end_turn" and finished.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": finished.stop_string}
        if reason == "tool_use" and not all(map(self.is_whole, self.blocks)):
            reason = "end_turn"  # or the client would run a broken call, with part of its input
        return {"stop_reason": reason, "stop_sequence": None}

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }


def _content(block: Block) -> Json:
    if call := block.call:
        arguments = Encoded(block.text or "{}")  # parsing would round its numbers
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if block.is_reasoning:
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _usage(finished: Finished) -> Json:
    """Anthropic's `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": finished.prompt_tokens - finished.cached_tokens,
        "cache_read_input_tokens": finished.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": finished.output_tokens,
        "output_tokens_details": {"thinking_tokens": finished.reasoning_tokens},
    }

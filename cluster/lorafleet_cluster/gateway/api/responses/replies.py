"""Renders an answer as a response of the Responses API, whole or as events."""

import time
from collections.abc import Iterable, Iterator
from itertools import count

from lorafleet.errors import LorafleetError
from lorafleet_cluster.gateway.api.blocks import Block, BlockRenderer
from lorafleet_cluster.gateway.api.errors import error_reply
from lorafleet_cluster.gateway.api.responses.requests import ResponseBody
from lorafleet_cluster.gateway.events import Finished
from lorafleet_cluster.gateway.request import Json


class ResponseRenderer(BlockRenderer):
    """Writes one reply of `/v1/responses`. Each block is an item of its output."""

    def __init__(self, body: ResponseBody, request_id: str) -> None:
        super().__init__()
        self._request_id = request_id
        self._created = int(time.time())
        self._settings = _settings(body)
        self._sequence = count()

    def reply(self) -> Json:
        assert self.finished
        status = "incomplete" if self.finished.reason == "length" else "completed"
        return self._response(status) | {
            "incomplete_details": None
            if status == "completed"
            else {"reason": "max_output_tokens"},
            "output": self._output(),
            "usage": _usage(self.finished),
            "served": self.served(),
        }

    def opening_events(self, prompt_tokens: int) -> list[Json]:
        response = self._response("in_progress")
        return [{"type": f"response.{t}", "response": response} for t in ("created", "in_progress")]

    def start_events(self, block: Block) -> list[Json]:
        events = [self._item_event(block, "added", "in_progress")]
        if not block.call:
            events.append(self._event(block, "content_part.added", part=_part(block, "")))
        return events

    def delta_event(self, block: Block, text: str) -> Json:
        if block.call:
            return self._event(block, "function_call_arguments.delta", delta=text)
        if block.is_reasoning:
            return self._event(block, "reasoning_text.delta", delta=text)
        return self._event(block, "output_text.delta", delta=text, logprobs=[])

    def stop_events(self, block: Block) -> list[Json]:
        text, done = block.text, self._item_event(block, "done", self._status(block))
        if call := block.call:
            whole = self._event(block, "function_call_arguments.done", arguments=text)
            return [whole | {"name": call.name}, done]
        if block.is_reasoning:
            whole = self._event(block, "reasoning_text.done", text=text)
        else:
            whole = self._event(block, "output_text.done", text=text, logprobs=[])
        return [whole, self._event(block, "content_part.done", part=_part(block, text)), done]

    def closing_events(self) -> list[Json]:
        response = self.reply()
        return [{"type": f"response.{response['status']}", "response": response}]

    def stream_error(self, error: LorafleetError) -> Iterator[str]:
        """OpenAI's clients raise at an event that has `error`. Others wait for the response."""
        reply = error_reply(error)
        code = "rate_limit_exceeded" if error.http_status == 429 else "server_error"
        failure = {"error": {"code": code, "message": str(error)}}
        response = self._response("failed") | failure | {"output": self._output()}
        failed = {"type": "response.failed", "response": response}
        return self.send([reply["error"] | reply | {"type": "error"}, failed])

    def send(self, events: Iterable[Json]) -> Iterator[str]:
        return super().send(each | {"sequence_number": next(self._sequence)} for each in events)

    def _status(self, block: Block) -> str:
        return "completed" if self.is_whole(block) else "incomplete"

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._request_id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        } | self._settings

    def _output(self) -> list[Json]:
        return [self._item(block, self._status(block)) for block in self.blocks]

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if call := block.call:
            fields = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return item | {"type": "function_call"} | fields
        content = [] if status == "in_progress" else [_part(block, block.text)]
        if block.is_reasoning:
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _item_id(self, block: Block) -> str:
        prefix = "fc" if block.call else "rs" if block.is_reasoning else "msg"
        return f"{prefix}_{self._request_id}_{block.index}"

    def _item_event(self, block: Block, change: str, status: str) -> Json:
        kind, item = f"response.output_item.{change}", self._item(block, status)
        return {"type": kind, "output_index": block.index, "item": item}

    def _event(self, block: Block, kind: str, **fields: object) -> Json:
        """Returns an event about what is inside an item."""
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if not block.call:
            place["content_index"] = 0
        return {"type": f"response.{kind}", **place, **fields}


def _part(block: Block, text: str) -> Json:
    if block.is_reasoning:
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage(finished: Finished) -> Json:
    return {
        "input_tokens": finished.prompt_tokens,
        "input_tokens_details": {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": finished.output_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": finished.prompt_tokens + finished.output_tokens,
    }


def _settings(body: ResponseBody) -> Json:
    """Returns what a response repeats of its request."""
    bare_tool = {"type": "function", "parameters": None, "strict": False}
    repeated = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
    return body.model_dump(include=repeated | {"temperature", "top_p", "truncation"}) | {
        "tools": [bare_tool | tool.as_sent["function"] for tool in body.tools],
        "tool_choice": dict(body.tool_choice) if body.tool_choice.name else body.tool_choice.type,
        "text": {"format": body.text.format.model_dump(by_alias=True, exclude_defaults=True)},
        "reasoning": {"effort": body.reasoning.effort or None, "summary": None},
        "previous_response_id": None,
        "store": False,
    }

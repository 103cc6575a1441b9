"""What the renderers of the Responses and Messages APIs share.

Both give an answer as a list of blocks: reasoning, text and tool calls. In a stream, each block
starts, grows and stops before the next one starts.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from io import StringIO

from lorafleet_cluster.gateway.api.dialect import render_served, server_sent_events
from lorafleet_cluster.gateway.events import (
    ArgumentsDelta,
    CompletionOutput,
    ContentEvent,
    Finished,
    ReasoningDelta,
    Served,
    ToolCall,
)
from lorafleet_cluster.gateway.request import Json


@dataclass(slots=True)
class Block:
    index: int
    first: ContentEvent  # which tells its kind
    written: StringIO = field(default_factory=StringIO)  # its text so far, or a call's arguments

    @property
    def text(self) -> str:
        return self.written.getvalue()

    @property
    def call(self) -> ToolCall | None:
        return self.first if isinstance(self.first, ToolCall) else None

    @property
    def is_reasoning(self) -> bool:
        return isinstance(self.first, ReasoningDelta)


class BlockRenderer(ABC):
    """Sorts one answer into blocks. A subclass gives the reply and its events their shapes."""

    def __init__(self) -> None:
        self.model = ""
        self.blocks: list[Block] = []
        self.finished: Finished | None = None
        self._served = Served()
        self._sound_calls: set[str] = set()  # their ids

    def whole(self, answers: Sequence[CompletionOutput]) -> Json:
        (answer,) = answers
        self._note(answer)
        self._sound_calls.update(call.id for call in answer.tool_calls)
        for event in answer.content:
            if self._starts_a_block(event):
                self.blocks.append(Block(len(self.blocks), event))
            self.blocks[-1].written.write(_text_of(event))
        return self.reply()

    def stream_part(self, part: CompletionOutput) -> Iterator[str]:
        self._note(part)
        self._sound_calls.update(call.id for call in part.ended_calls)
        events = self.opening_events(len(part.prompt_token_ids)) if part.is_first else []
        for event in part.content:
            if self._starts_a_block(event):
                self.blocks.append(Block(len(self.blocks), event))
                events += self.stop_events(self.blocks[-2]) if len(self.blocks) > 1 else []
                events += self.start_events(self.blocks[-1])
            if text := _text_of(event):
                self.blocks[-1].written.write(text)
                events.append(self.delta_event(self.blocks[-1], text))
        return self.send(events)

    def stream_end(self) -> Iterator[str]:
        events = self.stop_events(self.blocks[-1]) if self.blocks else []
        return self.send(events + self.closing_events())

    def send(self, events: Iterable[Json]) -> Iterator[str]:
        """Writes server-sent events, each under the name of its type."""
        for event in events:
            yield f"event: {event['type']}\n"
            yield from server_sent_events(event)

    def is_whole(self, block: Block) -> bool:
        """Whether a block that has stopped was neither cut short nor broken off."""
        if call := block.call:
            return call.id in self._sound_calls
        return block is not self.blocks[-1] or (
            self.finished is not None and self.finished.reason != "length"
        )

    def served(self) -> Json:
        return render_served(self._served)

    @abstractmethod
    def reply(self) -> Json:
        """Returns the whole reply, once the answer has finished."""

    @abstractmethod
    def opening_events(self, prompt_tokens: int) -> list[Json]: ...

    @abstractmethod
    def start_events(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def delta_event(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def stop_events(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def closing_events(self) -> list[Json]: ...

    def _note(self, part: CompletionOutput) -> None:
        if part.is_first:
            self.model, self._served = part.model, part.served
        if part.finished:
            self.finished, self._served = part.finished, part.served.after(self._served)

    def _starts_a_block(self, event: ContentEvent) -> bool:
        if isinstance(event, ToolCall) or not self.blocks:
            return True
        return type(event) not in (ArgumentsDelta, type(self.blocks[-1].first))


def _text_of(event: ContentEvent) -> str:
    return event.arguments if isinstance(event, ToolCall) else event.text

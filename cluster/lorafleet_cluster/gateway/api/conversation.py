"""What the parsers of the Responses and Messages APIs share.

Both take a list of typed items where a chat has messages, and give one answer.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from pydantic import BeforeValidator

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.request import (
    MAX_MESSAGES,
    Chat,
    GenerationOptions,
    InferenceRequest,
    Json,
    Message,
    Unsupported,
    chat_of,
)
from lorafleet_store.names import quoted

MAX_PARTS = 4 * MAX_MESSAGES  # messages, items and blocks, at any depth
NESTED_IN = ("input", "messages", "system", "content", "output", "summary")


class ConversationBody(GenerationOptions):
    """Takes a chat's options too, but for those that its reply has no place for."""

    ignored: ClassVar[frozenset[str]]  # labels, and hints about speed

    model: str
    stream: bool = False
    n: Literal[1] = 1
    logprobs: Unsupported = None
    prompt_logprobs: Unsupported = None

    @classmethod
    def _normalize(cls, fields: Json) -> Json:
        _limit_parts(fields)
        return {k: v for k, v in fields.items() if v is not None and k not in cls.ignored}

    def to_request(self) -> InferenceRequest:
        shared = GenerationOptions.model_fields.keys() & self.model_fields_set
        options = {name: getattr(self, name) for name in shared}
        envelope = {"model": self.model, "stream": self.stream}
        return InferenceRequest.model_validate(options | envelope | self._fields())

    @abstractmethod
    def _fields(self) -> Json:
        """Returns the fields of the request that this API spells in its own way."""


def _limit_parts(body: Json) -> None:
    """Counts the parts before they are checked, which would hold up the event loop."""
    parts: list[Any] = [body]
    for part in parts:  # which grows
        for name in NESTED_IN if isinstance(part, dict) else ():
            if isinstance(inner := part.get(name), list):
                parts += inner
        if len(parts) > MAX_PARTS:
            raise ValueError(f"There are over {MAX_PARTS} messages and parts of them. Send fewer")


def of_type(*supported: str, default: str | None = None, advice: str = "") -> BeforeValidator:
    """Refuses by name an object whose `type` is another. One with no type has the default."""
    advice = advice or f"Send {' or '.join(supported)}"

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        kind = value.get("type")
        if kind in supported:
            return value
        if kind is None and default:
            return value | {"type": default}
        problem = f"The type {quoted(str(kind))} is not supported" if kind else "It has no type"
        raise ValueError(f"{problem}. {advice}")

    return BeforeValidator(check)


def text_means(listed: Callable[[str], Json]) -> BeforeValidator:
    """Takes a text as short for a list of one object."""
    return BeforeValidator(lambda value: [listed(value)] if isinstance(value, str) else value)


@dataclass(slots=True)
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    call_id: str = ""

    def to_message(self) -> Message:
        fields: Json = {"role": self.role, "content": "\n".join(self.texts)}
        if self.thoughts:
            fields["reasoning_content"] = "\n".join(self.thoughts)
        if self.calls:
            fields["tool_calls"] = self.calls
        if self.call_id:
            fields["tool_call_id"] = self.call_id
        return Message.model_validate(fields)


class Conversation:
    """Gathers items into a chat. Those that follow each other in one role make one message."""

    def __init__(self, param: str) -> None:
        self._param = param  # that holds the items
        self._turns: list[_Turn] = []
        self._num_calls = 0

    def begin(self, role: str) -> None:
        """Begins a message, even if the last has the same role."""
        self._check_room(len(self._turns), "messages")
        self._turns.append(_Turn(role))

    def add_text(self, role: str, text: str) -> None:
        self._turn_of(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        self._turn_of("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: Json) -> None:
        self._check_room(self._num_calls, "tool calls")
        self._num_calls += 1
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self.begin("tool")
        self._turns[-1].call_id, self._turns[-1].texts = call_id, texts

    def to_chat(self) -> Chat:
        return chat_of([turn.to_message() for turn in self._turns])

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self.begin(role)
        return self._turns[-1]

    def _check_room(self, count: int, things: str) -> None:
        if count >= MAX_MESSAGES:
            raise InvalidRequestError(
                f"There are over {MAX_MESSAGES} {things}. Send fewer.", param=self._param
            )

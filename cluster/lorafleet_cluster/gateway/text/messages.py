"""A chat's messages, from either protocol to the form that chat templates read."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from lorafleet_cluster.gateway.request import Chat, Checked, Json, JsonObject


def _refused(value: object) -> None:
    if value:
        raise ValueError("Not supported. Leave it out")


Unsupported = Annotated[None, BeforeValidator(_refused)]


class Function(Checked):
    name: str
    arguments: JsonObject = Field({})  # templates write it with `tojson`, which would quote a text


class Call(Checked):
    id: str = ""
    function: Function


class Message(Checked):
    """Any other field goes to the template, as in transformers. Most read none."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str = ""
    name: str = ""
    tool_calls: tuple[Call, ...] = ()
    tool_call_id: str = ""
    reasoning_content: str | None = None
    # Other servers act on these, so to pass over one would change the answer.
    audio: Unsupported = None
    function_call: Unsupported = None
    images: Unsupported = None
    partial: Unsupported = None
    prefix: Unsupported = None

    @model_validator(mode="after")
    def _loses_nothing(self) -> Self:
        others = self.model_extra or {}
        said = {"content", "tool_calls", "reasoning_content", "reasoning"}
        if others and said.isdisjoint(self.model_fields_set):
            raise ValueError(f"It has {min(others)[:60]} but no content. Check the spelling")
        return self


def chat_of(messages: Sequence[Message]) -> Chat:
    return Chat([_for_templates(message) for message in messages])


def _for_templates(message: Message) -> Json:
    """Templates ask whether a key is there, so empty ones are left out."""
    extras = {
        "name": message.name,
        "tool_calls": [{"type": "function"} | call.model_dump() for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    given = {key: value for key, value in extras.items() if value}
    others = message.model_extra or {}
    reasoning = (
        others.get("reasoning") if message.reasoning_content is None else message.reasoning_content
    )
    if isinstance(reasoning, str):  # clients have both names for it, and templates mostly this one
        given["reasoning_content"] = reasoning
    return {"role": message.role, "content": message.content} | given | others

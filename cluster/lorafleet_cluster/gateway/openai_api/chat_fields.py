"""The objects inside a body: messages, tools and formats, as OpenAI's clients write them."""

from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, ModelWrapValidatorHandler, field_validator, model_validator

from lorafleet_cluster.gateway.request import Checked, Json, JsonObject, Tool
from lorafleet_cluster.gateway.text.messages import Call, Function, Message


class Lenient(Checked):
    """Clients send null for what is unset, and send a reply back with some fields of their own."""

    ignored: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def _as_meant(cls, fields: Json) -> Json:
        return {k: v for k, v in fields.items() if v not in (None, []) and k not in cls.ignored}


class CalledFunction(Function, Lenient):
    ignored = ("parsed_arguments",)


class ChatCall(Call, Lenient):
    model_config = ConfigDict(extra="ignore")  # its type, its index, and providers' signatures

    function: CalledFunction


class ChatMessage(Message, Lenient):
    model_config = Message.model_config
    ignored = ("parsed",)
    role: Literal["system", "user", "assistant", "tool"]
    tool_calls: tuple[ChatCall, ...] = Field((), fail_fast=True)

    @field_validator("role", mode="before")
    @classmethod
    def _developer_is_system(cls, role: Any) -> Any:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content


class Definition(Tool, Lenient):
    model_config = Tool.model_config


class FunctionTool(Lenient):
    ignored = ("cache_control",)
    type: Literal["function"] = "function"
    function: Definition

    @model_validator(mode="wrap")
    @classmethod
    def _remembered(cls, fields: Any, check: ModelWrapValidatorHandler[Self]) -> Self:
        tool = check(fields)
        if isinstance(fields, dict):
            tool.function.note_sent_in(cls._as_meant(fields))
        return tool


class Named(Checked):
    name: str = Field(min_length=1)


class ToolChoice(Checked):
    type: Literal["auto", "none", "required", "function"]
    function: Named | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_a_word(cls, choice: Any) -> Any:
        return {"type": choice} if isinstance(choice, str) else choice

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "function") != bool(self.function):
            raise ValueError('Force a tool with {"type": "function", "function": {"name": ...}}')
        return self

    def to_options(self) -> Json:
        return {"forced_tool": self.function.name} if self.function else {"tool_choice": self.type}


class NamedSchema(Lenient):
    ignored = ("name", "description", "strict")
    value: JsonObject = Field({"type": "object"}, alias="schema")


class ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError('Send {"type": "json_schema", "json_schema": {"schema": ...}}')
        return self

    def to_schema(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.value
        return {"type": "object"} if self.type == "json_object" else None


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise ValueError('Only text is supported. Send parts like {"type": "text", "text": "Hello"}')

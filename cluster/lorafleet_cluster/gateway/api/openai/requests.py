"""Parses the bodies of OpenAI's requests.

A parameter that we do not apply is refused, unless its value changes nothing.
"""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, ModelWrapValidatorHandler, field_validator, model_validator

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.request import (
    MAX_ANSWERS,
    MAX_MESSAGES,
    FunctionCall,
    GenerationOptions,
    InferenceRequest,
    Json,
    JsonObject,
    Message,
    MessageToolCall,
    Prompt,
    StrictModel,
    Tool,
    chat_of,
)


class LenientModel(StrictModel):
    """Drops nulls, and the fields that clients add when they send a reply back."""

    ignored: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def _normalize(cls, fields: Json) -> Json:
        return {k: v for k, v in fields.items() if v not in (None, []) and k not in cls.ignored}


class CalledFunction(FunctionCall, LenientModel):
    ignored = ("parsed_arguments",)


class ChatToolCall(MessageToolCall, LenientModel):
    model_config = ConfigDict(extra="ignore")  # its type, its index, and providers' signatures

    function: CalledFunction


class ChatMessage(Message, LenientModel):
    model_config = Message.model_config
    ignored = ("parsed",)
    role: Literal["system", "user", "assistant", "tool"]
    tool_calls: tuple[ChatToolCall, ...] = Field((), fail_fast=True)

    @field_validator("role", mode="before")
    @classmethod
    def _developer_is_system(cls, role: Any) -> Any:
        return "system" if role == "developer" else role

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content


class FunctionDefinition(Tool, LenientModel):
    model_config = Tool.model_config


class FunctionTool(LenientModel):
    ignored = ("cache_control",)
    type: Literal["function"] = "function"
    function: FunctionDefinition

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, fields: Any, check: ModelWrapValidatorHandler[Self]) -> Self:
        tool = check(fields)
        if isinstance(fields, dict):
            tool.function.wrap_in(cls._normalize(fields))
        return tool


class ToolName(StrictModel):
    name: str = Field(min_length=1)


class ToolChoice(StrictModel):
    type: Literal["auto", "none", "required", "function"]
    function: ToolName | None = None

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


class NamedSchema(LenientModel):
    ignored = ("name", "description", "strict")
    value: JsonObject = Field({"type": "object"}, alias="schema")


class ResponseFormat(LenientModel):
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


# Clients send these whether or not their user set them.
HARMLESS_AT: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "stop": ("",),
    "tools": ([],),
    "tool_choice": ("auto",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "store": (False,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
# Labels, and hints about speed.
ALWAYS_HARMLESS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
}


class StreamOptions(LenientModel):
    model_config = ConfigDict(extra="ignore")  # none of the others changes the answer

    include_usage: bool = False


class Body(GenerationOptions):
    """What the bodies of completions and of chats share."""

    default_max_tokens: ClassVar[int | None] = None

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    max_completion_tokens: int | None = Field(None, ge=1)
    response_format: ResponseFormat = ResponseFormat(type="text")

    @classmethod
    def _normalize(cls, fields: Json) -> Json:
        return {
            name: [value] if name == "stop" and isinstance(value, str) else value
            for name, value in fields.items()
            if value not in (None, *HARMLESS_AT.get(name, ()))
            and name not in ALWAYS_HARMLESS
            and not (name == "logprobs" and value is False)  # which is not the same as 0
        }

    def to_request(self) -> InferenceRequest:
        return InferenceRequest.model_validate(self._fields() | {"prompts": self._prompts()})

    @abstractmethod
    def _prompts(self) -> list[Prompt]: ...

    def _fields(self) -> Json:
        return {name: getattr(self, name) for name in GenerationOptions.model_fields} | {
            "model": self.model,
            "stream": self.stream,
            "default_max_tokens": self.default_max_tokens,
            "return_prompt_token_ids": self.return_token_ids,
            "return_tokens_as_token_ids": self.return_tokens_as_token_ids,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "json_schema": self.response_format.to_schema(),
        }


class CompletionBody(Body):
    default_max_tokens = 16

    prompt: list[str | list[int]]

    @field_validator("prompt", mode="before")
    @classmethod
    def _listed(cls, prompt: Any) -> Any:
        if _is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and len(prompt) > MAX_MESSAGES:
            raise ValueError(f"Send at most {MAX_ANSWERS} prompts")
        if not (isinstance(prompt, list) and all(map(_is_prompt, prompt))):
            raise ValueError("Send a text, a list of token ids, or a list of either")
        return prompt

    def _prompts(self) -> list[Prompt]:
        return list(self.prompt)


class ChatBody(Body):
    messages: list[ChatMessage] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: int | None = Field(None, ge=0, le=20)  # here it says only whether
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[FunctionTool] = Field([], max_length=128, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")

    @field_validator("messages", mode="before")
    @classmethod
    def _has_few_calls(cls, messages: Any) -> Any:
        listed = messages[:MAX_MESSAGES] if isinstance(messages, list) else []
        calls = (each.get("tool_calls") for each in listed if isinstance(each, dict))
        if sum(len(each) for each in calls if isinstance(each, list)) > MAX_MESSAGES:
            raise ValueError(f"There are over {MAX_MESSAGES} tool calls. Send fewer")
        return messages

    def _prompts(self) -> list[Prompt]:
        return [chat_of(self.messages)]

    def _fields(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError(
                "top_logprobs needs logprobs to be true.", param="top_logprobs"
            )
        return super()._fields() | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": [tool.function for tool in self.tools],
            **self.tool_choice.to_options(),
        }


def _is_prompt(prompt: object) -> bool:
    are_ids = isinstance(prompt, list) and {int}.issuperset(map(type, prompt))
    return are_ids or isinstance(prompt, str)

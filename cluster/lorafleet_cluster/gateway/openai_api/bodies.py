"""Request bodies. A parameter that we do not apply is refused, unless it changes nothing."""

from abc import abstractmethod
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, field_validator

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.openai_api.chat_fields import (
    ChatMessage,
    FunctionTool,
    Lenient,
    ResponseFormat,
    ToolChoice,
)
from lorafleet_cluster.gateway.request import (
    MAX_ANSWERS,
    MAX_MESSAGES,
    CommonOptions,
    Json,
    Options,
    Order,
    Prompt,
)
from lorafleet_cluster.gateway.text.messages import chat_of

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
    "min_tokens": (0,),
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


class StreamOptions(Lenient):
    model_config = ConfigDict(extra="ignore")  # none of the others changes the answer

    include_usage: bool = False


class Body(CommonOptions):
    default_max_tokens: ClassVar[int | None] = None

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    max_completion_tokens: int | None = Field(None, ge=1)
    response_format: ResponseFormat = ResponseFormat(type="text")

    @classmethod
    def _as_meant(cls, fields: Json) -> Json:
        return {
            name: [value] if name == "stop" and isinstance(value, str) else value
            for name, value in fields.items()
            if value not in (None, *HARMLESS_AT.get(name, ()))
            and name not in ALWAYS_HARMLESS
            and not (name == "logprobs" and value is False)  # which is not the same as 0
        }

    def to_order(self, request_id: str) -> Order:
        options = Options.model_validate(self._options())
        prompts = self._prompts()
        return Order(self.model, prompts, options, self.stream, request_id, self.default_max_tokens)

    @abstractmethod
    def _prompts(self) -> list[Prompt]: ...

    def _options(self) -> Json:
        return {name: getattr(self, name) for name in CommonOptions.model_fields} | {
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
    top_logprobs: int = Field(0, ge=0, le=20)  # here `logprobs` says only whether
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

    def _options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError(
                "top_logprobs needs logprobs to be true.", param="top_logprobs"
            )
        return super()._options() | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": [tool.function for tool in self.tools],
            **self.tool_choice.to_options(),
        }


def _is_prompt(prompt: object) -> bool:
    are_ids = isinstance(prompt, list) and {int}.issuperset(map(type, prompt))
    return are_ids or isinstance(prompt, str)

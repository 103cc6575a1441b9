"""Parses the bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, FailFast, Field, model_validator

from lorafleet_cluster.gateway.api.conversation import (
    Conversation,
    ConversationBody,
    of_type,
    text_means,
)
from lorafleet_cluster.gateway.api.openai.requests import LenientModel
from lorafleet_cluster.gateway.inference.reasoning import SWITCHES
from lorafleet_cluster.gateway.request import (
    Json,
    JsonObject,
    StopStrings,
    Tool,
)

# Claude Code begins its system prompt with such a block. It differs in each request, and so would
# defeat the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header"
TOOL_HINTS = ("type", "cache_control", "defer_loading", "eager_input_streaming", "allowed_callers")

OR_TEXT = text_means(lambda text: {"type": "text", "text": text})


# Blocks. Their other fields, such as `cache_control` and `signature`, mean nothing here.


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


Texts = Annotated[list[Annotated[TextBlock, of_type("text")]], FailFast(), OR_TEXT]


class ThinkingBlock(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []


ContentBlock = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    of_type("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class InputMessage(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[ContentBlock], FailFast(), OR_TEXT]

    def add_to(self, conversation: Conversation) -> None:
        for block in self.content:
            match block:
                case TextBlock():
                    conversation.add_text(self.role, block.text)
                case ThinkingBlock() if block.thinking:
                    conversation.add_reasoning(block.thinking)
                case ToolUseBlock():
                    conversation.add_call(block.id, block.name, block.input)
                case ToolResultBlock():
                    conversation.add_result(block.tool_use_id, [b.text for b in block.content])


# Options


def _as_a_function(tool: Any) -> Any:
    """Returns a tool with the keys, and in the order, in which chat templates know it."""
    if not isinstance(tool, dict):
        return tool
    function = {"name": None, "description": None, "parameters": tool.get("input_schema")} | tool
    dropped = ("input_schema", *TOOL_HINTS)
    return {k: v for k, v in function.items() if v is not None and k not in dropped}


CustomTool = Annotated[
    Tool,
    BeforeValidator(_as_a_function),
    of_type(
        "custom",
        default="custom",
        advice="The fleet has no tools of its own. Send only tools that have an input_schema",
    ),
]


class ToolChoice(LenientModel):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "tool") != bool(self.name):
            raise ValueError('Force a tool with {"type": "tool", "name": ...}')
        return self

    def to_options(self) -> Json:
        options = {"parallel_tool_calls": False} if self.disable_parallel_tool_use else {}
        if self.name:
            return options | {"forced_tool": self.name}
        return options | {"tool_choice": "required" if self.type == "any" else self.type}


class Thinking(LenientModel):
    ignored = ("budget_tokens", "display")
    type: Literal["enabled", "adaptive", "disabled"]


class Format(LenientModel):
    type: Literal["json_schema"]
    value: JsonObject = Field(alias="schema")


class OutputConfig(LenientModel):
    effort: str = Field("", pattern=r"^[a-z]{0,16}$")
    format: Format | None = None


class Metadata(BaseModel):
    user_id: str | None = None


class ContextManagement(LenientModel):
    """Takes only the edits of earlier thinking, which the chat template keeps or drops."""

    edits: list[Annotated[Json, of_type("clear_thinking_20251015")]] = Field([], fail_fast=True)


class CountTokensBody(ConversationBody):
    ignored = frozenset({"cache_control", "diagnostics", "inference_geo", "service_tier", "speed"})

    messages: Annotated[list[InputMessage], FailFast()]
    system: Texts = Field([])
    stop_sequences: StopStrings = Field([])
    tools: list[CustomTool] = Field([], max_length=128, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    metadata: Metadata = Metadata()
    context_management: ContextManagement = ContextManagement()

    def _fields(self) -> Json:
        conversation = Conversation("messages")
        for block in self.system:
            if block.text and not block.text.startswith(BILLING_HEADER):
                conversation.add_text("system", block.text)
        for message in self.messages:
            message.add_to(conversation)
        chat, output_format = conversation.to_chat(), self.output_config.format
        fields: Json = {
            "prompts": [chat],
            "stop": self.stop_sequences or self.stop,
            "tools": self.tools,
            "json_schema": output_format and output_format.value,
            "user": (self.metadata.user_id or self.user)[:256],
        }
        last = chat.messages[-1] if chat.messages else {}
        if last == {"role": "assistant", "content": ""}:  # which begins no answer
            chat.messages.pop()
        elif last.get("role") == "assistant" and "tool_calls" not in last:
            fields["continue_final_message"] = True
        return fields | self.tool_choice.to_options() | self._thinking_options()

    def _thinking_options(self) -> Json:
        """Agents ask every model to think, so this goes only to the templates that can."""
        if self.thinking and self.thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        variables: Json = dict.fromkeys(SWITCHES, True) if self.thinking else {}
        if effort := self.output_config.effort:
            variables["reasoning_effort"] = effort
        return {"chat_template_kwargs": variables | self.chat_template_kwargs}


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)

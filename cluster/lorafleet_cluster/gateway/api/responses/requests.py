"""Parses the body of `/v1/responses`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.api.conversation import (
    Conversation,
    ConversationBody,
    of_type,
    text_means,
)
from lorafleet_cluster.gateway.api.openai.requests import ALWAYS_HARMLESS, LenientModel
from lorafleet_cluster.gateway.request import Json, JsonObject, Tool, Unsupported

# These ask for something that only a server with stored responses could find.
STATEFUL = ("previous_response_id", "conversation", "prompt", "store", "background")
LOGPROBS = "message.output_text.logprobs"


# Items. Their other fields, such as `id` and `status`, come from a reply that is sent back.


class TextPart(BaseModel):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Texts = Annotated[
    list[
        Annotated[
            TextPart,
            of_type(
                "input_text",
                "output_text",
                "refusal",
                "reasoning_text",
                "summary_text",
                advice="Send only text, as input_text or output_text",
            ),
        ]
    ],
    Field(fail_fast=True),
    text_means(lambda text: {"type": "input_text", "text": text}),
]


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts

    def add_to(self, conversation: Conversation) -> None:
        if self.role == "user":
            conversation.begin("user")
        for part in self.content:
            conversation.add_text("system" if self.role == "developer" else self.role, part.text)


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Texts | None = None
    summary: Texts | None = None

    def add_to(self, conversation: Conversation) -> None:
        for part in self.content or self.summary or ():
            conversation.add_reasoning(part.text)


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: JsonObject

    @model_validator(mode="before")
    @classmethod
    def _drop_broken_arguments(cls, item: Any) -> Any:
        """Takes back a call that the model broke off in a stream."""
        return item | {"arguments": {}} if item.get("status") == "incomplete" else item

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_call(self.call_id, self.name, self.arguments)


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Texts

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_result(self.call_id, [part.text for part in self.output])


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    of_type("message", "reasoning", "function_call", "function_call_output", default="message"),
]


# Options


def _without_type(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    return {name: value for name, value in tool.items() if name != "type" and value is not None}


FunctionTool = Annotated[
    Tool,
    BeforeValidator(_without_type),
    of_type("function", advice="The fleet hosts no tools. Send only function tools"),
]


class ToolChoice(LenientModel):
    type: Literal["auto", "none", "required", "function"]
    name: str = ""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "function") != bool(self.name):
            raise ValueError('Force a tool with {"type": "function", "name": ...}')
        return self

    def to_options(self) -> Json:
        return {"forced_tool": self.name} if self.name else {"tool_choice": self.type}


class Format(LenientModel):
    type: Literal["text", "json_object", "json_schema"]
    value: JsonObject | None = Field(None, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = False  # the schema is enforced whatever this says

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.type == "json_schema") != (self.value is not None):
            raise ValueError('Send {"type": "json_schema", "name": ..., "schema": ...}')
        return self

    def to_schema(self) -> Json | None:
        return {"type": "object"} if self.type == "json_object" else self.value


class TextOptions(LenientModel):
    format: Format = Format(type="text")
    verbosity: Literal["medium"] = "medium"


class ReasoningOptions(LenientModel):
    ignored = ("summary", "generate_summary")  # a reply has all of the reasoning
    effort: str = Field("", pattern=r"^[a-z]{0,16}$")


class ResponseBody(ConversationBody):
    ignored = frozenset({*ALWAYS_HARMLESS, "stream_options", "max_tool_calls"} - {"metadata"})

    input: Annotated[
        list[Item],
        Field(fail_fast=True),
        text_means(lambda text: {"role": "user", "content": text}),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[FunctionTool] = Field([], max_length=128, fail_fast=True)
    tool_choice: Annotated[
        ToolChoice,
        of_type("auto", "none", "required", "function"),
        BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice),
    ] = ToolChoice(type="auto")
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: Json = Field({})
    include: list[str] = Field([], max_length=16, fail_fast=True)
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Unsupported = None
    context_management: Unsupported = None

    @classmethod
    def _normalize(cls, fields: Json) -> Json:
        if name := next(filter(fields.get, STATEFUL), None):
            raise InvalidRequestError(
                f"{name} is not supported, since the fleet stores no responses. Leave it out, and "
                "send the whole conversation as input.",
                param=name,
            )
        return super()._normalize({k: v for k, v in fields.items() if k not in STATEFUL})

    def _fields(self) -> Json:
        if LOGPROBS in self.include:
            raise InvalidRequestError(
                f"{LOGPROBS} is not supported. Ask /v1/chat/completions for logprobs.",
                param="include",
            )
        conversation = Conversation("input")
        if self.instructions:
            conversation.add_text("system", self.instructions)
        for item in self.input:
            item.add_to(conversation)
        return self.tool_choice.to_options() | {
            "prompts": [conversation.to_chat()],
            "max_tokens": self.max_output_tokens or self.max_tokens,
            "tools": self.tools,
            "json_schema": self.text.format.to_schema(),
            "reasoning_effort": self.reasoning.effort or self.reasoning_effort,
        }

"""A generation request, as every API's parser hands it to the inference pipeline."""

import dataclasses
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    SkipValidation,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import from_json, to_json

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.protocol import Grammar, SamplingParams
from lorafleet_store.records import TemplateVariables

MAX_BODY_BYTES = 4 << 20
MAX_ANSWERS = 1024
MAX_MESSAGES = 8192
MAX_FIELDS = 100  # of one object, since each unknown one would be an error of its own
MAX_BIASES = 1024
MAX_CHOICES = 4096
MAX_SCHEMA_BYTES = 1 << 20  # of a request's tools and schema, which are walked on the event loop
CLIENT_TIMEOUT_S = 60  # for a body to arrive, and for each part of a stream to be taken

Json = dict[str, Any]


def _parse_json(value: object) -> object:
    return from_json(value or "{}", allow_inf_nan=False) if isinstance(value, str) else value


JsonObject = Annotated[Json, BeforeValidator(_parse_json)]  # which may come as text
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)
]


@dataclass(frozen=True)
class Chat:
    """A conversation, in the form that transformers gives to chat templates."""

    messages: list[Json]
    tools: list[Json] | None = None
    variables: Json = field(default_factory=dict)
    prefill: str = ""  # follows what the template writes
    add_generation_prompt: bool = True
    continue_final_message: bool = False


Prompt = str | Chat | list[int]


class StrictModel(BaseModel):
    """Input that is frozen once parsed, and refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _limit_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(
                f"There are over {MAX_FIELDS} fields. Leave out those that are unknown"
            )
        return cls._normalize(fields)

    @classmethod
    def _normalize(cls, fields: Json) -> Json:
        """Lets a subclass rewrite the fields as they were sent, before they are checked."""
        return fields


class ScaledAdapter(StrictModel):
    name: str
    scale: float = Field(1.0, ge=-100, le=100)


class Mix(StrictModel):
    adapters: list[ScaledAdapter] = Field([], max_length=16)


class Tool(StrictModel):
    model_config = ConfigDict(extra="ignore")  # such as `return`, which only a template reads

    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str = ""
    parameters: JsonObject = {}  # a schema. Empty: it takes no arguments
    strict: bool | None = None  # its calls keep to the schema even where none is forced
    _as_sent: Json

    @property
    def as_sent(self) -> Json:
        """The tool exactly as it was sent. Templates print it, so even its keys' order counts."""
        return self._as_sent

    def wrap_in(self, wrapper: Json) -> None:
        """Keeps the object that the tool was sent in, such as `{"type": ..., "function": ...}`."""
        given = wrapper | {"function": self._as_sent["function"]}
        self._as_sent = given if "type" in given else self._as_sent | given

    @model_validator(mode="wrap")
    @classmethod
    def _keep_as_sent(cls, fields: Any, check: ModelWrapValidatorHandler[Self]) -> Self:
        tool = check(fields)
        if isinstance(fields, dict):
            schemas = [k for k, v in fields.items() if isinstance(v, dict) and "properties" in v]
            if misnamed := [k for k in schemas if k != "return" and "parameters" not in fields]:
                raise ValueError(f"A tool's schema goes in parameters, not in {misnamed[0][:60]}")
            is_text = isinstance(fields.get("parameters"), str)
            function = fields | {"parameters": tool.parameters} if is_text else fields
            given = {name: value for name, value in function.items() if value is not None}
            tool._as_sent = {"type": "function", "function": given}
        return tool


class StructuredOutputs(StrictModel):
    """The form of a whole answer, in vLLM's terms."""

    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, max_length=MAX_CHOICES, fail_fast=True)
    grammar: str | None = None
    json_schema: JsonObject | None = Field(None, alias="json")
    json_object: bool = False

    @classmethod
    def _normalize(cls, fields: Json) -> Json:
        return {name: value for name, value in fields.items() if value not in (None, False)}

    @model_validator(mode="after")
    def _is_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("Send exactly one of regex, choice, grammar, json and json_object")
        return self

    def to_schema(self) -> Json | None:
        return {"type": "object"} if self.json_object else self.json_schema

    def to_grammar(self) -> Grammar | None:
        if self.choice:
            return Grammar("choice", to_json(self.choice).decode())
        if self.regex is not None:
            return Grammar("regex", self.regex)
        return None if self.grammar is None else Grammar("gbnf", self.grammar)


# The gateway works these out from other options. A caller may set the rest of SamplingParams.
DERIVED_PARAMS = {"calls", "json_schema", "grammar", "reasoning"}
SAMPLING_OPTIONS: dict[str, Any] = {
    param.name: param.type
    for param in dataclasses.fields(SamplingParams)
    if param.name not in DERIVED_PARAMS
}

if TYPE_CHECKING:
    SamplingOptions = Mix
else:  # None leaves an option to the model's defaults
    SamplingOptions = create_model(
        "SamplingOptions",
        __base__=Mix,
        **{name: (kind | None, None) for name, kind in SAMPLING_OPTIONS.items()},
    )


class GenerationOptions(SamplingOptions):
    """The options that gRPC and OpenAI's API spell alike."""

    max_tokens: int | None = Field(None, ge=0)
    stop: StopStrings = Field([])
    stop_token_ids: list[int] = Field([], max_length=64, fail_fast=True)
    skip_special_tokens: bool | None = None  # None: the base's, but not an adapter's own
    chat_template_kwargs: Annotated[TemplateVariables, BeforeValidator(_parse_json)] = Field({})
    reasoning_effort: str = Field("", pattern=r"^[a-z]{0,16}$")
    ignore_eos: bool = False
    explain: bool = False
    n: int = Field(1, ge=1, le=MAX_ANSWERS)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({})
    echo: bool = False
    parallel_tool_calls: bool = True
    exclude_tools_when_tool_choice_none: bool = True  # from the prompt
    user: str = Field("", max_length=256)
    include_stop_str_in_output: bool = False
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # None: to a text, but not to a chat
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1: as many as fit
    cache_salt: str = Field("", max_length=1024)
    priority: int = Field(0, ge=-(2**63), lt=2**63)
    structured_outputs: StructuredOutputs | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: Any) -> Any:
        """Counts the biases first. Pydantic would check each before it counted them."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"Send at most {MAX_BIASES} token ids")
        return biases

    def sampling_options(self) -> Json:
        """Returns the fields of SamplingParams that the caller has set."""
        given = {name: v for name in SAMPLING_OPTIONS if (v := getattr(self, name)) is not None}
        return given | {"logit_bias": tuple(self.logit_bias.items())}


class InferenceRequest(GenerationOptions):
    """Each of its prompts gets `n` answers."""

    model: str
    prompts: SkipValidation[Sequence[Prompt]]  # the parser has checked them
    stream: bool = False
    default_max_tokens: int | None = None  # if the model has none. None: until the context is full
    json_schema: JsonObject | None = None
    tools: list[Tool] = Field([], max_length=128, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None
    return_prompt_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    is_background: bool = False  # it runs only in idle capacity. No API lets a caller set it

    @property
    def num_answers(self) -> int:
        return len(self.prompts) * self.n

    @property
    def grammar(self) -> Grammar | None:
        return self.structured_outputs.to_grammar() if self.structured_outputs else None

    @classmethod
    def _normalize(cls, fields: Json) -> Json:
        """Moves a schema in `structured_outputs` to `json_schema`."""
        if (outputs := fields.get("structured_outputs")) is None:
            return fields
        if fields.get("json_schema") is not None:
            raise InvalidRequestError(
                "An answer has one form. Send structured_outputs or a JSON schema, not both.",
                param="structured_outputs",
            )
        return fields | {"json_schema": StructuredOutputs.model_validate(outputs).to_schema()}

    @model_validator(mode="after")
    def _limit_schemas(self) -> Self:
        if not (self.tools or self.json_schema):
            return self
        schemas = [self.json_schema, *(tool.as_sent for tool in self.tools)]
        if len(to_json(schemas)) > MAX_SCHEMA_BYTES:
            raise InvalidRequestError(
                f"The schemas are over {MAX_SCHEMA_BYTES >> 20} MiB in all. Shorten them.",
                param="tools" if self.tools else "json_schema",
            )
        return self


def new_request_id() -> str:
    return uuid.uuid4().hex


def client_request_id(header: str) -> str:
    """Returns a caller's own `x-request-id`, or "" if it is unfit for logs and headers."""
    return header if re.fullmatch(r"[!-~]{1,128}", header) else ""


# A chat's messages


def _refuse_if_set(value: object) -> None:
    if value:
        raise ValueError("Not supported. Leave it out")


Unsupported = Annotated[None, BeforeValidator(_refuse_if_set)]


class FunctionCall(StrictModel):
    name: str
    arguments: JsonObject = Field({})  # templates write it with `tojson`, which would quote a text


class MessageToolCall(StrictModel):
    id: str = ""
    function: FunctionCall


class Message(StrictModel):
    """A chat's message. Unknown fields go to the chat template, as in transformers."""

    model_config = ConfigDict(extra="allow")

    role: str
    content: str = ""
    name: str = ""
    tool_calls: tuple[MessageToolCall, ...] = ()
    tool_call_id: str = ""
    reasoning_content: str | None = None
    # Other servers act on these, so to pass over one would change the answer.
    audio: Unsupported = None
    function_call: Unsupported = None
    images: Unsupported = None
    partial: Unsupported = None
    prefix: Unsupported = None

    @model_validator(mode="after")
    def _refuse_misspelt_content(self) -> Self:
        others = self.model_extra or {}
        said = {"content", "tool_calls", "reasoning_content", "reasoning"}
        if others and said.isdisjoint(self.model_fields_set):
            raise ValueError(f"It has {min(others)[:60]} but no content. Check the spelling")
        return self


def chat_of(messages: Sequence[Message]) -> Chat:
    return Chat([_for_templates(message) for message in messages])


def _for_templates(message: Message) -> Json:
    """Returns a message without its empty keys, since templates ask whether a key is there."""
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

"""What a chat template does with tools, found by having it render a sample."""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from cachetools import LRUCache

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.inference.tool_parsers import (
    CallOrValueParser,
    ForcedToolParser,
    HermesToolParser,
    LlamaToolParser,
    ToolParser,
    new_call_id,
)
from lorafleet_cluster.gateway.request import Chat, Json, Options, Order, Prompt, Tool
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.text.json_schema import check_schema

Style = Literal["hermes", "llama"]

_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A city."}},
    "required": ["city"],
}
_TOOL = {"name": "sample_tool", "description": "sample_purpose", "parameters": _PARAMETERS}
_CALL = {"name": "sample_tool", "arguments": {"city": "sample_argument"}}
_ID = new_call_id()
SAMPLE = Chat(
    messages=[
        {"role": "user", "content": "Hello"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "id": _ID, "function": _CALL}],
        },
        {"role": "tool", "content": "sample_result", "tool_call_id": _ID, "name": "sample_tool"},
    ],
    tools=[{"type": "function", "function": _TOOL}],
)
STYLES: dict[Style, re.Pattern[str]] = {
    "hermes": re.compile(r'<tool_call>\s*\{[^{}]{0,200}"arguments":'),
    # The call is the whole message, so only a header can come before it.
    "llama": re.compile(r'[>\n]\{"name": ?"sample_tool", ?"parameters": ?\{"city"'),
}


@dataclass(frozen=True)
class ToolSupport:
    shows_tools: bool = False
    shows_calls: bool = False  # earlier ones, and their results
    style: Style | None = None  # in which the model writes a call. None: one that we cannot read


async def probe_tool_support(
    codec: ModelTokenizer, variables: Json, has_tools: bool
) -> ToolSupport:
    """A template may show earlier calls only in a chat that has tools."""
    sample = replace(SAMPLE, variables=variables, tools=SAMPLE.tools if has_tools else None)
    try:
        text = await codec.render(sample)
    except InvalidRequestError:
        return ToolSupport()
    return ToolSupport(
        shows_tools="sample_purpose" in text,
        shows_calls="sample_argument" in text and "sample_result" in text,
        style=next((style for style, pattern in STYLES.items() if pattern.search(text)), None),
    )


# The form of a request's answers: free text, JSON, or calls.


OTHER_TEMPLATE = "push the adapter with a Hermes- or Llama-style chat template"


@dataclass(frozen=True)
class OutputFormat:
    tools: list[Json] | None = None  # for the chat template to show
    schema: str | None = None  # for the engine to hold the answer to
    reader: Callable[[], ToolParser] = ToolParser

    @property
    def has_calls(self) -> bool:
        return self.reader is not ToolParser

    def shown_in(self, prompt: Prompt) -> Prompt:
        return replace(prompt, tools=self.tools) if isinstance(prompt, Chat) else prompt


async def choose_output_format(order: Order, codec: ModelTokenizer) -> OutputFormat:
    options, has_calls = order.options, any(map(_has_calls, order.prompts))
    tools = _callable_tools(order)
    variables = next((each.variables for each in order.prompts if isinstance(each, Chat)), {})
    dialect = (
        await probe_tool_support(codec, variables, bool(tools))
        if tools or has_calls
        else ToolSupport()
    )
    if has_calls and not dialect.shows_calls:
        raise InvalidRequestError(
            "This model's chat template cannot show tool calls and their results. Send them as "
            f"plain messages, or {OTHER_TEMPLATE}.",
            param="messages",
        )
    if not tools:
        return OutputFormat(
            schema=await _checked(options.json_schema, "json_schema", options, codec)
        )
    schema, reader = _way_of_calling(tools, options, dialect)
    return OutputFormat(
        [tool.as_sent for tool in options.tools] if dialect.shows_tools else None,
        await _checked(schema, "tools", options, codec),
        partial(reader, {tool.name for tool in tools}, options.parallel_tool_calls),
    )


def _callable_tools(order: Order) -> list[Tool]:
    options = order.options
    if options.tools and not all(isinstance(prompt, Chat) for prompt in order.prompts):
        raise InvalidRequestError("Tools are for a chat. Send messages.", param="tools")
    if len({tool.name for tool in options.tools}) < len(options.tools):
        raise InvalidRequestError("Two tools have the same name. Rename one.", param="tools")
    for tool in options.tools:
        _check_takes_an_object(tool)
    if options.tool_choice == "none" and not options.forced_tool:
        return []
    tools = [tool for tool in options.tools if options.forced_tool in (None, tool.name)]
    if _must_call(options) and (not tools or options.tool_choice == "none"):
        raise InvalidRequestError(
            "A call is forced, but the request offers no such tool. List it in tools, and do not "
            "set tool_choice to none.",
            param="tool_choice",
        )
    return tools


def _check_takes_an_object(tool: Tool) -> None:
    kinds = tool.parameters.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise InvalidRequestError(
            f'The parameters of the tool {tool.name} must have the type "object". Make this '
            "schema one of an object's properties.",
            param="tools",
        )


def _way_of_calling(
    tools: list[Tool], options: Options, dialect: ToolSupport
) -> tuple[Json | None, Callable[[Collection[str], bool], ToolParser]]:
    # With nothing to choose, the schema says enough.
    if not dialect.shows_tools and not (_must_call(options) and len(tools) == 1):
        raise InvalidRequestError(
            "This model's chat template cannot show tools, so the model cannot choose among them. "
            f"Force one by name, or {OTHER_TEMPLATE}.",
            param="tools",
        )
    key = "parameters" if dialect.style == "llama" else "arguments"
    if _must_call(options):
        is_one = options.forced_tool or not options.parallel_tool_calls
        return (one_call if is_one else several_calls)(tools, key), ForcedToolParser
    if options.json_schema is not None:
        schema = one_call(tools, key, otherwise=options.json_schema)
        return schema, partial(CallOrValueParser, key=key)
    if dialect.style is None:
        raise InvalidRequestError(
            "This model's chat template writes tool calls in a style that lorafleet cannot read. "
            f"Set tool_choice to required, force a tool by name, or {OTHER_TEMPLATE}.",
            param="tool_choice",
        )
    return None, HermesToolParser if dialect.style == "hermes" else LlamaToolParser


async def _checked(
    schema: Json | None, param: str, options: Options, codec: ModelTokenizer
) -> str | None:
    if schema is None:
        return None
    if options.ignore_eos:
        raise InvalidRequestError(
            "JSON output and forced calls end with the end-of-text token. Leave out ignore_eos.",
            param="ignore_eos",
        )
    if not await codec.spells_as_its_base():
        raise InvalidRequestError(
            "JSON output and forced calls are held to the base's tokens, which this adapter's own "
            "tokenizer spells differently. Ask for the form in the prompt instead.",
            param=param,
        )
    return json.dumps(schema, ensure_ascii=False)


def _must_call(options: Options) -> bool:
    return bool(options.forced_tool) or options.tool_choice == "required"


def _has_calls(prompt: Prompt) -> bool:
    return isinstance(prompt, Chat) and any("tool_calls" in each for each in prompt.messages)


# JSON schemas that hold a model to calling tools.


NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def one_call(tools: Sequence[Tool], key: str, otherwise: Json | None = None) -> Json:
    """`{"name": ..., key: {...}}`, or else a value that fits `otherwise`."""
    choices = [_call(tool.name, key, f"#/$defs/{n}") for n, tool in enumerate(tools)]
    schemas = [(tool.parameters or NO_ARGUMENTS) | {"type": "object"} for tool in tools]
    if otherwise is not None:
        choices.append({"$ref": f"#/$defs/{len(schemas)}"})
        schemas.append(otherwise)
    definitions = {str(n): _moved(schema, f"#/$defs/{n}") for n, schema in enumerate(schemas)}
    return {"anyOf": choices, "$defs": definitions}


def several_calls(tools: Sequence[Tool], key: str) -> Json:
    call = one_call(tools, key)
    definitions = call.pop("$defs")
    return {"type": "array", "items": call, "minItems": 1, "$defs": definitions}


def _call(name: str, key: str, reference: str) -> Json:
    return {
        "type": "object",
        "properties": {"name": {"const": name}, key: {"$ref": reference}},
        "required": ["name", key],
        "additionalProperties": False,
    }


def _moved(schema: Json, place: str) -> Json:
    """The schema, with its references to itself mended for a place inside another."""

    def mended(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: mended(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [mended("", item) for item in value]
        if key == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            return place + value[1:]
        return value

    return {key: mended(key, item) for key, item in schema.items() if key not in ("$id", "$schema")}


# Checks tenants' JSON schemas. A new one takes a process, and may take it seconds.


AT_ONCE = 2


class SchemaValidator:
    def __init__(self) -> None:
        self._turns = FairSemaphore(total=AT_ONCE, per_tenant=1)
        self._threads = ThreadPoolExecutor(AT_ONCE, "schemas")
        self._passed: LRUCache[tuple[str, bytes], bool] = LRUCache(10_000)

    async def check(self, share: Share, schema: str, param: str) -> None:
        key = (share.tenant, hashlib.sha256(schema.encode()).digest())
        if self._passed.get(key):
            return
        try:
            await self._turns.run(share, partial(check_schema, schema), self._threads)
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), param=param) from None
        self._passed[key] = True

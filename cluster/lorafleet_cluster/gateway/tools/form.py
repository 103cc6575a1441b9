"""The form of a request's answers: free text, JSON, or calls."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.request import Chat, Json, Options, Order, Prompt, Tool
from lorafleet_cluster.gateway.text.codec import Codec
from lorafleet_cluster.gateway.tools.dialect import Dialect, dialect_of
from lorafleet_cluster.gateway.tools.readers import (
    CallOrValueReader,
    ForcedReader,
    JsonReader,
    Reader,
    TagReader,
)
from lorafleet_cluster.gateway.tools.schemas import one_call, several_calls

OTHER_TEMPLATE = "push the adapter with a Hermes- or Llama-style chat template"


@dataclass(frozen=True)
class Form:
    tools: list[Json] | None = None  # for the chat template to show
    schema: str | None = None  # for the engine to hold the answer to
    reader: Callable[[], Reader] = Reader

    @property
    def has_calls(self) -> bool:
        return self.reader is not Reader

    def shown_in(self, prompt: Prompt) -> Prompt:
        return replace(prompt, tools=self.tools) if isinstance(prompt, Chat) else prompt


async def form_of(order: Order, codec: Codec) -> Form:
    options, has_calls = order.options, any(map(_has_calls, order.prompts))
    tools = _callable_tools(order)
    variables = next((each.variables for each in order.prompts if isinstance(each, Chat)), {})
    dialect = await dialect_of(codec, variables, bool(tools)) if tools or has_calls else Dialect()
    if has_calls and not dialect.shows_calls:
        raise InvalidRequestError(
            "This model's chat template cannot show tool calls and their results. Send them as "
            f"plain messages, or {OTHER_TEMPLATE}.",
            param="messages",
        )
    if not tools:
        return Form(schema=await _checked(options.json_schema, "json_schema", options, codec))
    schema, reader = _way_of_calling(tools, options, dialect)
    return Form(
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
    tools: list[Tool], options: Options, dialect: Dialect
) -> tuple[Json | None, Callable[[Collection[str], bool], Reader]]:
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
        return (one_call if is_one else several_calls)(tools, key), ForcedReader
    if options.json_schema is not None:
        schema = one_call(tools, key, otherwise=options.json_schema)
        return schema, partial(CallOrValueReader, key=key)
    if dialect.style is None:
        raise InvalidRequestError(
            "This model's chat template writes tool calls in a style that lorafleet cannot read. "
            f"Set tool_choice to required, force a tool by name, or {OTHER_TEMPLATE}.",
            param="tool_choice",
        )
    return None, TagReader if dialect.style == "hermes" else JsonReader


async def _checked(schema: Json | None, param: str, options: Options, codec: Codec) -> str | None:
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

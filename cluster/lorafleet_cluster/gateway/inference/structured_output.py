"""Structured output: chooses the JSON schema and the tool parser for a request's answers."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from cachetools import LRUCache

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.inference.call_arguments import Signature, plain_object
from lorafleet_cluster.gateway.inference.call_formats import LLAMA, format_that_frames
from lorafleet_cluster.gateway.inference.reasoning import tag_tokens
from lorafleet_cluster.gateway.inference.tokenizer import ModelTokenizer
from lorafleet_cluster.gateway.inference.tool_parsers import (
    CallOrValueParser,
    CallParser,
    ForcedCallParser,
    ToolParser,
)
from lorafleet_cluster.gateway.inference.tool_support import (
    NO_SUPPORT,
    ToolSupport,
    probe_tool_support,
)
from lorafleet_cluster.gateway.request import Chat, InferenceRequest, Json, Prompt, Tool
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.protocol import CallSyntax, Grammar
from lorafleet_deployments.text.grammars import to_llguidance
from lorafleet_deployments.text.json_schema import check_schema

OTHER_TEMPLATE = "push the adapter with another chat template, such as Qwen's"

NewParser = Callable[[], ToolParser]


@dataclass(frozen=True)
class OutputFormat:
    """The form of a request's answers: free text, JSON, or tool calls."""

    tools: list[Json] | None = None  # for the chat template to show
    schema: str | None = None  # for the engine to hold the answer to
    new_parser: NewParser = ToolParser
    has_calls: bool = False
    calls: CallSyntax | None = None  # if the schema holds only their arguments, amid free text
    support: ToolSupport = NO_SUPPORT

    def shown_in(self, prompt: Prompt) -> Prompt:
        if not isinstance(prompt, Chat):
            return prompt
        return replace(self.support.with_calls_shown(prompt), tools=self.tools)


async def choose_output_format(
    request: InferenceRequest, tokenizer: ModelTokenizer
) -> OutputFormat:
    """Refuses tools or a schema that the model's template or tokenizer cannot honour."""
    has_calls = any(map(_has_calls, request.prompts))
    tools = _callable_tools(request)
    variables = next((each.variables for each in request.prompts if isinstance(each, Chat)), {})
    is_shown = bool(tools) or not request.exclude_tools_when_tool_choice_none
    shown = [tool.as_sent for tool in request.tools] if is_shown else []
    support = (
        await probe_tool_support(tokenizer, variables, bool(shown))
        if shown or has_calls
        else NO_SUPPORT
    )
    if has_calls and not support.shows_calls:
        raise InvalidRequestError(
            "This model's chat template cannot show tool calls and their results. Send them as "
            f"plain messages, or {OTHER_TEMPLATE}.",
            param="messages",
        )
    if request.grammar:
        if tools:
            raise InvalidRequestError(
                "A regex, choices or a grammar leave no room for calls. Set tool_choice to none.",
                param="structured_outputs",
            )
        await _check_can_constrain("structured_outputs", request, tokenizer)
    if not tools:
        text = await _schema_text(request.json_schema, "json_schema", request, tokenizer)
        parser = ToolParser if text else _text_parser(request, tokenizer)
        return OutputFormat(shown or None, text, parser, support=support)
    schema, parser = _schema_and_parser(tools, request, support)
    calls = None
    if schema and support.form and not _must_call(request) and request.json_schema is None:
        tokens = await tag_tokens(tokenizer, support.form.markers)
        calls = replace(support.form.syntax([tool.name for tool in tools]), tokens=tokens)
        request = request.model_copy(update={"ignore_eos": False})  # free text can always go on
    return OutputFormat(
        shown if support.shows_tools else None,
        await _schema_text(schema, "tools", request, tokenizer),
        parser,
        has_calls=True,
        calls=calls,
        support=support,
    )


def _text_parser(request: InferenceRequest, tokenizer: ModelTokenizer) -> NewParser:
    is_chat = all(isinstance(prompt, Chat) for prompt in request.prompts)
    form = format_that_frames(tokenizer.text.chat_template or "") if is_chat else None
    return partial(CallParser, form, {}) if form else ToolParser


def _callable_tools(request: InferenceRequest) -> list[Tool]:
    if request.tools and not all(isinstance(prompt, Chat) for prompt in request.prompts):
        raise InvalidRequestError("Tools are for a chat. Send messages.", param="tools")
    if len({tool.name for tool in request.tools}) < len(request.tools):
        raise InvalidRequestError("Two tools have the same name. Rename one.", param="tools")
    for tool in request.tools:
        _check_takes_an_object(tool)
    if request.tool_choice == "none" and not request.forced_tool:
        return []
    tools = [tool for tool in request.tools if request.forced_tool in (None, tool.name)]
    if _must_call(request) and (not tools or request.tool_choice == "none"):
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


def _schema_and_parser(
    tools: list[Tool], request: InferenceRequest, support: ToolSupport
) -> tuple[Json | None, NewParser]:
    # With nothing to choose, the schema says enough.
    if not support.shows_tools and not (_must_call(request) and len(tools) == 1):
        raise InvalidRequestError(
            "This model's chat template cannot show tools, so the model cannot choose among them. "
            f"Force one by name, or {OTHER_TEMPLATE}.",
            param="tools",
        )
    key = "parameters" if support.form is LLAMA else "arguments"
    bare = replace(LLAMA, keys=("name", key), arguments=plain_object)
    given: Json = {
        "tools": {tool.name: Signature(tool.parameters) for tool in tools},
        "is_parallel": request.parallel_tool_calls,
        "is_streamed": request.stream,
    }
    if _must_call(request):
        is_one = request.forced_tool or not request.parallel_tool_calls
        schema = (one_call if is_one else several_calls)(tools, key)
        return schema, partial(ForcedCallParser, bare, **given)
    if (value := request.json_schema) is not None:
        given["is_streamed"] = request.stream and _cannot_have(value, key)
        return one_call(tools, key, otherwise=value), partial(CallOrValueParser, bare, **given)
    if support.form is None:
        raise InvalidRequestError(
            "This model's chat template writes tool calls in a style that lorafleet cannot read. "
            f"Set tool_choice to required, force a tool by name, or {OTHER_TEMPLATE}.",
            param="tool_choice",
        )
    if any(tool.strict for tool in tools):
        as_json = replace(support.form, arguments=plain_object)
        return strict_arguments(tools), partial(CallParser, as_json, **given)
    return None, partial(CallParser, support.form, **given)


def _cannot_have(schema: Json, key: str) -> bool:
    """Whether no value of the schema has this key, so that none begins as a call does."""
    properties = schema.get("properties", {})
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    return is_closed and isinstance(properties, dict) and key not in properties


async def _schema_text(
    schema: Json | None, param: str, request: InferenceRequest, tokenizer: ModelTokenizer
) -> str | None:
    if schema is None:
        return None
    await _check_can_constrain(param, request, tokenizer)
    return json.dumps(schema, ensure_ascii=False)


async def _check_can_constrain(
    param: str, request: InferenceRequest, tokenizer: ModelTokenizer
) -> None:
    if request.ignore_eos:
        raise InvalidRequestError(
            "Structured output and forced calls end with the end-of-text token. Leave out "
            "ignore_eos.",
            param="ignore_eos",
        )
    if not await tokenizer.decodes_like_base():
        raise InvalidRequestError(
            "Structured output, forced calls and strict tools are held to the base's tokens, which "
            "this adapter's own tokenizer spells differently. Ask for the form in the prompt "
            "instead.",
            param=param,
        )


def _must_call(request: InferenceRequest) -> bool:
    return bool(request.forced_tool) or request.tool_choice == "required"


def _has_calls(prompt: Prompt) -> bool:
    return isinstance(prompt, Chat) and any("tool_calls" in each for each in prompt.messages)


# JSON schemas that hold a model to calling tools


NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def one_call(tools: Sequence[Tool], key: str, otherwise: Json | None = None) -> Json:
    """Returns a schema for `{"name": ..., key: {...}}`, or a value that fits `otherwise`."""
    choices = [_call(tool.name, key, f"#/$defs/{n}") for n, tool in enumerate(tools)]
    schemas = list(map(_arguments, tools))
    if otherwise is not None:
        choices.append({"$ref": f"#/$defs/{len(schemas)}"})
        schemas.append(otherwise)
    return {"anyOf": choices, "$defs": _numbered(schemas)}


def several_calls(tools: Sequence[Tool], key: str) -> Json:
    call = one_call(tools, key)
    definitions = call.pop("$defs")
    return {"type": "array", "items": call, "minItems": 1, "$defs": definitions}


def strict_arguments(tools: Sequence[Tool]) -> Json:
    """Returns the schema that goes with a `CallSyntax`. Other tools take any object."""
    definitions = _numbered([_arguments(t) if t.strict else {"type": "object"} for t in tools])
    return {"anyOf": [{"$ref": f"#/$defs/{n}"} for n in definitions], "$defs": definitions}


def _arguments(tool: Tool) -> Json:
    return (tool.parameters or NO_ARGUMENTS) | {"type": "object"}


def _numbered(schemas: Sequence[Json]) -> Json:
    return {str(n): _nested_at(schema, f"#/$defs/{n}") for n, schema in enumerate(schemas)}


def _call(name: str, key: str, reference: str) -> Json:
    return {
        "type": "object",
        "properties": {"name": {"const": name}, key: {"$ref": reference}},
        "required": ["name", key],
        "additionalProperties": False,
    }


def _nested_at(schema: Json, place: str) -> Json:
    """Returns the schema, with its references to itself mended for a place inside another."""

    def mended(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: mended(name, item) for name, item in value.items()}
        if isinstance(value, list):
            return [mended("", item) for item in value]
        if key == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            return place + value[1:]
        return value

    return {key: mended(key, item) for key, item in schema.items() if key not in ("$id", "$schema")}


MAX_CONCURRENT_CHECKS = 2


class SchemaValidator:
    """Checks tenants' schemas and grammars once each, in a process, which may take seconds."""

    def __init__(self) -> None:
        self._semaphore = FairSemaphore(total=MAX_CONCURRENT_CHECKS, per_tenant=1)
        self._threads = ThreadPoolExecutor(MAX_CONCURRENT_CHECKS, "schemas")
        self._passed: LRUCache[tuple[str, bytes], bool] = LRUCache(10_000)

    async def check(self, share: Share, form: str | Grammar, param: str) -> None:
        key = (share.tenant, hashlib.sha256(str(form).encode()).digest())
        if self._passed.get(key):
            return
        work = (
            partial(check_schema, form) if isinstance(form, str) else partial(to_llguidance, form)
        )
        try:
            await self._semaphore.run(share, work, self._threads)
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), param=param) from None
        self._passed[key] = True

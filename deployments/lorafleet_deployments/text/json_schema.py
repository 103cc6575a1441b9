"""Checks that a JSON schema can be enforced, and turns it into an llguidance grammar."""

import json
import re
from collections.abc import Container, Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from lorafleet.errors import InvalidRequestError, UnavailableError
from lorafleet_deployments.protocol import CallSyntax, ReasoningTags
from lorafleet_deployments.runtime.subprocess import (
    WorkerExitedError,
    WorkerProcess,
    environment_without_credentials,
)
from lorafleet_deployments.text.call_grammar import call_rules
from lorafleet_deployments.text.json_schema_rewrites import Rewriter
from lorafleet_store.names import quoted

MAX_BYTES = 128 * 2**10
MAX_DEPTH = 64  # of JSON objects and arrays
MAX_PATTERN_LENGTH = 1000  # a token's cost can grow with its square, unseen by llguidance's limits
MAX_INTEGER = 2**53  # llguidance would round a larger one
COMPILE_CPU_S = 1
COMPILE_MEMORY_BYTES = 2**30

# llguidance ignores keywords that it does not know, so those that it enforces are listed, by
# what their values are.
COMBINATORS = {"anyOf", "oneOf", "allOf"}
SCHEMA_KEYWORDS = {"items", "prefixItems", "additionalProperties"} | COMBINATORS
SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
VALUE_KEYWORDS = {"$ref", "type", "const", "enum", "required", "maxProperties"}
VALUE_KEYWORDS |= {"minItems", "maxItems", "minLength", "maxLength", "pattern", "format"}
VALUE_KEYWORDS |= {"multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
ENFORCED_KEYWORDS = SCHEMA_KEYWORDS | SCHEMA_MAP_KEYWORDS | VALUE_KEYWORDS
# These rule out no value, and are dropped. An old `$schema` would switch newer keywords off.
ANNOTATIONS = {"$schema", "$comment", "title", "description", "default", "example", "examples"}
ANNOTATIONS |= {"deprecated", "readOnly", "writeOnly", "discriminator", "nullable"}

# One optional space after a comma or colon, and no other: a model cannot pad for ever.
WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forcing would tokenize a schema's fixed text, at any length and into special tokens too.
OPTIONS = {"no_forcing": True}
# The parts of llguidance's messages that are about the grammar, which tenants never see.
GRAMMAR_INTERNALS = re.compile(r"^at [^:]*: [^:]*: |(\s1 \| %|Enable 'coerce|<non-verbose).*", re.S)
SIMPLIFY_SCHEMA = "Use fewer alternatives and references, simpler patterns, or smaller counts."


def check_schema(schema: str) -> None:
    """Rejects a schema that cannot be enforced. Blocks while a worker process tries a new one."""
    schema_to_grammar(schema)


def schema_to_grammar(
    schema: str, reasoning: ReasoningTags | None = None, calls: CallSyntax | None = None
) -> str:
    """Returns a grammar that is safe to compile in this process. Checks as `check_schema` does."""
    root = _enforced_part(_parse(schema))
    if not calls:
        return checked_grammar(_json_rule(root), reasoning, "JSON schema")
    own = ({"$ref": f"#/$defs/{n}", "$defs": {n: each}} for n, each in root["$defs"].items())
    return _checked(call_rules(calls, list(map(_json_rule, own)), reasoning), "JSON schema")


def checked_grammar(value: str, reasoning: ReasoningTags | None, name: str) -> str:
    """Returns a grammar for a value in Lark's syntax, once a worker process has compiled it."""
    value_rule = f"{_reasoning_rules(reasoning)}\nvalue" if reasoning else "start"
    return _checked(f"{value_rule}: {value}", name)


def _checked(rules: str, name: str) -> str:
    grammar = f"%llguidance {json.dumps(OPTIONS)}\n{rules}"
    if problem := _compile_error(grammar, name):
        raise InvalidRequestError(problem)
    return grammar


def _json_rule(schema: dict[str, Any]) -> str:
    text = json.dumps(schema | {"x-guidance": WHITESPACE})
    json.loads(text, parse_int=_check_integer)
    return f"%json {text}"


def _reasoning_rules(reasoning: ReasoningTags) -> str:
    """Returns rules for any text up to the first closing tag, a little space, and the value."""
    then = reasoning.answer_opening
    rest = f"thought {json.dumps(then)}" if then else "thought /[ \\n]{1,4}/?"
    before = rest if reasoning.is_open else f"({json.dumps(reasoning.opening)} {rest})?"
    return f"start: {before} value\nthought[lazy]: /(?s:.*)/ {json.dumps(reasoning.closing)}"


def _parse(schema: str) -> dict[str, Any]:
    if len(schema.encode(errors="replace")) > MAX_BYTES:
        raise InvalidRequestError(f"The JSON schema is over {MAX_BYTES // 2**10} KiB. Shorten it.")
    too_deep = f"The JSON schema nests over {MAX_DEPTH} levels deep. Move parts of it to $defs."
    try:
        root = json.loads(schema)
    except RecursionError:
        raise InvalidRequestError(too_deep) from None
    except ValueError as error:
        raise InvalidRequestError(f"The JSON schema is not JSON. Mend this: {error}.") from None
    if not isinstance(root, dict):
        raise InvalidRequestError('A JSON schema must be an object, such as {"type": "object"}.')
    level: list[Any] = [root]
    for _ in range(MAX_DEPTH):
        values = (v for node in level for v in (node.values() if isinstance(node, dict) else node))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise InvalidRequestError(too_deep)
    return root


def _enforced_part(root: dict[str, Any]) -> dict[str, Any]:
    """Rewrites a schema and strips its annotations, in place, and checks what remains."""
    root.pop("$id", None)  # references are all local, so nothing depends on it
    schemas, rewriter = {}, Rewriter(root)
    for pointer, schema in _walk(root, "#"):  # which goes on into what a rewrite adds
        schemas[pointer] = schema
        if isinstance(schema, dict):
            rewriter.rewrite(schema, pointer)
    for pointer, schema in schemas.items():
        if isinstance(schema, dict):
            for keyword in [k for k in schema if k in ANNOTATIONS or k.startswith("x-")]:
                del schema[keyword]
            _check_keywords(schema, pointer, schemas)
    _check_cycles(schemas)
    return root


def _check_keywords(schema: dict[str, Any], pointer: str, pointers: Container[str]) -> None:
    if unknown := schema.keys() - ENFORCED_KEYWORDS:
        raise InvalidRequestError(
            f"The JSON schema has {quoted(min(unknown))} at {quoted(pointer)}, which cannot be "
            "enforced. Remove it, and check the answer for it yourself."
        )
    if unquote(target := str(schema.get("$ref", "#"))) not in pointers:
        raise InvalidRequestError(
            f"The $ref {quoted(target)} is not a part of the JSON schema, and nothing is fetched. "
            "Put its target in $defs, and refer to it as #/$defs/NAME."
        )
    by_pattern = schema.get("patternProperties")
    patterns = [str(schema.get("pattern")), *(by_pattern if isinstance(by_pattern, dict) else ())]
    if max(map(len, patterns)) > MAX_PATTERN_LENGTH:
        raise InvalidRequestError(
            f"The JSON schema has a pattern of over {MAX_PATTERN_LENGTH} characters at "
            f"{quoted(pointer)}. Shorten it."
        )


def _check_cycles(schemas: dict[str, Any]) -> None:
    """Rejects a schema that is defined as itself.

    llguidance would meet the cycle only when an answer reaches it, and name no cause.
    """
    same_value: TopologicalSorter[str] = TopologicalSorter()
    for pointer, schema in schemas.items():
        for keyword, value in schema.items() if isinstance(schema, dict) else ():
            if keyword == "$ref":
                same_value.add(pointer, unquote(str(value)))
            elif keyword in COMBINATORS and isinstance(value, list):
                same_value.add(pointer, *(f"{pointer}/{keyword}/{n}" for n in range(len(value))))
    try:
        same_value.prepare()
    except CycleError as error:
        raise InvalidRequestError(
            f"The JSON schema at {quoted(error.args[1][0])} is defined as itself, by $ref. Let it "
            "refer to itself only inside properties or items."
        ) from None


def _check_integer(digits: str) -> None:
    if abs(int(digits)) > MAX_INTEGER:
        raise InvalidRequestError(
            f"The JSON schema has the integer {digits[:30]}, which cannot be enforced exactly. "
            "Keep integers within 2^53, or use strings."
        )


def _walk(schema: Any, pointer: str) -> Iterator[tuple[str, Any]]:
    """Yields a schema and all those within it, each with its JSON pointer."""
    yield pointer, schema
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            for name, inner in value.items():
                escaped = name.replace("~", "~0").replace("/", "~1")
                yield from _walk(inner, f"{pointer}/{keyword}/{escaped}")
        elif keyword in SCHEMA_KEYWORDS and isinstance(value, list):
            for index, inner in enumerate(value):
                yield from _walk(inner, f"{pointer}/{keyword}/{index}")
        elif keyword in SCHEMA_KEYWORDS:
            yield from _walk(value, f"{pointer}/{keyword}")


@lru_cache(maxsize=256)
def _compile_error(grammar: str, name: str) -> str | None:
    """Compiles the grammar in a worker process. Returns why it is refused, or None."""
    worker = WorkerProcess(
        "lorafleet_deployments.text.json_schema_worker",
        COMPILE_MEMORY_BYTES,
        environment_without_credentials(),
    )
    try:
        problem = worker.call(grammar.encode(), cpu_s=COMPILE_CPU_S).decode()
    except WorkerExitedError as exited:
        if exited.is_over_cpu_limit or exited.is_out_of_memory:
            return f"The {name} takes too much time or memory to compile. {SIMPLIFY_SCHEMA}"
        raise UnavailableError(
            f"The process that checks JSON schemas ended (status {exited.status}). Try again."
        ) from None
    finally:
        worker.close()
    if not problem:
        return None
    cause = " ".join(GRAMMAR_INTERNALS.sub("", problem).split())
    return f"The {name} cannot be enforced. Mend or simplify it: {cause[:300]}"

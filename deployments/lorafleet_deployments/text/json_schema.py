"""Which JSON schemas the engines take, and the llguidance grammar of each."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Container, Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from lorafleet.errors import InvalidRequestError, UnavailableError
from lorafleet_deployments.protocol import ReasoningTags
from lorafleet_deployments.text import json_schema_worker
from lorafleet_deployments.text.sandbox import PASSED_ON
from lorafleet_store.names import quoted

MAX_BYTES = 128 * 2**10
MAX_DEPTH = 64  # of JSON objects and arrays
MAX_PATTERN_LENGTH = 1000  # a token's cost can grow with its square, unseen by llguidance's limits
MAX_INTEGER = 2**53  # llguidance would round a larger one

# llguidance ignores keywords that it does not know, so those that it enforces are listed.
COMBINE = {"anyOf", "oneOf", "allOf"}
HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties"} | COMBINE
HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
HOLD_VALUES = {"$ref", "type", "const", "enum", "required", "maxProperties", "minItems", "maxItems"}
HOLD_VALUES |= {"minLength", "maxLength", "pattern", "format", "multipleOf"}
HOLD_VALUES |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
ENFORCED = HOLD_SCHEMAS | HOLD_NAMED_SCHEMAS | HOLD_VALUES
# These rule out no value, and are dropped. An old `$schema` would switch newer keywords off.
NOTES = {"$schema", "$comment", "title", "description", "default", "example", "examples"}
NOTES |= {"deprecated", "readOnly", "writeOnly", "discriminator", "nullable"}

# One optional space after a comma or colon, and no other: a model cannot pad for ever.
WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forcing would tokenize a schema's fixed text, at any length and into special tokens too.
OPTIONS = {"no_forcing": True}
OVER_LIMIT = (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS)
# The parts of llguidance's messages that speak of what tenants never see.
ABOUT_THE_GRAMMAR = re.compile(r"^at [^:]*: [^:]*: |(\s1 \| %|Enable 'coerce|<non-verbose).*", re.S)
SIMPLIFY_SCHEMA = "Use fewer alternatives and references, simpler patterns, or smaller counts."


def check_schema(schema: str) -> None:
    """Refuse a schema that cannot be enforced. Blocks while a new one is tried in a process."""
    schema_to_grammar(schema)


def schema_to_grammar(schema: str, reasoning: ReasoningTags | None = None) -> str:
    """Checks as `check_schema` does. The result is safe to compile in this process."""
    enforced = json.dumps(_enforced_part(_parse(schema)) | {"x-guidance": WHITESPACE})
    json.loads(enforced, parse_int=_check_integer)
    value_rule = f"{_rules_for(reasoning)}\nvalue" if reasoning else "start"
    grammar = f"%llguidance {json.dumps(OPTIONS)}\n{value_rule}: %json {enforced}"
    if problem := _try_compiling(grammar):
        raise InvalidRequestError(problem)
    return grammar


def _rules_for(reasoning: ReasoningTags) -> str:
    """Any text up to the first closing tag, a little space, and then the value."""
    rest = "thought /[ \\n]{1,4}/?"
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
    root.pop("$id", None)  # references are all local, so nothing depends on it
    schemas = dict(_walk(root, "#"))
    for place, schema in schemas.items():
        if isinstance(schema, dict):
            for keyword in [k for k in schema if k in NOTES or k.startswith("x-")]:
                del schema[keyword]
            _check_keywords(schema, place, schemas)
    _check_loops(schemas)
    return root


def _check_keywords(schema: dict[str, Any], place: str, places: Container[str]) -> None:
    if unknown := schema.keys() - ENFORCED:
        raise InvalidRequestError(
            f"The JSON schema has {quoted(min(unknown))} at {quoted(place)}, which cannot be "
            "enforced. Remove it, and check the answer for it yourself."
        )
    if unquote(target := str(schema.get("$ref", "#"))) not in places:
        raise InvalidRequestError(
            f"The $ref {quoted(target)} is not a part of the JSON schema, and nothing is fetched. "
            "Put its target in $defs, and refer to it as #/$defs/NAME."
        )
    by_pattern = schema.get("patternProperties")
    patterns = [str(schema.get("pattern")), *(by_pattern if isinstance(by_pattern, dict) else ())]
    if max(map(len, patterns)) > MAX_PATTERN_LENGTH:
        raise InvalidRequestError(
            f"The JSON schema has a pattern of over {MAX_PATTERN_LENGTH} characters at "
            f"{quoted(place)}. Shorten it."
        )


def _check_loops(schemas: dict[str, Any]) -> None:
    """llguidance would meet a loop only when an answer reaches it, and name no cause."""
    of_one_value: TopologicalSorter[str] = TopologicalSorter()
    for place, schema in schemas.items():
        for keyword, value in schema.items() if isinstance(schema, dict) else ():
            if keyword == "$ref":
                of_one_value.add(place, unquote(str(value)))
            elif keyword in COMBINE and isinstance(value, list):
                of_one_value.add(place, *(f"{place}/{keyword}/{n}" for n in range(len(value))))
    try:
        of_one_value.prepare()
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


def _walk(schema: Any, place: str) -> Iterator[tuple[str, Any]]:
    """A schema and all those within it, by JSON pointer."""
    yield place, schema
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword in HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            for name, inner in value.items():
                escaped = name.replace("~", "~0").replace("/", "~1")
                yield from _walk(inner, f"{place}/{keyword}/{escaped}")
        elif keyword in HOLD_SCHEMAS and isinstance(value, list):
            for index, inner in enumerate(value):
                yield from _walk(inner, f"{place}/{keyword}/{index}")
        elif keyword in HOLD_SCHEMAS:
            yield from _walk(value, f"{place}/{keyword}")


@lru_cache(maxsize=256)
def _try_compiling(grammar: str) -> str | None:
    trial = subprocess.run(
        [sys.executable, "-P", json_schema_worker.__file__],
        input=grammar.encode(),
        capture_output=True,
        env={name: os.environ[name] for name in PASSED_ON if name in os.environ},
    )
    if trial.returncode in OVER_LIMIT:
        return f"The JSON schema takes too much time or memory to compile. {SIMPLIFY_SCHEMA}"
    if trial.returncode:
        raise UnavailableError(
            f"The process that checks JSON schemas ended (status {trial.returncode}). Try again."
        )
    if problem := trial.stdout.decode():
        cause = " ".join(ABOUT_THE_GRAMMAR.sub("", problem).split())
        return f"The JSON schema cannot be enforced. Mend or simplify it: {cause[:300]}"
    return None

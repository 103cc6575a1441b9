"""Rewrites keywords that pydantic writes, and llguidance lacks, as ones that it enforces.

A rewritten schema allows no value that the original forbids. What has no such form is left, and
is then refused.
"""

import json
from itertools import permutations
from typing import Any
from urllib.parse import quote

Schema = dict[str, Any]

MAX_SET_CHOICES = 5  # which have 326 orders, in sets of all sizes
MAX_GROWTH = 128 * 2**10  # characters that a whole schema may gain
CHOICE_KEYWORDS = {"enum", "const", "type", "title", "description"}

# Any string has these formats.
FREE_FORMATS = ("path", "file-path", "directory-path", "password", "binary")
HEX = "[0-9a-f]"
UUID = f"{HEX}{{8}}-{HEX}{{4}}-VERSION{HEX}{{3}}-[89ab]{HEX}{{3}}-{HEX}{{12}}"
FORMATS: dict[str, Schema] = {
    **{name: {} for name in FREE_FORMATS},
    **{f"uuid{n}": {"pattern": f"^{UUID.replace('VERSION', n)}$"} for n in "1345678"},
    "base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}


class Rewriter:
    """Rewrites the parts of one schema, in place."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._room = MAX_GROWTH

    def rewrite(self, schema: Schema, pointer: str) -> None:
        same = FORMATS.get(str(schema.get("format")))
        if same is not None and same.keys().isdisjoint(schema):
            del schema["format"]
            schema |= same
        if self._room < 0:
            return
        if "uniqueItems" in schema:
            self._spell_out_sets(schema)
        if "propertyNames" in schema:
            self._spell_out_keys(schema, pointer)

    def _spell_out_sets(self, schema: Schema) -> None:
        """Lists every set of a few choices, in every order. No grammar can hold larger ones."""
        if schema["uniqueItems"] is False or schema.get("maxItems") in (0, 1):
            del schema["uniqueItems"]
            return
        choices = self._choices(schema.get("items"))
        if not choices or len(choices) > MAX_SET_CHOICES or {"enum", "prefixItems"} & schema.keys():
            return
        distinct = [each for n, each in enumerate(choices) if each not in choices[:n]]
        sets = [list(s) for n in range(len(distinct) + 1) for s in permutations(distinct, n)]
        if schema.get("type") == "array" and self._has_room(len(sets) * len(json.dumps(distinct))):
            del schema["uniqueItems"]
            schema["enum"] = sets

    def _spell_out_keys(self, schema: Schema, pointer: str) -> None:
        """Makes a property of each key that is allowed."""
        keys = self._choices(schema["propertyNames"])
        if not keys or {"properties", "patternProperties"} & schema.keys():
            return
        definitions = schema.get("$defs", {})
        if not isinstance(definitions, dict) or "values" in definitions:
            return
        # The values' schema stays in one place, or nested dicts would multiply it.
        target = quote(f"{pointer}/$defs/values", safe="#/$")
        size = len(json.dumps(keys)) + len(keys) * len(target)
        if self._has_room(size) and all(isinstance(key, str) for key in keys):
            schema["$defs"] = definitions | {"values": schema.get("additionalProperties", True)}
            schema["properties"] = {key: {"$ref": target} for key in keys}
            schema["additionalProperties"] = False
            del schema["propertyNames"]

    def _choices(self, schema: Any) -> list[Any]:
        """Returns the values of a schema that only lists some, or that refers to one that does."""
        if isinstance(schema, dict) and list(schema) == ["$ref"]:
            steps, schema = str(schema["$ref"]).split("/"), {"#": self._root}
            for step in steps:
                schema = schema.get(step) if isinstance(schema, dict) else None
        if not isinstance(schema, dict) or schema.keys() - CHOICE_KEYWORDS:
            return []
        if "const" in schema:
            return [] if "enum" in schema else [schema["const"]]
        choices = schema.get("enum", [True, False] if schema.get("type") == "boolean" else [])
        return choices if isinstance(choices, list) else []

    def _has_room(self, size: int) -> bool:
        self._room -= size
        return self._room >= 0

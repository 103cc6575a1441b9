"""JSON schemas that hold a model to calling tools."""

from collections.abc import Sequence
from typing import Any

from lorafleet_cluster.gateway.request import Json, Tool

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

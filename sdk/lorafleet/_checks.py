"""Checks the names and types of arguments. The fleet checks their ranges.

An option's rule follows from its type in `types.py`, so a new option needs no change here unless
its type is new.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, get_args

from lorafleet.errors import InvalidRequestError
from lorafleet.types import (
    GenerationOptions,
    LogprobsMode,
    Quota,
    ScaledAdapter,
    StructuredOutputs,
    TenantSettings,
    Tool,
    ToolChoice,
)


class Rule(NamedTuple):
    """What an argument may be, and how it is sent."""

    accepts: Callable[[object], bool]
    expected: str  # in words, for a refusal
    encode: Callable[[Any], object] = lambda value: value  # into what a protobuf field takes


def check(name: str, value: object, rule: Rule) -> None:
    """Refuses a value that the rule does not accept."""
    if not rule.accepts(value):
        raise InvalidRequestError(
            f"{name} must be {rule.expected}, not {value!r:.200}.", param=name
        )


def encode_options(options: Mapping[str, object], rules: Mapping[str, Rule]) -> dict[str, Any]:
    """Returns the options that are not None, ready to send, or refuses the first wrong one."""
    for name, value in options.items():
        if name not in rules:
            raise InvalidRequestError(
                f"Unknown option {name!r}. The options are {', '.join(rules)}.", param=name
            )
        if value is not None:
            check(name, value, rules[name])
    return {name: rules[name].encode(value) for name, value in options.items() if value is not None}


def to_list(strings: str | Sequence[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings)


def to_json(value: Mapping[str, Any]) -> str:
    """Returns strict JSON, in which any mapping counts as an object."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_mapping_to_dict)


def _mapping_to_dict(value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return dict(value)


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_seconds(value: object) -> bool:
    return isinstance(value, Real) and _is_number(value) and not math.isnan(value)


def _is_strings(value: object) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, str) for item in value)


def _is_integers(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(is_integer, value))


def _is_scaled_adapters(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(item, Mapping)
        and set(item) <= {"name", "scale"}
        and isinstance(item.get("name"), str)
        and _is_number(item.get("scale", 1))
        for item in value
    )


def _is_tools(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(item, Mapping)
        and isinstance(item.get("name"), str)
        and isinstance(item.get("description", ""), str)
        and isinstance(item.get("parameters", {}), Mapping)
        for item in value
    )


def _is_tool_choice(value: object) -> bool:
    if isinstance(value, Mapping):
        return set(value) == {"name"} and isinstance(value["name"], str) and value["name"] != ""
    return value in ("auto", "none", "required")


def _is_structured_outputs(value: object) -> bool:
    match list(value.items()) if isinstance(value, Mapping) else None:
        case [("regex" | "grammar", str())]:
            return True
        case [("choice", [*choices])]:
            return _is_strings(choices)
    return False


def _is_numbers_by_integer(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        is_integer(key) and _is_number(number) for key, number in value.items()
    )


def _is_labels(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and isinstance(each, str | Real) for key, each in value.items()
    )


def _is_quotas(value: object) -> bool:
    return isinstance(value, Mapping) and all(
        name in get_args(Quota) and (limit is None or is_integer(limit))
        for name, limit in value.items()
    )


INTEGER = Rule(is_integer, "an integer")
STRING = Rule(lambda value: isinstance(value, str), "a string")
SECONDS = Rule(_is_seconds, "a number of seconds")
WEIGHTS = Rule(_is_numbers_by_integer, "a dict of version numbers to weights")
LABELS = Rule(
    _is_labels,
    "a dict of strings to strings or numbers",
    lambda labels: {key: str(value) for key, value in labels.items()},
)
ADAPTERS = Rule(
    _is_scaled_adapters,
    'a list of {"name": string, "scale": number}',
    lambda adapters: list(map(dict, adapters)),
)

_RULES_BY_TYPE: dict[object, Rule] = {
    int | None: INTEGER,
    float | None: Rule(_is_number, "a number"),
    bool | None: Rule(lambda value: isinstance(value, bool), "True or False"),
    str | None: STRING,
    str | Sequence[str] | None: Rule(_is_strings, "a string or a list of strings", to_list),
    Sequence[int] | None: Rule(_is_integers, "a list of token ids"),
    Mapping[int, float] | None: Rule(
        _is_numbers_by_integer, "a dict of token ids to numbers", dict
    ),
    Mapping[str, Any] | None: Rule(lambda value: isinstance(value, Mapping), "a dict", to_json),
    Sequence[ScaledAdapter] | None: ADAPTERS,
    Sequence[Tool] | None: Rule(
        _is_tools,
        'a list of {"name": string, "description": string, "parameters": dict}',
        lambda tools: [{"definition": to_json(tool)} for tool in tools],
    ),
    ToolChoice | None: Rule(_is_tool_choice, '"auto", "none", "required" or {"name": string}'),
    LogprobsMode | None: Rule(
        lambda value: value in get_args(LogprobsMode),
        '"raw_logprobs" or "processed_logprobs"',
        lambda mode: f"LOGPROBS_MODE_{mode.upper()}",
    ),
    StructuredOutputs | None: Rule(
        _is_structured_outputs,
        '{"regex": string}, {"choice": list of strings} or {"grammar": string}',
        dict,
    ),
    Mapping[Quota, int | None] | None: Rule(
        _is_quotas, f"a dict of integers or None for {', '.join(get_args(Quota))}"
    ),
}


def _rules_for(options: type) -> dict[str, Rule]:
    return {name: _RULES_BY_TYPE[hint] for name, hint in options.__annotations__.items()}


GENERATION_RULES = _rules_for(GenerationOptions) | {
    "logprobs": Rule(is_integer, "an integer (how many alternatives to report, 0 for none)"),
    "timeout": SECONDS,
}
DEFAULTS_RULES = GENERATION_RULES | {"system_prompt": STRING}
TENANT_RULES = _rules_for(TenantSettings)

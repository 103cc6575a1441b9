"""The options of a generation. The SDK checks their names and types, the fleet their ranges."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypedDict

from lorafleet.errors import InvalidRequestError
from lorafleet.types import ScaledAdapter


class GenerationOptions(TypedDict, total=False):
    """An option that is None takes its default."""

    adapters: Sequence[ScaledAdapter] | None  # added to the model, as an exact weighted sum
    max_tokens: int | None  # default: as many as the context has room for
    temperature: float | None  # 0 is greedy; default: 1
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None  # the answer ends before the first of these
    logprobs: int | None  # report log-probabilities, with this many alternatives for each token
    ignore_eos: bool | None
    explain: bool | None  # say in `served.route` why the request went where it did
    timeout: float | None  # seconds for the whole answer; default: the client's


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_strings(value: object) -> bool:
    return isinstance(value, Sequence) and all(isinstance(item, str) for item in value)


def _is_scaled_adapters(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(item, Mapping)
        and set(item) <= {"name", "scale"}
        and isinstance(item.get("name"), str)
        and _is_number(item.get("scale", 1))
        for item in value
    )


_EXPECTED: dict[str, tuple[Callable[[object], bool], str]] = {
    "adapters": (_is_scaled_adapters, 'a list of {"name": string, "scale": number}'),
    "max_tokens": (is_integer, "an integer"),
    "temperature": (_is_number, "a number"),
    "top_k": (is_integer, "an integer"),
    "top_p": (_is_number, "a number"),
    "seed": (is_integer, "an integer"),
    "stop": (_is_strings, "a string or a list of strings"),
    "logprobs": (is_integer, "an integer (how many alternatives to report, 0 for none)"),
    "ignore_eos": (lambda value: isinstance(value, bool), "True or False"),
    "explain": (lambda value: isinstance(value, bool), "True or False"),
    "timeout": (_is_number, "a number of seconds"),
}


def checked(options: Mapping[str, object]) -> dict[str, Any]:
    """Returns the options that are set, or refuses the first wrong one."""
    for name, value in options.items():
        if name not in _EXPECTED:
            raise InvalidRequestError(
                f"Unknown option {name!r}. The options are {', '.join(_EXPECTED)}."
            )
        accepts, expected = _EXPECTED[name]
        if value is not None and not accepts(value):
            raise InvalidRequestError(f"{name} must be {expected}, not {value!r}.")
    return {name: value for name, value in options.items() if value is not None}

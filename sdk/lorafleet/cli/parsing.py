"""Parses scales, weights, limits, times and JSON from the command line."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from lorafleet.errors import InvalidRequestError
from lorafleet.types import Retention, ScaledAdapter

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"": 1, "b": 1} | {
    prefix + unit: base**power
    for power, prefix in enumerate("kmgt", 1)
    for unit, base in (("b", 1000), ("ib", 1024))
}


def parse_scaled_adapters(words: Iterable[str]) -> list[ScaledAdapter]:
    return [_parse_scaled_adapter(word) for word in words]


def _parse_scaled_adapter(word: str) -> ScaledAdapter:
    name, has_scale, scale = word.partition("=")
    with suppress(ValueError):
        return ScaledAdapter(name=name, scale=float(scale) if has_scale else 1)
    raise unreadable(word, "NAME or NAME=SCALE, such as support=0.7")


def parse_weights(words: Iterable[str]) -> dict[int, float]:
    found: dict[int, float] = {}
    for word in words:
        left, _, right = word.partition("=")
        try:
            version, weight = int(left), float(right)
        except ValueError:
            raise unreadable(word, "VERSION=WEIGHT, such as 2=90") from None
        if version in found:
            raise InvalidRequestError(f"Version {version} is there twice. Give it one weight.")
        found[version] = weight
    return found


def parse_version_or_weights(words: Sequence[str]) -> int | dict[int, float]:
    return int(words[0]) if len(words) == 1 and words[0].isdecimal() else parse_weights(words)


def parse_labels(words: Iterable[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in words or ():
        key, has_value, value = word.partition("=")
        if not has_value:
            raise unreadable(word, "KEY=VALUE, such as step=120")
        if key in found:
            raise InvalidRequestError(f"The label {key!r} is there twice. Give it one value.")
        found[key] = value
    return found


def parse_retention(last: int | None, every: int | None, age: str | None) -> Retention | None:
    """Returns None if no part of a rule is given."""
    keep_for = None if age is None else parse_duration(age)
    rule = Retention(keep_last=last, keep_every=every, keep_for=keep_for)
    return None if rule == Retention() else rule


def parse_count_limit(word: str) -> int | None:
    if word == "unlimited":
        return None
    if not re.fullmatch("[0-9]{1,18}", word):
        raise unreadable(word, "a whole number, or `unlimited`")
    return int(word)


def parse_size_limit(word: str) -> int | None:
    if word == "unlimited":
        return None
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([a-z]*)", word.lower())
    if not match or match[2] not in _BYTES:
        raise unreadable(word, "a size such as 500MB, 10GB or 2GiB, or `unlimited`")
    return int(Decimal(match[1]) * _BYTES[match[2]])


def parse_duration(word: str) -> timedelta:
    if (found := _match_duration(word)) is None:
        raise unreadable(word, "a number and one of s, m, h, d and w, such as 30d")
    return found


def parse_time(word: str, *, ahead: bool = False) -> datetime:
    """Parses a date or a time, in UTC unless it names a zone, or a duration ago or ahead."""
    with suppress(ValueError, OverflowError):
        if (distance := _match_duration(word)) is not None:
            return datetime.now(UTC) + (distance if ahead else -distance)
        time = datetime.fromisoformat(word)
        return time if time.tzinfo else time.replace(tzinfo=UTC)
    raise unreadable(word, "a span such as 30d or 12h, or a time such as 2027-01-31[T09:00]")


def _match_duration(word: str) -> timedelta | None:
    match = re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?)([smhdw])", word)
    return timedelta(seconds=float(match[1]) * _SECONDS[match[2]]) if match else None


def parse_json_object(word: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(word), dict):
            return found
    raise unreadable(word, """a JSON object, such as '{"enable_thinking": false}'""")


def unreadable(word: str, form: str) -> InvalidRequestError:
    """Returns the error for a word that does not have this form."""
    return InvalidRequestError(f"Cannot read {word!r}. Write {form}.")

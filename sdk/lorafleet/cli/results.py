"""Prints a command's result, as JSON for programs or as text for people."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from typing import Annotated

from typer import Option

from lorafleet.cli.terminal import say, say_table
from lorafleet.errors import LorafleetError
from lorafleet.types import Alias

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]


def say_json(result: object) -> None:
    """On one line. All but printable ASCII is escaped, so a terminal takes none of it as orders."""
    print(json.dumps(result, default=_plain), flush=True)


def show(result: object, as_json: bool, *lines: str) -> None:
    if as_json:
        say_json(result)
    else:
        say("\n".join(lines))


def show_table(
    result: object,
    as_json: bool,
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    if_empty: str,
) -> None:
    if as_json:
        say_json(result)
    elif listed := list(rows):
        say_table(headings, listed)
    else:
        say(if_empty)


def utc(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def _plain(value: object) -> object:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, LorafleetError):
        return {"reason": value.reason, "message": str(value)}
    raise TypeError(f"A {type(value).__name__} has no form in JSON.")


def share(alias: Alias, number: int) -> str:
    """What follows a version's number: its part of the traffic, if there is a split."""
    return f" ({100 * alias.weights[number]:.4g}%)" if len(alias.weights) > 1 else ""

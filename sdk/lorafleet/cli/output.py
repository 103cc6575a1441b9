"""Prints results as JSON for programs or as text for people, and asks for confirmation.

What users and models wrote is printed as text, never as markup or terminal commands.
"""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, TextIO

from rich.cells import cell_len
from typer import Option

from lorafleet.errors import InvalidRequestError, LorafleetError

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Yes = Annotated[bool, Option("--yes", help="Do not ask first.")]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def show(result: object, as_json: bool, *lines: str) -> None:
    """Prints the result as JSON, or else the lines."""
    if as_json:
        echo_json(result)
    else:
        echo("\n".join(lines))


def show_table(
    result: object,
    as_json: bool,
    headings: Sequence[str],
    rows: Iterable[Sequence[object]],
    if_empty: str,
) -> None:
    """Prints the result as JSON, or else the rows."""
    if as_json:
        echo_json(result)
    elif listed := list(rows):
        echo_table(headings, listed)
    else:
        echo(if_empty)


def echo(text: str = "", end: str = "\n", file: TextIO | None = None) -> None:
    """Prints text, with its control characters escaped."""
    print(escape_controls(text), end=end, file=file, flush=True)


def echo_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None
) -> None:
    """Prints a line for each row, never wrapped or cut, so names can be copied and searched."""
    lines = [
        [" ".join(escape_controls(str(cell)).split()) for cell in row] for row in (headings, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, strict=True)
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in cells)
        echo("  ".join(padded).rstrip(), file=file)


def echo_json(result: object) -> None:
    """Prints one line of JSON. All but printable ASCII is escaped, so a terminal obeys none."""
    print(json.dumps(result, default=_json_default), flush=True)


def escape_controls(text: str) -> str:
    """Escapes control characters one by one, so a sequence split across parts is caught too."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def utc(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def _json_default(value: object) -> object:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"PT{value.total_seconds():f}".rstrip("0").rstrip(".") + "S"  # ISO 8601, as in REST
    if isinstance(value, LorafleetError):
        return {"reason": value.reason, "message": str(value)}
    raise TypeError(f"A {type(value).__name__} has no form in JSON.")


def on_a_terminal() -> bool:
    """Returns whether somebody would see a question, and could answer it."""
    return all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))


def confirm_deletion(what: str) -> None:
    """Asks before something is deleted for good, and raises unless the answer is yes."""
    echo(f"Delete {what}, for good? [y/N] ", end="", file=sys.stderr)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InvalidRequestError("Nothing was deleted. Answer y, or give --yes.")

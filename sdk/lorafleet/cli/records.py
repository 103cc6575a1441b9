"""`lorafleet usage` and `lorafleet audit`."""

import csv
import sys
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from itertools import islice
from typing import Annotated, Literal

from typer import Option

from lorafleet.cli.results import AsJson, show_table, utc
from lorafleet.cli.terminal import harmless
from lorafleet.cli.values import moment
from lorafleet.client import Client
from lorafleet.errors import InvalidRequestError
from lorafleet.types import UsageRow

Period = Literal["hour", "day", "month", "total"]
Whose = Annotated[str | None, Option(help="Only this one.", show_default="all that you may see")]

_FORMATS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "month": "%Y-%m", "total": "total"}


@dataclass
class Line:
    """What one tenant used of one version in one period."""

    period: str
    tenant: str
    base: str
    adapter: str
    version: int
    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0


def usage(
    tenant: Whose = None,
    since: Annotated[str | None, Option(help="A date or a time in UTC, or 7d for ago.")] = None,
    until: Annotated[str | None, Option(help="The same. It is not included.")] = None,
    by: Annotated[Period, Option(help="The period of each line, in UTC.")] = "total",
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV for a spreadsheet.")] = False,
) -> None:
    """Show the requests and tokens that were metered."""
    if as_json and as_csv:
        raise InvalidRequestError("Give --json or --csv, not both.")
    start, end = (None if word is None else moment(word) for word in (since, until))
    if start and end and start >= end:
        raise InvalidRequestError("--since must be before --until, which is not included.")
    with Client() as client:
        lines = _summed(client.usage(tenant, start, end), by)
    names = [field.name for field in fields(Line)]
    if as_csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows([names, *map(_csv_row, lines)])
        return
    headings = [name.replace("_", " ").upper() for name in names]
    rows = (
        (
            line.period,
            line.tenant,
            line.base,
            line.adapter or "-",
            line.version or "-",
            *astuple(line)[-3:],
        )
        for line in lines
    )
    show_table(lines, as_json, headings, rows, "No usage in that time.")


def audit(
    tenant: Whose = None,
    limit: Annotated[int, Option(min=0, help="How many events at most. 0 shows all.")] = 100,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, newest first."""
    with Client() as client:
        events = list(islice(client.audit(tenant), limit or None))
    rows = ((utc(e.time), e.tenant, e.actor, e.action, e.target, e.detail) for e in events)
    headings = ["TIME", "TENANT", "ACTOR", "ACTION", "TARGET", "DETAIL"]
    show_table(events, as_json, headings, rows, "Nothing has been changed yet.")


def _summed(rows: Iterable[UsageRow], by: Period) -> list[Line]:
    lines: dict[tuple[str, str, str, str, int], Line] = {}
    for row in rows:
        key = (row.hour.strftime(_FORMATS[by]), row.tenant, row.base, row.adapter, row.version)
        line = lines.setdefault(key, Line(*key))
        line.requests += row.requests
        line.prompt_tokens += row.prompt_tokens
        line.output_tokens += row.output_tokens
    return [lines[key] for key in sorted(lines)]


def _csv_row(line: Line) -> list[object]:
    """Every name follows an apostrophe, since spreadsheets convert even quoted cells.

    No list of risky names would be whole: `007`, `1e5`, `TRUE` and `mar-1` are all converted, and
    more in other languages.
    """
    period, *rest = astuple(line)
    return [period, *(f"'{harmless(c)}" if c and isinstance(c, str) else c for c in rest)]

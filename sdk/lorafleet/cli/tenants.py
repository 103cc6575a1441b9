"""`lorafleet tenants`, `keys`, `usage` and `audit`."""

import csv
import sys
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from itertools import islice
from typing import Annotated, Literal, cast

from rich.filesize import decimal
from typer import Argument, Context, Option, Typer

from lorafleet.cli.output import (
    AsJson,
    Yes,
    confirm_deletion,
    echo,
    escape_controls,
    show,
    show_table,
    utc,
)
from lorafleet.cli.parsing import parse_count_limit, parse_size_limit, parse_time
from lorafleet.client import Client
from lorafleet.errors import InvalidRequestError
from lorafleet.tenant import TenantHandle
from lorafleet.types import Quota, Scope, Tenant, TenantSettings, UsageRow

Name = Annotated[str, Argument(help="The tenant's name.")]
Count = Annotated[
    str | None, Option(metavar="N", help="A number, or `unlimited`.", rich_help_panel="Quotas")
]
Size = Annotated[
    str | None,
    Option(metavar="SIZE", help="Such as 10GB, or `unlimited`.", rich_help_panel="Quotas"),
]
Owner = Annotated[str | None, Option(help="Whose keys.", show_default="yours")]
Period = Literal["hour", "day", "month", "total"]
TenantFilter = Annotated[
    str | None, Option(help="Only this one.", show_default="all that you may see")
]

_PERIOD_FORMATS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "month": "%Y-%m", "total": "total"}

tenant_commands = Typer(help="Manage tenants.", no_args_is_help=True)
key_commands = Typer(help="Manage API keys.", no_args_is_help=True)


# lorafleet tenants


@tenant_commands.command("update", help="Change a tenant, and show it.")
@tenant_commands.command(
    "create", help="Make a tenant. Then give it a key with `lorafleet keys create`."
)
def create_or_update(
    context: Context,
    name: Name,
    weight: Annotated[
        float | None, Option(help="Its share of a full fleet, against other tenants'.")
    ] = None,
    source: Annotated[
        list[str] | None,
        Option(help="An s3:// or gs:// prefix that it may push from. Give all of them, or `none`."),
    ] = None,
    max_mixes: Annotated[
        int | None, Option(help="How many different mixes it may use within a minute.")
    ] = None,
    requests_per_minute: Count = None,
    tokens_per_minute: Count = None,
    concurrent_requests: Count = None,
    adapters: Count = None,
    stored_bytes: Size = None,
    as_json: AsJson = False,
) -> None:
    counts: dict[Quota, str | None] = {
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "concurrent_requests": concurrent_requests,
        "adapters": adapters,
    }
    quotas = {quota: parse_count_limit(word) for quota, word in counts.items() if word is not None}
    if stored_bytes is not None:
        quotas["stored_bytes"] = parse_size_limit(stored_bytes)
    sources = [] if source == ["none"] else source
    settings = TenantSettings(weight=weight, sources=sources, max_mixes=max_mixes, quotas=quotas)
    with Client() as client:
        tenant = client.tenant(name)
        change = tenant.create if context.info_name == "create" else tenant.update
        _show_tenant(change(**settings), as_json)


@tenant_commands.command("list")
def list_tenants(as_json: AsJson = False) -> None:
    """List the tenants."""
    with Client() as client:
        found = list(client.tenants())
    rows = (
        (t.name, t.state, f"{t.weight:g}", t.adapters, decimal(t.stored_bytes), utc(t.create_time))
        for t in found
    )
    headings = ["NAME", "STATE", "WEIGHT", "ADAPTERS", "STORED", "CREATED"]
    show_table(found, as_json, headings, rows, "No tenants yet.")


@tenant_commands.command("show")
def show_tenant(
    name: Annotated[str | None, Argument(help="The tenant's name.", show_default="yours")] = None,
    as_json: AsJson = False,
) -> None:
    """Show a tenant's settings, and how much it stores."""
    with Client() as client:
        _show_tenant(_tenant_or_own(client, name).get(), as_json)


@tenant_commands.command()
def suspend(name: Name, as_json: AsJson = False) -> None:
    """Refuse a tenant's keys, and keep its data."""
    with Client() as client:
        tenant = client.tenant(name).suspend()
    show(tenant, as_json, f"{tenant.name} is suspended. Its keys are refused.")


@tenant_commands.command()
def resume(name: Name, as_json: AsJson = False) -> None:
    """End a suspension."""
    with Client() as client:
        tenant = client.tenant(name).resume()
    show(tenant, as_json, f"{tenant.name} is active.")


@tenant_commands.command()
def delete(name: Name, yes: Yes = False, as_json: AsJson = False) -> None:
    """Delete a tenant's keys and adapters. Its usage and audit log stay."""
    if not yes:
        confirm_deletion(f"{name} with all its keys and adapters")
    with Client() as client:
        client.tenant(name).delete()
    show({"deleted": name}, as_json, f"Deleted {name}.")


def _tenant_or_own(client: Client, name: str | None) -> TenantHandle:
    return client.tenant() if name is None else client.tenant(name)


def _show_tenant(tenant: Tenant, as_json: bool) -> None:
    quotas = (
        f"{name.replace('_', ' ')} {decimal(limit) if name == 'stored_bytes' else limit}"
        for name, limit in tenant.quotas.items()
    )
    show(
        tenant,
        as_json,
        f"{tenant.name} has weight {tenant.weight:g}.",
        f"It is {tenant.state}, and has {tenant.adapters} adapter{'s' * (tenant.adapters != 1)} "
        f"in {decimal(tenant.stored_bytes)}.",
        f"It may use {tenant.max_mixes} different mixes a minute.",
        f"It may push from {', '.join(tenant.sources) or 'no bucket'}.",
        f"Quotas: {', '.join(quotas) or 'none'}.",
    )


# lorafleet keys


@key_commands.command()
def create(
    tenant: Owner = None,
    scope: Annotated[
        list[str] | None,
        Option(help="infer, manage or admin. May be repeated.", show_default="infer and manage"),
    ] = None,
    adapter: Annotated[str | None, Option(help="The only adapter that it may use.")] = None,
    label: Annotated[str | None, Option(help="Whose it is, or what it is for.")] = None,
    expires: Annotated[
        str | None, Option(help="A span such as 30d, or a date in UTC.", show_default="never")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a key, and print its secret this once."""
    scopes = cast("list[Scope]", scope or ["infer", "manage"])  # the SDK checks them
    end = None if expires is None else parse_time(expires, ahead=True)
    with Client() as client:
        new = _tenant_or_own(client, tenant).create_key(
            scopes, adapter=adapter, label=label, expires=end
        )
    show(new, as_json, new.secret)
    note = f"Made the key {new.key.id} for {new.key.tenant}. Its secret is not shown again."
    echo(note, file=sys.stderr)


@key_commands.command("list")
def list_keys(tenant: Owner = None, as_json: AsJson = False) -> None:
    """List keys, without their secrets."""
    with Client() as client:
        found = list(_tenant_or_own(client, tenant).keys())
    rows = (
        (
            key.id,
            ",".join(key.scopes),
            key.adapter or "-",
            utc(key.create_time),
            utc(key.expire_time) if key.expire_time else "never",
            key.label,
        )
        for key in found
    )
    headings = ["ID", "SCOPES", "ADAPTER", "CREATED", "EXPIRES", "LABEL"]
    show_table(found, as_json, headings, rows, "No keys. Make one with `lorafleet keys create`.")


@key_commands.command()
def revoke(
    id: Annotated[str, Argument(help="From `lorafleet keys list`.")],
    tenant: Owner = None,
    as_json: AsJson = False,
) -> None:
    """Stop a key from working, within 2 s."""
    with Client() as client:
        _tenant_or_own(client, tenant).revoke_key(id)
    show({"revoked": id}, as_json, f"Revoked {id}.")


# lorafleet usage, and lorafleet audit


@dataclass
class UsageLine:
    """What one tenant used of one version in one period."""

    period: str
    tenant: str
    base: str
    adapter: str
    version: int
    requests: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    is_batch: bool = False


def usage(
    tenant: TenantFilter = None,
    since: Annotated[str | None, Option(help="A date or a time in UTC, or 7d for ago.")] = None,
    until: Annotated[str | None, Option(help="The same. It is not included.")] = None,
    by: Annotated[Period, Option(help="The period of each line, in UTC.")] = "total",
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV for a spreadsheet.")] = False,
) -> None:
    """Show the requests and tokens that were metered."""
    if as_json and as_csv:
        raise InvalidRequestError("Give --json or --csv, not both.")
    start, end = (None if word is None else parse_time(word) for word in (since, until))
    if start and end and start >= end:
        raise InvalidRequestError("--since must be before --until, which is not included.")
    with Client() as client:
        lines = _sum_by_period(client.usage(tenant, start, end), by)
    names = [field.name for field in fields(UsageLine)]
    if as_csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows([names, *map(_csv_row, lines)])
        return
    headings = [name.replace("_", " ").upper() for name in names[:-1]] + ["BATCH"]
    rows = (
        (
            line.period,
            line.tenant,
            line.base,
            line.adapter or "-",
            line.version or "-",
            line.requests,
            line.prompt_tokens,
            line.output_tokens,
            "yes" if line.is_batch else "-",
        )
        for line in lines
    )
    show_table(lines, as_json, headings, rows, "No usage in that time.")


def audit(
    tenant: TenantFilter = None,
    limit: Annotated[int, Option(min=0, help="How many events at most. 0 shows all.")] = 100,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, newest first."""
    with Client() as client:
        events = list(islice(client.audit(tenant), limit or None))
    rows = ((utc(e.time), e.tenant, e.actor, e.action, e.target, e.detail) for e in events)
    headings = ["TIME", "TENANT", "ACTOR", "ACTION", "TARGET", "DETAIL"]
    show_table(events, as_json, headings, rows, "Nothing has been changed yet.")


COMMANDS = {"Tenants": [usage, audit]}


def _sum_by_period(rows: Iterable[UsageRow], by: Period) -> list[UsageLine]:
    lines: dict[tuple[str, str, str, str, int, bool], UsageLine] = {}
    for row in rows:
        key = (
            row.hour.strftime(_PERIOD_FORMATS[by]),
            row.tenant,
            row.base,
            row.adapter,
            row.version,
            row.is_batch,
        )
        line = lines.setdefault(key, UsageLine(*key[:-1], is_batch=row.is_batch))
        line.requests += row.requests
        line.prompt_tokens += row.prompt_tokens
        line.output_tokens += row.output_tokens
    return [lines[key] for key in sorted(lines)]


def _csv_row(line: UsageLine) -> list[object]:
    """Returns the cells, each name after an apostrophe, as spreadsheets convert even quoted ones.

    No list of risky names would be whole: `007`, `1e5`, `TRUE` and `mar-1` are all converted, and
    more in other languages.
    """
    period, *rest = astuple(line)
    return [period, *(f"'{escape_controls(c)}" if c and isinstance(c, str) else c for c in rest)]

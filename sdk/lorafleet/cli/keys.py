"""`lorafleet keys`."""

import sys
from typing import Annotated, cast

from typer import Argument, Option, Typer

from lorafleet.cli.results import AsJson, show, show_table, utc
from lorafleet.cli.tenants import tenant_or_own
from lorafleet.cli.terminal import say
from lorafleet.cli.values import moment
from lorafleet.client import Client
from lorafleet.types import Scope

Owner = Annotated[str | None, Option(help="Whose keys.", show_default="yours")]

commands = Typer(help="Manage API keys.", no_args_is_help=True)


@commands.command()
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
    end = None if expires is None else moment(expires, ahead=True)
    with Client() as client:
        new = tenant_or_own(client, tenant).create_key(
            scopes, adapter=adapter, label=label, expires=end
        )
    show(new, as_json, new.secret)
    note = f"Made the key {new.key.id} for {new.key.tenant}. Its secret is not shown again."
    say(note, file=sys.stderr)


@commands.command("list")
def list_keys(tenant: Owner = None, as_json: AsJson = False) -> None:
    """List keys, without their secrets."""
    with Client() as client:
        found = list(tenant_or_own(client, tenant).keys())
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


@commands.command()
def revoke(
    id: Annotated[str, Argument(help="From `lorafleet keys list`.")],
    tenant: Owner = None,
    as_json: AsJson = False,
) -> None:
    """Stop a key from working, within 2 s."""
    with Client() as client:
        tenant_or_own(client, tenant).revoke_key(id)
    show({"revoked": id}, as_json, f"Revoked {id}.")

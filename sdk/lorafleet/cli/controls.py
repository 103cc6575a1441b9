"""`lorafleet warm`, `lorafleet keep-warm`, `lorafleet cordon` and `lorafleet tenants`."""

from typing import Annotated

import typer

from lorafleet.cli.terminal import say
from lorafleet.client import Client

Name = Annotated[str, typer.Argument(help="An adapter, or NAME@VERSION.")]

tenants = typer.Typer(help="Manage tenants.", no_args_is_help=True)


def warm(
    name: Name, copies: Annotated[int, typer.Option(help="On how many replicas.")] = 1
) -> None:
    """Bring an adapter to replicas now, ahead of its requests."""
    with Client() as client:
        replicas = client.model(name).warm(copies)
    shortfall = " No other replica can take it." if len(replicas) < copies else ""
    say(f"{name} is warm on {', '.join(replicas)}.{shortfall}")


def keep_warm(
    name: Name,
    copies: Annotated[int, typer.Option(help="On how many replicas. 0 stops keeping it.")] = 1,
    tenant: Annotated[str | None, typer.Option(help="Its owner.", show_default="yours")] = None,
) -> None:
    """Keep copies of an adapter warm as replicas come and go."""
    with Client() as client:
        client.keep_warm(name, copies, tenant)
    if copies:
        say(
            f"Keeping {name} warm on {copies} replica{'s' * (copies != 1)}, where there are enough."
        )
    else:
        say(f"No longer keeping {name} warm.")


def cordon(
    replica: Annotated[str, typer.Argument(help="Its id, from `lorafleet status`.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let it take requests again.")] = False,
) -> None:
    """Stop new requests going to a replica. Those that it has go on."""
    with Client() as client:
        client.cordon(replica, undo=undo)
    say(f"{replica} takes requests again." if undo else f"{replica} takes no new requests.")


@tenants.command()
def update(
    name: Annotated[str, typer.Argument(help="The tenant's name.")],
    weight: Annotated[
        float | None, typer.Option(help="Its share of a full fleet, against other tenants'.")
    ] = None,
    source: Annotated[
        list[str] | None,
        typer.Option(
            help="An s3:// or gs:// prefix that it may push from. Give all of them, or `none`."
        ),
    ] = None,
    max_mixes: Annotated[
        int | None, typer.Option(help="How many different mixes it may use within a minute.")
    ] = None,
) -> None:
    """Change a tenant, and show it."""
    sources = [] if source == ["none"] else source
    with Client() as client:
        tenant = client.update_tenant(name, weight=weight, sources=sources, max_mixes=max_mixes)
    say(f"{tenant.name} has weight {tenant.weight:g}.")
    say(f"It may use {tenant.max_mixes} different mixes a minute.")
    say(f"It may push from {', '.join(tenant.sources) or 'no bucket'}.")

"""`lorafleet warm`, `keep-warm` and `cordon`."""

from typing import Annotated

import typer

from lorafleet.cli.results import AsJson, show
from lorafleet.client import Client

Name = Annotated[str, typer.Argument(help="An adapter, or NAME@VERSION.")]


def warm(
    name: Name,
    copies: Annotated[int, typer.Option(help="On how many replicas.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Bring an adapter to replicas now, ahead of its requests."""
    with Client() as client:
        replicas = client.model(name).warm(copies)
    shortfall = " No other replica can take it." if len(replicas) < copies else ""
    show(
        {"model": name, "replicas": replicas},
        as_json,
        f"{name} is warm on {', '.join(replicas)}.{shortfall}",
    )


def keep_warm(
    name: Name,
    copies: Annotated[int, typer.Option(help="On how many replicas. 0 stops keeping it.")] = 1,
    tenant: Annotated[str | None, typer.Option(help="Its owner.", show_default="yours")] = None,
    as_json: AsJson = False,
) -> None:
    """Keep copies of an adapter warm as replicas come and go."""
    with Client() as client:
        client.keep_warm(name, copies, tenant)
    kept = f"Keeping {name} warm on {copies} replica{'s' * (copies != 1)}, where there are enough."
    text = kept if copies else f"No longer keeping {name} warm."
    show({"model": name, "copies": copies}, as_json, text)


def cordon(
    replica: Annotated[str, typer.Argument(help="Its id, from `lorafleet status`.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let it take requests again.")] = False,
    as_json: AsJson = False,
) -> None:
    """Stop new requests going to a replica. Those that it has go on."""
    with Client() as client:
        client.cordon(replica, undo=undo)
    text = f"{replica} takes requests again." if undo else f"{replica} takes no new requests."
    show({"replica": replica, "is_cordoned": not undo}, as_json, text)

"""`lorafleet status`, `warm`, `keep-warm` and `cordon`."""

from datetime import timedelta
from textwrap import indent
from typing import Annotated

import typer

from lorafleet.cli.output import AsJson, echo, echo_json, echo_table, show
from lorafleet.client import Client
from lorafleet.types import PoolStatus, ReplicaStart, ReplicaStatus, Tier

NAMES_SHOWN = 4  # a disk cache may hold thousands
IDLE_SHOWN_S = 30  # a shorter lull in a start is usual

Name = Annotated[str, typer.Argument(help="An adapter, or NAME@VERSION.")]


def status(as_json: AsJson = False) -> None:
    """Show the fleet's replicas and what they hold."""
    with Client() as client:
        fleet = client.status()
    if as_json:
        echo_json(fleet)
        return
    if fleet.redis_write_refusal:
        echo(
            f"Redis refuses writes: {fleet.redis_write_refusal}. Until that is mended, pushes, "
            "revocations and all other changes fail."
        )
    for pool in fleet.pools:
        _show_pool(pool)
    if fleet.kept:
        echo("Kept warm:")
        rows = [(k.tenant, k.model, f"{k.warm_copies} of {k.copies}") for k in fleet.kept]
        echo_table(["TENANT", "ADAPTER", "COPIES"], rows)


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


COMMANDS = {"Fleet": [status, warm, keep_warm, cordon]}


def _show_pool(pool: PoolStatus) -> None:
    scales = pool.min_replicas < pool.max_replicas
    size = f", scaling from {pool.min_replicas} to {pool.max_replicas} replicas" if scales else ""
    echo(f"Pool {pool.name}: {pool.base} on {pool.hardware}, {pool.engine} engine{size}")
    rows = [
        (
            replica.id + " (cordoned)" * replica.is_cordoned,
            replica.requests,
            replica.slots,
            *(_held(replica, tier) for tier in ("slot", "host", "disk")),
        )
        for replica in pool.replicas
    ]
    if rows:
        echo_table(["REPLICA", "REQUESTS", "SLOTS", "IN SLOTS", "IN MEMORY", "ON DISK"], rows)
    else:
        is_asleep = not (pool.min_replicas or pool.starts)
        echo("No replica is running." + " A request starts one." * is_asleep)
    for start in pool.starts:
        echo(_describe_start(start))


def _describe_start(start: ReplicaStart) -> str:
    age, idle = (timedelta(seconds=round(s)) for s in (start.age_seconds, start.idle_seconds))
    if start.error:
        cause = indent(start.error, "  ")
        return f"{start.replica} failed to start {idle} ago, while {start.stage}:\n{cause}"
    stalled = f", with no progress for {idle}" if start.idle_seconds > IDLE_SHOWN_S else ""
    return f"{start.replica} has been starting for {age}, and is {start.stage}{stalled}."


def _held(replica: ReplicaStatus, tier: Tier) -> str:
    """Names the first few adapters in a tier, the busiest first."""
    held = sorted(
        (-h.requests, h.model or h.digest[:12]) for h in replica.adapters if h.tier == tier
    )
    more = f" and {len(held) - NAMES_SHOWN} more" if len(held) > NAMES_SHOWN else ""
    return ", ".join(name for _, name in held[:NAMES_SHOWN]) + more or "-"

"""`lorafleet status`."""

from lorafleet.cli.terminal import say, say_table
from lorafleet.client import Client
from lorafleet.types import ReplicaStatus, Tier

NAMES_SHOWN = 4  # a disk cache may hold thousands


def status() -> None:
    """Show the fleet's replicas and what they hold."""
    with Client() as client:
        fleet = client.status()
    for pool in fleet.pools:
        say(
            f"Pool {pool.name}: {pool.base} on {pool.hardware}, {pool.engine} engine, "
            f"{pool.slots} slots a replica"
        )
        rows = [
            (each.id, each.requests, _held(each, "slot"), _held(each, "host"), _held(each, "disk"))
            for each in pool.replicas
        ]
        if rows:
            say_table(["REPLICA", "REQUESTS", "IN SLOTS", "IN MEMORY", "ON DISK"], rows)
        else:
            say("No replica is running.")


def _held(replica: ReplicaStatus, tier: Tier) -> str:
    names = sorted(held.model or held.digest[:12] for held in replica.adapters if held.tier == tier)
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more or "-"

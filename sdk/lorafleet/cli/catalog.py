"""`lorafleet bases`, `lorafleet adapters` and `lorafleet delete`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from lorafleet.cli.terminal import say, say_table
from lorafleet.client import Client


def bases() -> None:
    """List the base models that you can push adapters to, with their limits."""
    with Client() as client:
        rows = [
            (
                base.id,
                pool.name,
                pool.quantization or pool.dtype,
                pool.context_length or "-",
                pool.max_rank,
                "fixed set" if pool.has_fixed_set else f"up to {decimal(pool.max_adapter_bytes)}",
            )
            for base in client.bases()
            for pool in base.pools
        ]
    say_table(["BASE", "POOL", "PRECISION", "CONTEXT", "MAX RANK", "ADAPTERS"], rows)


def adapters() -> None:
    """List your adapters."""
    with Client() as client:
        rows = [
            (
                adapter.name,
                adapter.current.number,
                adapter.current.rank,
                decimal(adapter.current.size_bytes),
                f"{adapter.current.create_time.astimezone():%Y-%m-%d %H:%M}",
                adapter.current.base,
            )
            for adapter in client.adapters()
        ]
    if rows:
        say_table(["NAME", "VERSION", "RANK", "SIZE", "PUSHED", "BASE"], rows)
    else:
        say("No adapters yet. Add one with `lorafleet push NAME FOLDER`.")


def delete(name: Annotated[str, typer.Argument(help="The adapter's name.")]) -> None:
    """Delete an adapter with all its versions."""
    with Client() as client:
        client.model(name).delete()
    say(f"Deleted {name}.")

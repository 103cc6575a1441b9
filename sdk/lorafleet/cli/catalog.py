"""`lorafleet adapters` and `lorafleet delete`."""

from typing import Annotated

import typer
from rich.filesize import decimal

from lorafleet.cli.terminal import say, say_table
from lorafleet.client import Client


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

"""`lorafleet push`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn
from rich.spinner import Spinner

from lorafleet.cli.terminal import say
from lorafleet.client import Client
from lorafleet.types import OnProgress


def push(
    name: Annotated[str, typer.Argument(help="What to call the adapter.")],
    source: Annotated[
        str,
        typer.Argument(help="A folder, a file, an archive, or an hf://, s3:// or gs:// address."),
    ],
    base: Annotated[
        str | None, typer.Option(help="The base model's id, if the fleet has several.")
    ] = None,
    hub_token: Annotated[
        str | None,
        typer.Option(envvar="LORAFLEET_HUB_TOKEN", help="Yours, for a private hf:// repository."),
    ] = None,
) -> None:
    """Add a version of an adapter, and return once it can be called."""
    with Client(timeout=None) as client, _progress() as on_progress:
        version = client.model(name).push(source, base, on_progress, hub_token=hub_token)
    for warning in version.warnings:
        say(f"Warning: {warning}", file=sys.stderr)
    say(f"{version.name}@{version.number} is ready: rank {version.rank} on {version.base}.")


@contextmanager
def _progress() -> Iterator[OnProgress]:
    """Shows a bar while bytes are going up, and a spinner while the fleet is at work."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda sent, total: None
        return
    bar = Progress("Uploading", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    task = bar.add_task("upload")
    checking = Spinner("dots", "Checking the adapter against its base model")
    with Live(Spinner("dots", "Pushing"), console=console, transient=True) as live:

        def show(sent: int, total: int) -> None:
            bar.update(task, completed=sent, total=total)
            live.update(bar if sent < total else checking)

        yield show

"""`lorafleet pull`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lorafleet.cli.results import AsJson, show
from lorafleet.client import Client
from lorafleet.types import PullFormat


def pull(
    name: Annotated[str, Argument(help="An adapter, or NAME@VERSION.")],
    folder: Annotated[Path, Argument(help="A new or an empty folder.")],
    format: Annotated[PullFormat, Option(help="`original` is the files as pushed.")] = "peft",
    as_json: AsJson = False,
) -> None:
    """Write a version out as files."""
    with Client(timeout=None) as client:
        files = [str(file) for file in client.model(name).pull(folder, format)]
    show(files, as_json, *files)

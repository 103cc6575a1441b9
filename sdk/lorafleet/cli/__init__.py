"""The `lorafleet` command. Other packages add verbs through `lorafleet.commands` entry points."""

import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from lorafleet.cli import catalog, chat, controls, merge, pull, push, status
from lorafleet.cli.terminal import say
from lorafleet.errors import LorafleetError

VERBS: dict[str, Callable[..., None]] = {
    "push": push.push,
    "merge": merge.merge,
    "pull": pull.pull,
    "chat": chat.chat,
    "adapters": catalog.adapters,
    "bases": catalog.bases,
    "delete": catalog.delete,
    "status": status.status,
    "warm": controls.warm,
    "keep-warm": controls.keep_warm,
    "cordon": controls.cordon,
}
GROUPS = {"tenants": controls.tenants}


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    # A client's verbs never wait on the server's imports.
    if not arguments or arguments[0] not in (*VERBS, *GROUPS):
        for entry in metadata.entry_points(group="lorafleet.commands"):
            app.command(entry.name)(entry.load())
    for name, verb in VERBS.items():
        app.command(name)(verb)
    for name, group in GROUPS.items():
        app.add_typer(group, name=name)
    try:
        app(arguments, prog_name="lorafleet")
    except (LorafleetError, OSError) as error:
        say(f"Error: {error}", file=sys.stderr)
        sys.exit(1)


def _print_version(wanted: bool) -> None:
    if not wanted:
        return
    try:
        version = metadata.version("lorafleet")
    except metadata.PackageNotFoundError:
        version = metadata.version("lorafleet-client")
    say(f"lorafleet {version}")
    raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Serve many LoRA fine-tunes on one shared fleet.

    LORAFLEET_ADDRESS and LORAFLEET_API_KEY choose the fleet. A local one needs neither.
    """

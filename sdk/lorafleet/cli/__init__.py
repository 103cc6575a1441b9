"""The `lorafleet` command. Other packages add verbs through `lorafleet.commands` entry points."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from lorafleet.cli import adapters, batches, chat, fleet, proxy, push, tenants
from lorafleet.cli.output import echo
from lorafleet.errors import LorafleetError

# Each module lists its commands in `COMMANDS`, by the panel of `--help` that shows them.
VERBS = {
    verb.__name__.replace("_", "-"): (verb, panel)
    for module in (push, chat, adapters, proxy, tenants, fleet)
    for panel, verbs in module.COMMANDS.items()
    for verb in verbs
}
GROUPS = {
    "batch": (batches.batch_commands, "Batch jobs"),
    "files": (batches.file_commands, "Batch jobs"),
    "tenants": (tenants.tenant_commands, "Tenants"),
    "keys": (tenants.key_commands, "Tenants"),
}


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_options)
    # A client's verbs never wait on the server's imports.
    if not arguments or arguments[0] not in (*VERBS, *GROUPS):
        for entry in metadata.entry_points(group="lorafleet.commands"):
            app.command(entry.name, rich_help_panel="Server and tools")(entry.load())
    for name, (verb, panel) in VERBS.items():
        app.command(name, rich_help_panel=panel)(verb)
    for name, (group, panel) in GROUPS.items():
        app.add_typer(group, name=name, rich_help_panel=panel)
    try:
        app(arguments, prog_name="lorafleet")
    except (LorafleetError, OSError) as error:
        echo(f"Error: {error}", file=sys.stderr)
        sys.exit(1)


def _print_version(wanted: bool) -> None:
    if not wanted:
        return
    try:
        version = metadata.version("lorafleet")
    except metadata.PackageNotFoundError:
        version = metadata.version("lorafleet-client")
    echo(f"lorafleet {version}")
    raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Serve many LoRA fine-tunes on one shared fleet.

    LORAFLEET_ADDRESS, LORAFLEET_API_KEY and LORAFLEET_TLS choose the fleet.
    A local one needs none of them.
    """

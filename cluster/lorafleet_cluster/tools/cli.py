"""`lorafleet inspect` and `lorafleet verify`. They import what they need only when run."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from lorafleet.cli.push import Accept
from lorafleet.cli.terminal import say
from lorafleet.client import Client


def inspect(
    source: Annotated[str, Argument(help="Anything that `lorafleet push` takes.")],
    base: Annotated[
        str | None,
        Option(help="The base model's hub id or folder.", show_default="the one that it names"),
    ] = None,
    hub_token: Annotated[
        str | None, Option(envvar="LORAFLEET_HUB_TOKEN", help="For a private hf:// repository.")
    ] = None,
    accept: Accept = None,
) -> None:
    """Explain an adapter as a push would read it, without a fleet."""
    from lorafleet_cluster.tools import inspecting

    for line in asyncio.run(inspecting.report(source, base, hub_token, [accept] if accept else [])):
        say(line)


def verify(
    name: Annotated[str, Argument(help="An adapter, or NAME@VERSION.")],
    base: Annotated[
        str | None, Option(help="The base model's hub id or folder.", show_default="its id")
    ] = None,
    prompt: Annotated[
        list[str] | None, Option(help="Text to continue. May be repeated.", show_default="a few")
    ] = None,
    files: Annotated[
        Path | None,
        Option(
            help="The trainer's folder, to read its tokenizer, template and settings from.",
            show_default="those that the fleet stored",
            exists=True,
            file_okay=False,
        ),
    ] = None,
) -> None:
    """Compare the fleet's answers with those of PEFT and transformers. Exit 1 if they differ."""
    from lorafleet_cluster.tools import verifying

    with Client(timeout=None) as client:
        verdict = verifying.verify(client, name, base, prompt or verifying.PROMPTS, files)
    say(str(verdict))
    raise Exit(0 if verdict.is_exact else 1)

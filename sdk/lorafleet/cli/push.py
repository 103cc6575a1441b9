"""`lorafleet push`, `push-all`, `merge` and `pull`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn
from rich.spinner import Spinner
from typer import Argument, Exit, Option

from lorafleet.cli.adapters import KeepEvery, KeepFor, KeepLast
from lorafleet.cli.output import AsJson, echo, echo_json, show
from lorafleet.cli.parsing import (
    parse_json_object,
    parse_labels,
    parse_retention,
    parse_scaled_adapters,
)
from lorafleet.client import Client
from lorafleet.errors import InvalidRequestError
from lorafleet.types import Acceptable, Defaults, MergeMethod, OnProgress, PullFormat, Version


def _default_flag(help: str, metavar: str | None = None) -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel="Defaults for its requests")


BaseId = Annotated[str | None, Option(help="The base model's id, if the fleet has several.")]
NoPromote = Annotated[bool, Option("--no-promote", help="Leave the name where it is.")]
Accept = Annotated[Acceptable | None, Option(help="Take it though it was trained on another base.")]
Labels = Annotated[
    list[str] | None,
    Option("--label", metavar="KEY=VALUE", help="A note such as step=120. Repeat it for more."),
]


# The flags by which a push sets its version's defaults.
Temperature = Annotated[float | None, _default_flag("0 is greedy.")]
TopK = Annotated[
    int | None, _default_flag("Sample among this many of the likeliest tokens. 0: all.")
]
TopP = Annotated[float | None, _default_flag("Sample among the likeliest, up to this probability.")]
MinP = Annotated[
    float | None, _default_flag("Drop tokens less than this share as likely as the best.")
]
RepetitionPenalty = Annotated[float | None, _default_flag("1 is none.")]
MaxTokens = Annotated[int | None, _default_flag("The most that an answer may have.")]
TemplateKwargs = Annotated[str | None, _default_flag("Variables for the chat template.", "JSON")]
System = Annotated[
    str | None, _default_flag("For a chat with no system prompt. '' drops its files' own.")
]


def push(
    name: Annotated[str, Argument(help="What to call the adapter.")],
    source: Annotated[
        str,
        Argument(help="A folder, a file, an archive, or an hf://, s3:// or gs:// address."),
    ],
    base: BaseId = None,
    hub_token: Annotated[
        str | None,
        Option(envvar="LORAFLEET_HUB_TOKEN", help="Yours, for a private hf:// repository."),
    ] = None,
    no_promote: NoPromote = False,
    accept: Accept = None,
    labels: Labels = None,
    keep_last: KeepLast = None,
    keep_every: KeepEvery = None,
    keep_for: KeepFor = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    max_tokens: MaxTokens = None,
    chat_template_kwargs: TemplateKwargs = None,
    system: System = None,
    as_json: AsJson = False,
) -> None:
    """Add a version of an adapter, and return once it can be called."""
    if "/" in name:  # which no adapter's name has, and most sources do
        raise InvalidRequestError(
            f"{name} is not a name. The name comes first: `lorafleet push NAME {name}`."
        )
    defaults = Defaults(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        max_tokens=max_tokens,
        chat_template_kwargs=parse_json_object(chat_template_kwargs or "{}"),
        system_prompt=system,
    )
    with Client(timeout=None) as client, _progress() as on_progress:
        version = client.model(name).push(
            source,
            base,
            on_progress=on_progress,
            hub_token=hub_token,
            promote=not no_promote,
            accept=accept,
            defaults=defaults,
            labels=parse_labels(labels),
            keep=parse_retention(keep_last, keep_every, keep_for),
        )
    for warning in version.warnings:
        echo(f"Warning: {warning}", file=sys.stderr)
    show(version, as_json, _ready_message(version, no_promote))


def push_all(
    folder: Annotated[Path, Argument(help="Holds sub-folders, weights files or archives.")],
    base: BaseId = None,
    no_promote: NoPromote = False,
    accept: Accept = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    max_tokens: MaxTokens = None,
    chat_template_kwargs: TemplateKwargs = None,
    system: System = None,
    as_json: AsJson = False,
) -> None:
    """Push each adapter in a folder, under its own name."""
    defaults = Defaults(
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        max_tokens=max_tokens,
        chat_template_kwargs=parse_json_object(chat_template_kwargs or "{}"),
        system_prompt=system,
    )
    results = []
    with Client(timeout=None) as client:
        for result in client.push_all(
            folder, base, promote=not no_promote, accept=accept, defaults=defaults
        ):
            results.append(result)
            if result.version is None:
                echo(f"Error: {result.name}: {result.error}", file=sys.stderr)
                continue
            for warning in result.version.warnings:
                echo(f"Warning: {result.name}: {warning}", file=sys.stderr)
            if not as_json:
                echo(_ready_message(result.version, no_promote))
    if as_json:
        echo_json(results)
    if failed := sum(result.version is None for result in results):
        echo(f"{failed} of {len(results)} failed.", file=sys.stderr)
        raise Exit(1)


def merge(
    name: Annotated[str, Argument(help="The adapter that gets the new version.")],
    adapters: Annotated[list[str], Argument(help="What to merge, each as NAME or NAME=SCALE.")],
    method: Annotated[MergeMethod, Option(help="Only the sum is exact.")] = "sum",
    rank: Annotated[
        int | None, Option(help="For all but the sum.", show_default="the adapters' largest")
    ] = None,
    density: Annotated[
        float | None, Option(help="For ties and dare: the share to keep.", show_default="0.5")
    ] = None,
    seed: Annotated[int | None, Option(help="For dare.", show_default="0")] = None,
    no_promote: NoPromote = False,
    labels: Labels = None,
    as_json: AsJson = False,
) -> None:
    """Store a weighted merge of adapters as a new version."""
    with Client(timeout=None) as client:
        merged = client.model(name).merge(
            parse_scaled_adapters(adapters),
            method,
            rank=rank,
            density=density,
            seed=seed,
            labels=parse_labels(labels),
            promote=not no_promote,
        )
    error = f"Its weight updates differ from the exact sum's by {merged.relative_error:.2%}."
    show(merged, as_json, _ready_message(merged.version, no_promote), error)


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


COMMANDS = {"Adapters": [push, push_all, merge, pull]}


def _ready_message(version: Version, no_promote: bool) -> str:
    model = f"{version.name}@{version.number}"
    hint = f" To release it, run `lorafleet promote {model}`." if no_promote else ""
    other = f" It was trained on another base: {version.other_base}." if version.other_base else ""
    return f"{model} is ready: rank {version.rank} on {version.base}.{other}{hint}"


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

        def update(sent: int, total: int) -> None:
            bar.update(task, completed=sent, total=total)
            live.update(bar if sent < total else checking)

        yield update

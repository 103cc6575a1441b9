"""Commands on adapters and their releases, from `lorafleet adapters` to `retain`."""

import shlex
from contextlib import suppress
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

from lorafleet.cli import parsing
from lorafleet.cli.output import (
    AsJson,
    Yes,
    confirm_deletion,
    echo,
    echo_json,
    on_a_terminal,
    show,
    show_table,
    utc,
)
from lorafleet.client import Client
from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet.types import Adapter, Alias, Origin, Retention, Version

_VERSION_HEADINGS = ("RANK", "SIZE", "PUSHED", "BASE")

AliasName = Annotated[str, Argument(help="An adapter, or NAME@ALIAS.")]

_RULE = "Which versions outlast each push"
KeepLast = Annotated[
    int | None, Option(min=1, help="This many of the newest.", rich_help_panel=_RULE)
]
KeepEvery = Annotated[
    int | None,
    Option(min=1, help="Those whose number is a multiple of this.", rich_help_panel=_RULE),
]
KeepFor = Annotated[str | None, Option(help="Those younger than, say, 12h.", rich_help_panel=_RULE)]


def bases(as_json: AsJson = False) -> None:
    """List the base models that you can push adapters to, with their limits."""
    with Client() as client:
        found = client.bases()
    rows = (
        (
            base.id,
            pool.name,
            pool.quantization or pool.dtype,
            pool.context_length or "-",
            pool.max_rank,
            "fixed set" if pool.has_fixed_set else f"up to {decimal(pool.max_adapter_bytes)}",
        )
        for base in found
        for pool in base.pools
    )
    headings = ["BASE", "POOL", "PRECISION", "CONTEXT", "MAX RANK", "ADAPTERS"]
    show_table(found, as_json, headings, rows, "The fleet has no base models.")


def adapters(as_json: AsJson = False) -> None:
    """List your adapters. Of a split, the details are those of its largest share."""
    with Client() as client:
        found = list(client.adapters())
    rows = ((each.name, _traffic(each), *_version_cells(each.current)) for each in found)
    if_empty = "No adapters yet. Add one with `lorafleet push NAME FOLDER`."
    show_table(found, as_json, ["NAME", "VERSION", *_VERSION_HEADINGS], rows, if_empty)


def versions(
    name: Annotated[str, Argument(help="The adapter's name.")], as_json: AsJson = False
) -> None:
    """List an adapter's versions, with their aliases, origins and labels."""
    with Client() as client:
        adapter = client.model(name).get()
    rows = (
        (
            each.number,
            *_version_cells(each),
            _aliases(adapter, each.number),
            _origin(each.origin),
            _labels(each),
        )
        for each in adapter.versions
    )
    show_table(
        adapter,
        as_json,
        ["VERSION", *_VERSION_HEADINGS, "ALIASES", "FROM", "LABELS"],
        rows,
        f"{name} has no versions.",
    )
    if adapter.retention and not as_json:
        echo(_describe_rule(name, adapter.retention))


def delete(
    name: Annotated[str, Argument(help="An adapter, NAME@VERSION or NAME@ALIAS.")],
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Delete an adapter with all its versions, one version, or an alias. A terminal asks first."""
    _, at, suffix = name.partition("@")
    if not yes and on_a_terminal():
        part = "version" if suffix.isdecimal() else "alias"
        confirm_deletion(f"the {part} {name}" if at else f"{name} with all its versions")
    with Client() as client:
        client.model(name).delete()
    show({"deleted": name}, as_json, f"Deleted {name}.")


def promote(
    version: Annotated[str, Argument(help="NAME@VERSION.")],
    alias: Annotated[
        str | None, Option(help="The alias to move, such as canary.", show_default="the bare name")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Give a version all the traffic of its name, or of an alias."""
    name, _, number = version.partition("@")
    if not number.isdecimal():
        raise parsing.unreadable(version, "NAME@VERSION, such as support@3")
    with Client() as client:
        model = client.model(name if alias is None else f"{name}@{alias}")
        _show_alias(model.promote(int(number)), as_json)


def split(
    name: AliasName,
    weights: Annotated[list[str], Argument(help="Each as VERSION=WEIGHT, such as 2=90 3=10.")],
    as_json: AsJson = False,
) -> None:
    """Share the traffic of a name or an alias among versions."""
    with Client() as client:
        _show_alias(client.model(name).split(parsing.parse_weights(weights)), as_json)


def rollback(
    name: AliasName,
    expected: Annotated[
        list[str] | None,
        Option(
            "--from",
            metavar="VERSION[=WEIGHT]",
            help="Refuse unless it points at this version. For a split, give each with its weight.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """End a canary, or go back to the version that had all the traffic before."""
    seen = parsing.parse_version_or_weights(expected) if expected else None
    with Client() as client:
        _show_alias(client.model(name).rollback(seen), as_json)


def prune(
    name: Annotated[str | None, Argument(help="The adapter's name.")] = None,
    every: Annotated[bool, Option("--all", help="Prune each of your adapters.")] = False,
    keep_last: Annotated[int | None, Option(min=0, help="Keep this many of the newest.")] = None,
    older_than: Annotated[str | None, Option(help="Only those older than, say, 30d.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete old versions that nothing needs."""
    if every == (name is not None):
        raise InvalidRequestError("Give either an adapter's name or --all.")
    if keep_last is None and older_than is None:
        raise InvalidRequestError("Give a rule: --keep-last, --older-than or both.")
    age = None if older_than is None else parsing.parse_duration(older_than)
    gone: list[Version] = []
    try:
        with Client() as client:
            if name is not None:
                gone += client.model(name).prune(keep_last, age, dry_run=dry_run)
            for adapter in client.adapters() if every else ():
                with suppress(NotFoundError):  # deleted since it was listed
                    gone += client.model(adapter.name).prune(keep_last, age, dry_run=dry_run)
    except BaseException:
        if gone:  # what went before the failure is gone all the same
            _show_pruned(gone, dry_run, as_json)
        raise
    _show_pruned(gone, dry_run, as_json)


def retain(
    name: Annotated[str, Argument(help="The adapter's name.")],
    keep_last: KeepLast = None,
    keep_every: KeepEvery = None,
    keep_for: KeepFor = None,
    keep_all: Annotated[bool, Option("--keep-all", help="All.", rich_help_panel=_RULE)] = False,
    as_json: AsJson = False,
) -> None:
    """Have each later push prune the adapter. A version stays if any option keeps it."""
    rule = parsing.parse_retention(keep_last, keep_every, keep_for)
    if keep_all == (rule is not None):
        raise InvalidRequestError(
            "Give --keep-last, --keep-every or --keep-for, or else --keep-all alone."
        )
    with Client() as client:
        client.model(name).retain(rule)
    said = _describe_rule(name, rule) if rule else f"{name} keeps every version."
    show({"name": name, "retention": rule}, as_json, said)


COMMANDS = {
    "Adapters": [adapters, bases, delete],
    "Releases": [versions, promote, split, rollback, prune, retain],
}


def _version_cells(version: Version | None) -> tuple[object, ...]:
    if version is None:
        return ("-",) * len(_VERSION_HEADINGS)
    size = decimal(version.size_bytes)
    base = version.base + (" (trained on another)" if version.other_base else "")
    return version.rank, size, utc(version.create_time), base


def _traffic(adapter: Adapter) -> str:
    own = (alias for alias in adapter.aliases if alias.name == adapter.name)
    return ", ".join(f"{n}{_share(alias, n)}" for alias in own for n in alias.weights) or "-"


def _aliases(adapter: Adapter, number: int) -> str:
    names = (
        alias.name + _share(alias, number) for alias in adapter.aliases if number in alias.weights
    )
    return ", ".join(names) or "-"


def _origin(origin: Origin) -> str:
    source = origin.uri or origin.recipe or origin.kind or "-"
    return f"{source} by {origin.actor}" if origin.actor else source


def _labels(version: Version) -> str:
    return " ".join(f"{key}={shlex.quote(value)}" for key, value in version.labels.items()) or "-"


def _describe_rule(name: str, rule: Retention) -> str:
    kept = [f"the newest {rule.keep_last or 1}"]
    if rule.keep_every:
        kept.append(f"multiples of {rule.keep_every}")
    if rule.keep_for:
        kept.append(f"those younger than {rule.keep_for}")
    return f"Each push to {name} deletes its versions but for {', '.join(kept)}, and any in use."


def _show_pruned(gone: list[Version], dry_run: bool, as_json: bool) -> None:
    if as_json:
        echo_json(gone)
        return
    verb = "Would delete" if dry_run else "Deleted"
    for version in gone:
        echo(f"{verb} {version.name}@{version.number} ({decimal(version.size_bytes)}).")
    if not gone:
        echo("Nothing to prune.")


def _show_alias(alias: Alias, as_json: bool) -> None:
    shares = (f"version {number}{_share(alias, number)}" for number in alias.weights)
    back = f" A rollback would go to version {alias.previous}." if alias.previous else ""
    show(alias, as_json, f"{alias.name} points at {', '.join(shares)}.{back}")


def _share(alias: Alias, number: int) -> str:
    """Returns what follows a version's number: its part of the traffic, if there is a split."""
    return f" ({100 * alias.weights[number]:.4g}%)" if len(alias.weights) > 1 else ""

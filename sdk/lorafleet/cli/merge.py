"""`lorafleet merge`."""

from typing import Annotated

from typer import Argument, Option

from lorafleet.cli.push import NoPromote, ready
from lorafleet.cli.results import AsJson, show
from lorafleet.cli.values import scaled_adapters
from lorafleet.client import Client
from lorafleet.types import MergeMethod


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
    as_json: AsJson = False,
) -> None:
    """Store a weighted merge of adapters as a new version."""
    with Client(timeout=None) as client:
        merged = client.model(name).merge(
            scaled_adapters(adapters),
            method,
            rank=rank,
            density=density,
            seed=seed,
            promote=not no_promote,
        )
    error = f"Its weight updates differ from the exact sum's by {merged.relative_error:.2%}."
    show(merged, as_json, ready(merged.version, no_promote), error)

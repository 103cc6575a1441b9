"""`lorafleet bench`. It imports what it needs only when run."""

import sys
from functools import partial
from typing import Annotated

from typer import Argument, Option

from lorafleet.cli.results import AsJson, show_table
from lorafleet.cli.terminal import say


def bench(
    adapters: Annotated[
        list[str] | None, Argument(help="Adapters of one base.", show_default="all of yours")
    ] = None,
    base: Annotated[str | None, Option(help="The base model, if the fleet has several.")] = None,
    workload: Annotated[
        list[str] | None,
        Option(
            help="distinct, identical, base, single, uniform, skewed, long or sweep. Repeatable.",
            show_default="all but the sweep that you have enough adapters for",
        ),
    ] = None,
    runs: Annotated[int, Option(min=1, help="Of each workload.")] = 3,
    url: Annotated[
        str | None,
        Option(help="The fleet's HTTP API.", show_default="port 8080, if gRPC is on 50051"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a fleet's throughput and latency with your adapters. The requests count as usage."""
    from lorafleet_cluster.bench import figures, own_fleet

    note = partial(say, file=sys.stderr)
    target = own_fleet.find_target(url, base, adapters or [])
    workloads = own_fleet.choose_workloads(workload or [], target, note)
    results = own_fleet.measure(target, workloads, runs, note)
    rows = ([w.title, *figures.cells(results[w.name])] for w in workloads)
    show_table(results, as_json, ["Work", *figures.HEADINGS], rows, "")

"""Prints saved results as Markdown tables, and draws their chart.

Run it from the repository's root: .venv/bin/python -m benchmarks.speed.report results.json
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.speed import chart
from lorafleet_cluster.bench.metrics import HEADINGS, RunMetrics, format_spread, table_cells
from lorafleet_cluster.bench.workloads import WORKLOADS

SERVERS = {"lorafleet": "lorafleet", "llama.cpp": "llama.cpp", "peft": "PEFT"}
OURS, ORACLE = "lorafleet", "peft"

Runs = list[dict[str, Any]]


def tables(results: dict[str, Any]) -> str:
    machine, runs = results["machine"], _grouped(results)
    servers = list(dict.fromkeys(run["server"] for run in results["runs"]))
    rates, details = [], []
    for workload, by_server in runs.items():
        title = WORKLOADS[workload].title
        row, ours = [title], list[float]()
        for server in servers:
            own = _rates(by_server.get(server, []))
            ours = own if server.startswith(OURS) else ours
            is_peer = own and ours and own is not ours
            lead = f"; {median(ours) / median(own):.2f}x" if is_peer else ""
            row.append(format_spread(own) + lead if own else "")
        limit = _limit(machine, by_server)
        rates.append([*row, "{:,.0f} ({})".format(*limit) if limit else ""])
        for server, each in by_server.items():
            figures = table_cells([RunMetrics(**run["figures"]) for run in each])[1:]
            memory = f"{max(run['memory_mib'] for run in each):,.0f}"
            equal = _equal(each, by_server.get(ORACLE, [])) if server != ORACLE else ""
            details.append([title, _label(server), *figures, memory, equal])
    parts = [
        f"{results['model']} on {machine['cores']} cores, which reach "
        f"{machine['flops'] / 1e9:.0f} GFLOP/s in float32 and read {machine['bytes'] / 1e9:.0f} "
        "GB/s. Output tokens a second: the median, the range, and ours over theirs.",
        table(["Work", *map(_label, servers), "Limit"], rates),
        table(["Work", "Server", *HEADINGS[1:], "Memory, MiB", "Equal to PEFT's"], details),
    ]
    for workload, reference in [("distinct", "base"), ("sweep-2000", "sweep-5")]:
        above, below = (_rates(runs.get(w, {}).get(OURS, [])) for w in (workload, reference))
        if above and below:
            share = median(above) / median(below)
            parts.append(f"lorafleet's {workload} has {share:.1%} of the rate of its {reference}.")
    return "\n\n".join(parts)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without the columns that are empty."""
    kept = [n for n in range(len(headings)) if any(row[n] for row in rows)]
    lines = ["| " + " | ".join(row[n] for n in kept) + " |" for row in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(kept) + "|", *lines[1:]])


def draw(results: dict[str, Any], groups: Sequence[str]) -> str:
    panels = [
        chart.Panel(
            WORKLOADS[workload].title,
            {_label(server): _rates(each) for server, each in by_server.items()},
        )
        for workload, by_server in _grouped(results).items()
        if {workload, WORKLOADS[workload].group} & set(groups)
    ]
    model, cores = Path(results["model"]).name, results["machine"]["cores"]
    return chart.draw(f"Output tokens a second: {model} on {cores} CPU cores", panels)


def _label(server: str) -> str:
    program, _, weights = server.partition(":")
    return f"{SERVERS[program]} {weights}".strip()


def _grouped(results: dict[str, Any]) -> dict[str, dict[str, Runs]]:
    runs: dict[str, dict[str, Runs]] = defaultdict(lambda: defaultdict(list))
    for run in results["runs"]:
        runs[run["workload"]][run["server"]].append(run)
    return runs


def _rates(runs: Iterable[dict[str, Any]]) -> list[float]:
    return [run["figures"]["tokens_per_s"] for run in runs]


def _limit(machine: dict[str, float], by_server: dict[str, Runs]) -> tuple[float, str] | None:
    """Tokens a second if arithmetic and reading overlapped perfectly, and which one binds.

    It is known only for weights that are not quantized.
    """
    if not (runs := by_server.get(OURS)):
        return None
    return min(
        (machine[resource] / median(run["demand"][resource] for run in runs), name)
        for resource, name in [("flops", "arithmetic"), ("bytes", "memory")]
    )


def _equal(runs: Runs, oracles: Runs) -> str:
    """By token ids, or by text for a server that gives no ids."""
    same = []
    for run, oracle in zip(runs, oracles, strict=False):  # an interruption may leave one short
        key = "tokens" if run["tokens"] else "texts"
        same += [a == b for a, b in zip(run[key].split(), oracle[key].split(), strict=True)]
    return f"{sum(same)} of {len(same)}" if same else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path, help="the SVG file to write")
    parser.add_argument("--charted", nargs="+", default=["yardstick"], help="workloads or groups")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    print(tables(results))
    if arguments.chart:
        arguments.chart.write_text(draw(results, arguments.charted))


if __name__ == "__main__":
    main()

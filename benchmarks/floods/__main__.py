"""Floods each server in turn, and measures what a quiet tenant gets from it meanwhile.

Run it from the repository's root: .venv/bin/python -m benchmarks.floods
"""

import argparse
import asyncio
import json
import math
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from statistics import median

from benchmarks.floods import servers
from benchmarks.floods.kinds import FLOODS, FloodScenario
from benchmarks.floods.measurement import Durations, FloodMeasurement, FloodResult
from benchmarks.speed.assets import FULL, WORK, Assets
from benchmarks.speed.report import OURS, SERVERS, table
from lorafleet.errors import LorafleetError
from lorafleet_cluster.config import DEFAULT_MODEL
from lorafleet_deployments.engines.vllm.arguments import CPU_KV_CACHE_BYTES

LARGE_RANK = 128
MAX_SLOWDOWN, MIN_THROUGHPUT = 3, 0.9  # the targets
HEADINGS = ["Flood", "Server", "First token, s", "Beside a good neighbour", "Ratio"]
HEADINGS += ["Tokens/s alone", "With the quiet tenant", "Notes"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--servers", nargs="+", choices=list(servers.CANNOT), default=[OURS])
    add("--floods", nargs="+", choices=list(FLOODS), default=list(FLOODS))
    add("--fill", type=float, default=120, help="the most seconds that a flood gets to fill ours")
    add("--wait", type=float, default=15, help="the same for the others, and for a first token")
    add("--window", type=float, default=4, help="seconds of probes at a time")
    add("--rounds", type=int, default=2, help="each has two windows with probes and two without")
    add("--results", type=Path, help="a JSON file for every probe and window")
    add("--work", type=Path, default=WORK, help="where models and adapters are kept between runs")
    add("--llama-server", type=Path, help="the program, built for this CPU")
    add("--llama-source", type=Path, help="llama.cpp's source, for its converter")
    flags = parser.parse_args()
    if "llama.cpp" in flags.servers and not (flags.llama_server and flags.llama_source):
        parser.error("llama.cpp needs --llama-server and --llama-source")
    for path in (flags.llama_server, flags.llama_source, flags.results and flags.results.parent):
        if path and not path.exists():
            parser.error(f"there is no {path}")
    return flags


def start(
    server: str, scenario: FloodScenario, flags: argparse.Namespace
) -> AbstractContextManager[servers.Tenants]:
    if server == "llama.cpp":
        return servers.llama_cpp(scenario, flags.llama_server, flags.llama_source)
    return servers.lorafleet(scenario) if server == OURS else servers.vllm(scenario)


def kv_tokens(assets: Assets) -> int:
    """Return the tokens that the KV cache holds in float32, in lorafleet and in vLLM."""
    keys = sum(m.shape[0] for path, m in assets.modules(FULL).items() if path.endswith("k_proj"))
    return CPU_KV_CACHE_BYTES // (2 * 4 * keys)


def measure(
    measurement: FloodMeasurement, names: Sequence[str]
) -> Iterator[tuple[str, FloodResult]]:
    """The neighbour comes both before and after each flood, so that a steady drift cancels."""
    pairs = [(FLOODS[name], FloodResult()) for name in names]
    asyncio.run(measurement.beside_a_neighbour(pairs[:1]))
    for place, (flood, result) in enumerate(pairs):
        asyncio.run(measurement.under_flood(flood, result))
        asyncio.run(measurement.beside_a_neighbour(pairs[place : place + 2]))
        yield flood.name, result


def cells(result: FloodResult, wait_s: float) -> list[str]:
    def seconds(waits: list[float]) -> str:
        middle = median(waits)
        return f"{middle:.2f} ({len(waits)})" if middle < math.inf else f"over {wait_s:g}"

    def rate(windows: list[tuple[int, float]]) -> float:
        return sum(n for n, _ in windows) / sum(s for _, s in windows) if windows else 0

    def marked(text: str, is_met: bool) -> str:
        return text if is_met else f"**{text}**"

    flooded, usual = median(result.flooded_s), median(result.neighboured_s)
    ratio = min(flooded, wait_s) / usual
    slowdown = marked(f"{ratio:.1f}", ratio <= MAX_SLOWDOWN)
    if flooded == math.inf:
        slowdown = marked(f"over {ratio:.1f}", is_met=False)
    alone, shared = rate(result.alone), rate(result.shared)
    notes = [] if result.was_full else ["The flood was still filling it."]
    if flooded < math.inf and math.inf in result.flooded_s:
        notes.append(f"One probe took over {wait_s:g} s.")
    if result.failures:
        notes.append(f"{len(result.failures)} calls failed. {result.failures[0][:160]}")
    return [
        seconds(result.flooded_s),
        seconds(result.neighboured_s),
        slowdown if usual < math.inf else "",
        f"{alone:.0f}" if alone else "",
        marked(f"{shared / alone:.0%}", shared > MIN_THROUGHPUT * alone) if alone else "",
        " ".join(notes),
    ]


def main() -> None:
    flags, began = parse(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the server is stopped
    assets, chosen = Assets(flags.model, flags.work), list(dict.fromkeys(flags.servers))
    rows = {
        (name, server): [*[""] * 5, f"Not run: {why}."]
        for server in chosen
        for name, why in servers.CANNOT[server].items()
    }
    saved = []
    for server in chosen:
        if not (names := [name for name in flags.floods if (name, server) not in rows]):
            continue
        fill_s = flags.fill if server == OURS else flags.wait  # some floods never fill the others
        durations = Durations(fill_s, flags.wait, flags.window, flags.rounds)
        with tempfile.TemporaryDirectory(dir=assets.folder) as scratch:
            scenario = FloodScenario(assets, kv_tokens(assets), LARGE_RANK, Path(scratch))
            with start(server, scenario, flags) as tenants:
                for name, result in measure(FloodMeasurement(scenario, *tenants, durations), names):
                    rows[name, server] = row = cells(result, flags.wait)
                    elapsed = time.monotonic() - began
                    print(f"{elapsed:5.0f} s  {name}, {server}: {row}", file=sys.stderr)
                    saved.append({"flood": name, "server": server, **asdict(result)})
                    if flags.results:
                        flags.results.write_text(json.dumps(saved))
    print("Medians, with their numbers of probes. Figures in bold miss a target.\n")
    body = [[name, SERVERS[s], *rows[name, s]] for name in flags.floods for s in chosen]
    print(table(HEADINGS, body))


if __name__ == "__main__":
    try:
        main()
    except LorafleetError as error:
        sys.exit(str(error))

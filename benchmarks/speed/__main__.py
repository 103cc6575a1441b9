"""Measures lorafleet and other servers in turn, with one client, and saves each run as it ends.

Run it from the repository's root: .venv/bin/python -m benchmarks.speed results.json
"""

import argparse
import asyncio
import hashlib
import json
import os
import shlex
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.speed import machine, others, ours, report
from benchmarks.speed.assets import (
    FULL,
    FULL_BFLOAT16,
    LIGHT,
    WORK,
    AdapterShape,
    Assets,
    writing_atomically,
)
from benchmarks.speed.roofline import work_per_token
from benchmarks.speed.server import Server, ServerRequirements, num_cores
from benchmarks.speed.shapes import SHAPES
from lorafleet.errors import LorafleetError
from lorafleet_cluster.bench.metrics import RunMetrics
from lorafleet_cluster.bench.workloads import BenchRequest, BenchWorkload, select_workloads
from lorafleet_cluster.config import DEFAULT_MODEL


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("results", type=Path, help="the JSON file to write")
    add("--model", default=DEFAULT_MODEL, help=f"on the hub, a folder, or {', '.join(SHAPES)}")
    servers_help = (
        "lorafleet, llama.cpp or peft, each with any format of its weights, as in lorafleet:int8 "
        "llama.cpp:Q8_0. A peer is compared with the last lorafleet before it"
    )
    add("--servers", nargs="+", default=["lorafleet"], help=servers_help)
    add("--workloads", nargs="+", default=["yardstick"], help="or punica, long, sweep, or one")
    add("--tokens", type=int, help="in every prompt and answer, for a shorter run")
    add("--bfloat16-adapters", action="store_true", help="as if they were trained in 16 bits")
    add("--runs", type=int, default=3)
    add("--seed", type=int, default=0)
    add("--work", type=Path, default=WORK, help="where models and adapters are kept between runs")
    add("--pool", type=json.loads, default={}, help="settings of lorafleet's pool, as JSON")
    add("--llama-server", type=Path, help="the program, built for this CPU")
    add("--llama-source", type=Path, help="llama.cpp's source, for its converter")
    add("--llama-flags", type=shlex.split, default=[], help="more flags for llama-server")
    add("--trial", action="store_true", help="2 requests of 4 tokens, to check the set-up")
    arguments = parser.parse_args()
    programs = {name.partition(":")[0] for name in arguments.servers}
    if unknown := programs - report.SERVERS.keys():
        parser.error(f"there is no server called {min(unknown)}")
    if "llama.cpp" in programs and not (arguments.llama_server and arguments.llama_source):
        parser.error("llama.cpp needs --llama-server and --llama-source")
    for path in (arguments.llama_server, arguments.llama_source, arguments.results.parent):
        if path and not path.exists():
            parser.error(f"there is no {path}")
    if arguments.results.exists():
        parser.error(f"{arguments.results} exists. Delete it, or name another file")
    return arguments


def with_length(workload: BenchWorkload, tokens: int) -> BenchWorkload:
    return replace(workload, prompt_tokens=(tokens, tokens), new_tokens=(tokens, tokens))


def shrink(workload: BenchWorkload) -> BenchWorkload:
    count, requests = min(workload.num_adapters, 2), min(workload.num_requests, 2)
    return replace(with_length(workload, 4), num_adapters=count, num_requests=requests)


@contextmanager
def start(
    name: str, assets: Assets, needs: ServerRequirements, flags: argparse.Namespace
) -> Iterator[Server]:
    program, _, weights = name.partition(":")
    with ExitStack() as stack:
        if program == "lorafleet":
            # Random prompts' answers repeat themselves, which speculation would profit from.
            pool = {"quantization": weights or None, "speculative_tokens": 0}
            pool |= {"stall_s": 3600} | flags.pool  # or being frozen would count as hanging
            server, _ = stack.enter_context(ours.lorafleet(assets, needs.adapters, pool))
        elif program == "llama.cpp":
            llama = flags.llama_server, flags.llama_source, flags.llama_flags, weights or "f16"
            server = stack.enter_context(others.llama_cpp(assets, needs, *llama))
        else:
            server = stack.enter_context(others.peft(assets, needs))
        stack.callback(server.thaw)  # or it could not be stopped
        yield server


def measure(server: Server, requests: Sequence[BenchRequest], concurrency: int) -> dict[str, Any]:
    def short(value: object) -> str:
        return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]

    answers = asyncio.run(server.target.run(requests, concurrency))
    return {
        "figures": asdict(RunMetrics.of(answers)),
        "memory_mib": server.memory_mib(),
        "texts": " ".join(short(answer.text) for answer in answers),
        "tokens": " ".join(short(answer.token_ids) for answer in answers if answer.token_ids),
    }


def main() -> None:
    def say(text: str) -> None:
        print(f"{time.monotonic() - began:5.0f} s  {text}", file=sys.stderr)

    def kind_of(workload: BenchWorkload) -> AdapterShape:
        return LIGHT if workload.group == "sweep" else usual

    flags, began = parse(), time.monotonic()
    usual = FULL_BFLOAT16 if flags.bfloat16_adapters else FULL
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no server stays frozen
    workloads = [shrink(w) if flags.trial else w for w in select_workloads(flags.workloads)]
    if flags.tokens:
        workloads = [with_length(workload, flags.tokens) for workload in workloads]
    assets = Assets(flags.model, flags.work)
    full, light = (
        assets.adapters(k, max((w.num_adapters for w in workloads if kind_of(w) == k), default=0))
        for k in (usual, LIGHT)
    )
    os.sync()  # or new files would be written out during a run
    needs = ServerRequirements(
        adapters=full + light,
        concurrency=max(min(w.concurrency, w.num_requests) for w in workloads),
        context_length=max(w.prompt_tokens[1] + w.new_tokens[1] for w in workloads),
        threads=num_cores(),
    )
    limits = machine.peak_flops(needs.threads), machine.peak_bandwidth(needs.threads)
    results: dict[str, Any] = {
        "model": flags.model,
        "command": shlex.join(sys.argv[1:]),
        "machine": {"cores": needs.threads, "flops": limits[0], "bytes": limits[1]},
        "runs": [],
    }
    say(f"{limits[0] / 1e9:.0f} GFLOP/s and {limits[1] / 1e9:.0f} GB/s on {needs.threads} cores")

    with ExitStack() as stack:
        servers: dict[str, Server] = {}
        for name in dict.fromkeys(flags.servers):
            servers[name] = server = stack.enter_context(start(name, assets, needs, flags))
            loads = [
                BenchRequest(n, list(assets.token_ids[:4]), 2) for n in [None, *range(len(full))]
            ]
            asyncio.run(server.target.run(loads, needs.concurrency))  # the sweep's stay cold
            server.freeze()
            say(f"{name} is ready")
        for run, workload, name in product(range(flags.runs), workloads, servers):
            kind, server = kind_of(workload), servers[name]
            requests = workload.requests(f"{flags.seed} {run}", assets.token_ids)
            if kind == LIGHT:  # they follow the others in each server's list
                requests = [
                    replace(request, adapter=len(full) + (request.adapter or 0))
                    for request in requests
                ]
            with server.unfrozen():
                measured = measure(server, requests, workload.concurrency)
            measured["demand"] = work_per_token(assets, kind, requests, workload.concurrency)
            results["runs"].append({"workload": workload.name, "server": name, **measured})
            with writing_atomically(flags.results) as file:
                file.write_text(json.dumps(results, indent=1))
            say(f"{workload.name}, {name}: {measured['figures']['tokens_per_s']:.1f} tokens/s")
    print(report.tables(results))


if __name__ == "__main__":
    try:
        main()
    except LorafleetError as error:
        sys.exit(str(error))

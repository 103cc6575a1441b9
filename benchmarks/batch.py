"""A batch job beside interactive requests, through the death of a gateway and of a replica.

It prints the job's rate against the best that interactive clients get from the same fleet, and
first tokens during the job against an idle fleet's. It exits 1 unless the ledger is exact.

Run it from the repository's root: .venv/bin/python -m benchmarks.batch
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import lorafleet
from benchmarks import tiny_model
from benchmarks.fleet import NO_DRAFTS, Fleet, serving
from benchmarks.resource_usage import kind_of
from benchmarks.speed.assets import LIGHT, Assets

CLIENTS = (128, 256)
CONNECTIONS = 8  # so that both gateways get some
PROBE_GAP_S = 0.5  # on average, between one probe's end and the next
NUM_IDLE_PROBES = 30
KILL_AT = {"gateway": 0.3, "replica": 0.6}  # shares of the job


class Request(NamedTuple):
    model: str
    prompt: list[int]
    max_tokens: int


class Workload:
    """Random requests, whose prompts and answers have half to 1.5 times these many tokens."""

    def __init__(self, names: Sequence[str], token_ids: range, lengths: Sequence[int]) -> None:
        self.names, self._token_ids, self._lengths = names, token_ids, lengths
        self._rng = random.Random(0)

    def request(self, name: str) -> Request:
        prompt, answer = (self._rng.randint(n - n // 2, n + n // 2) for n in self._lengths)
        return Request(name, self._rng.choices(self._token_ids, k=prompt), answer)

    def shuffled(self, count: int) -> Iterator[Request]:
        return (self.request(self._rng.choice(self.names)) for _ in range(count))

    def grouped(self, per_adapter: int) -> Iterator[Request]:
        """Yields requests in the order that suits a fleet best, as a job sorts them."""
        while True:
            name = self._rng.choice(self.names)
            yield from (self.request(name) for _ in range(per_adapter))


async def interactive_rate(
    fleet: Fleet, requests: Iterator[Request], clients: int, seconds: float
) -> float:
    """Returns the requests a second of clients in a closed loop, once their first have ended."""
    ends: list[float] = []

    async def client_loop(client: lorafleet.AsyncClient) -> None:
        while len(ends) < 3 * clients or time.monotonic() - ends[clients] < seconds:
            name, prompt, max_tokens = next(requests)
            model = client.model(name)
            await model.complete(prompt, max_tokens=max_tokens, ignore_eos=True, temperature=0)
            ends.append(time.monotonic())

    async with AsyncExitStack() as stack:
        connections = [
            await stack.enter_async_context(lorafleet.AsyncClient(fleet.address, fleet.key))
            for _ in range(CONNECTIONS)
        ]
        await asyncio.gather(*(client_loop(connections[n % CONNECTIONS]) for n in range(clients)))
    return (len(ends) - 1 - clients) / (ends[-1] - ends[clients])


def probe(client: lorafleet.Client, workload: Workload, goes_on: Callable[[], bool]) -> list[float]:
    """Returns the seconds to the first token of requests to one adapter, sent one at a time."""
    seconds = []
    while goes_on():
        time.sleep(random.uniform(0, 2 * PROBE_GAP_S))
        name, prompt, _ = workload.request(workload.names[0])
        start = time.perf_counter()
        client.model(name).complete(prompt, max_tokens=1)
        seconds.append(time.perf_counter() - start)
    return seconds


def kill_one(fleet: Fleet, kind: str) -> None:
    for process in psutil.Process(fleet.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if kind_of(process) == kind:
                return process.kill()
    sys.exit(f"There was no {kind} to kill.")


def as_row(number: int, request: Request) -> dict[str, Any]:
    body = request._asdict() | {"ignore_eos": True, "temperature": 0}
    return {"custom_id": str(number), "url": "/v1/completions", "body": body}


def is_exact(client: lorafleet.Client, job: lorafleet.BatchJob, rows: Sequence[Request]) -> bool:
    """Whether each row has one answer, and the ledger has just the rows' tokens, by adapter."""
    expected, billed = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for name, prompt, max_tokens in rows:
        counts = {"requests": 1, "prompt_tokens": len(prompt), "output_tokens": max_tokens}
        expected.update({(name, counter): count for counter, count in counts.items()})
    for usage in client.usage():
        if usage.is_batch:
            billed.update({(usage.adapter, counter): getattr(usage, counter) for counter in counts})
    answered = sorted(int(result["custom_id"]) for result in job.results())
    return answered == list(range(len(rows))) and billed == expected


class Baseline(NamedTuple):
    """What the fleet does with no job."""

    in_any_order: float  # the best requests a second
    by_adapter: float
    first_tokens: list[float]


def measure_baseline(fleet: Fleet, workload: Workload, per_adapter: int, step_s: float) -> Baseline:
    def best_rate(requests: Iterator[Request]) -> float:
        return max(asyncio.run(interactive_rate(fleet, requests, n, step_s)) for n in CLIENTS)

    asyncio.run(interactive_rate(fleet, workload.grouped(per_adapter), CLIENTS[0], 2))  # warms up
    rates = best_rate(workload.shuffled(10**9)), best_rate(workload.grouped(per_adapter))
    with lorafleet.Client(fleet.address, fleet.key) as client:
        remaining = iter(range(NUM_IDLE_PROBES, -1, -1))
        seconds = probe(client, workload, lambda: bool(next(remaining)))
    print(
        f"No job: {rates[0]:.1f} requests/s in any order, {rates[1]:.1f} by adapter, and "
        f"{1000 * statistics.median(seconds):.1f} ms to a first token"
    )
    return Baseline(*rates, seconds)


def measure(fleet: Fleet, workload: Workload, arguments: argparse.Namespace) -> bool:
    def goes_on() -> bool:
        state = job.get()
        for kind in [k for k, at in kills.items() if state.completed_rows >= at * len(rows)]:
            kill_one(fleet, kind)
            del kills[kind]
        return not state.end_time

    rows, kills = list(workload.shuffled(arguments.rows)), {} if arguments.no_kills else {**KILL_AT}
    per_adapter = max(arguments.rows // len(workload.names), 1)
    # A shared machine's speed drifts in the minutes that a job takes, so it lies between two.
    before = measure_baseline(fleet, workload, per_adapter, arguments.step_s)
    with lorafleet.Client(fleet.address, fleet.key) as client:
        job = client.batch(as_row(*each) for each in enumerate(rows))
        busy = probe(client, workload, goes_on)
        state, exact = job.get(), is_exact(client, job, rows)
    if kills or not state.end_time:
        sys.exit("The job ended before the kills. Give it more rows.")
    after = measure_baseline(fleet, workload, per_adapter, arguments.step_s)

    seconds = (state.end_time - state.create_time).total_seconds()
    rate = len(rows) / seconds
    in_any_order = (before.in_any_order + after.in_any_order) / 2
    best = max(in_any_order, (before.by_adapter + after.by_adapter) / 2)
    idle_s, busy_s = map(statistics.median, (before.first_tokens + after.first_tokens, busy))
    print(f"The job: {len(rows):,} rows in {seconds:.1f} s, {rate:.1f} rows/s")
    print(f"  {rate / best:.2f} of the best rate, {rate / in_any_order:.2f} of that in any order")
    print(f"First token: {1000 * idle_s:.1f} ms idle, {1000 * busy_s:.1f} ms in the job")
    print(f"  {busy_s / idle_s:.2f} times as long, over {len(busy)} requests")
    print(f"Each row is answered and billed once: {'yes' if exact else 'NO'}")
    return exact


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder; by default a tiny random model")
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--adapters", type=int, default=500)
    parser.add_argument("--tokens", type=int, nargs=2, default=(32, 16), metavar=("IN", "OUT"))
    parser.add_argument("--step-s", type=float, default=8, help="of each interactive load")
    parser.add_argument("--no-kills", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = arguments.model or str(tiny_model.make_model(scratch / "tiny"))
        assets, pool = Assets(model, scratch), NO_DRAFTS | {"replicas": 2, "cpus": 1}
        config = {"bases": [{"model": model, "pools": [pool]}], "gateway": {"replicas": 2}}
        (file := scratch / "fleet.json").write_text(json.dumps(config))
        adapters = assets.adapters(LIGHT, arguments.adapters)
        with serving(scratch / "data", ["--config", str(file)]) as fleet:
            with lorafleet.Client(fleet.address, fleet.key) as client:
                names = [client.model(each.name).push(each).name for each in adapters]
            exact = measure(fleet, Workload(names, assets.token_ids, arguments.tokens), arguments)
    sys.exit(not exact)


if __name__ == "__main__":
    main()

"""Whether anything grows while a fleet serves many requests over many adapters. Exits 1 if so.

Run it from the repository's root: .venv/bin/python -m benchmarks.soak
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
from contextlib import AsyncExitStack, aclosing
from pathlib import Path

import lorafleet
from benchmarks import tiny_model
from benchmarks.fleet import Fleet, serving
from benchmarks.resource_usage import ResourceUsage, Sample
from lorafleet_store import database
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.reads import Catalog

NUM_TENANTS, NUM_CALLERS, NUM_SAMPLES = 20, 32, 20
PLATEAU = slice(4, 7)  # of the samples. By then the caches are full
END = slice(-3, None)
TOLERANCE = 0.05
# Less is no growth either. Ray logs its own state each minute, whatever the load.
FLOORS = {"MiB of memory": 2, "open files": 2, "MiB of disk": 1, "keys": 0}
POOL = {
    "slots": 32,
    "host_cache": 64 * tiny_model.ADAPTER_BYTES,
    "disk_cache": 128 * tiny_model.ADAPTER_BYTES,
}


async def add_tenants(fleet: Fleet, stack: AsyncExitStack) -> list[lorafleet.AsyncClient]:
    """Half of them have a quota, so that their requests make claims."""
    clients = []
    async with lorafleet.AsyncClient(fleet.address, fleet.key) as operator:
        for number in range(NUM_TENANTS):
            tenant = operator.tenant(f"t{number}")
            await tenant.create(quotas={"concurrent_requests": 1000} if number % 2 else None)
            key = await tenant.create_key()
            client = lorafleet.AsyncClient(fleet.address, key.secret, max_retries=0)
            clients.append(await stack.enter_async_context(client))
    return clients


async def add_adapters(count: int, redis_url: str, data_dir: Path) -> None:
    blobs, file = BlobStore(str(data_dir / "blobs")), data_dir.with_name("canonical")
    async with await database.connect(redis_url) as store:
        base = await Catalog(store).base("tiny")
        assert base
        for n in range(count):
            await tiny_model.add_adapter(store, blobs, base, f"t{n % NUM_TENANTS}", f"a{n}", file)


async def send_request(model: lorafleet.AsyncModel, rng: random.Random) -> str:
    prompt, draw = rng.choices(range(tiny_model.VOCAB_SIZE), k=rng.randint(4, 24)), rng.random()
    if draw < 0.45:
        await model.complete(prompt, max_tokens=4, ignore_eos=True)
        return "whole"
    if draw < 0.9:
        async for _ in model.stream_complete(prompt, max_tokens=4, ignore_eos=True):
            pass
        return "streamed"
    async with aclosing(model.stream_complete(prompt, max_tokens=1000, ignore_eos=True)) as parts:
        first = asyncio.ensure_future(anext(parts))
        await asyncio.wait([first], timeout=rng.uniform(0, 0.1) if draw < 0.95 else None)
        if first.cancel():
            await asyncio.wait([first])
            return "cancelled before a token"
        first.result()
        return "cancelled after one"


async def send_all(models: list[lorafleet.AsyncModel], rng: random.Random) -> Counter[str]:
    async def client_loop() -> None:
        while models:
            outcomes[await send_request(models.pop(), rng)] += 1

    outcomes: Counter[str] = Counter()
    await asyncio.gather(*(client_loop() for _ in range(NUM_CALLERS)))
    return outcomes


async def soak(fleet: Fleet, data_dir: Path, requests: int, adapters: int) -> list[Sample]:
    resources, rng = ResourceUsage(fleet.pid, data_dir), random.Random(0)
    samples, outcomes = [], Counter[str]()
    async with AsyncExitStack() as stack:
        clients = await add_tenants(fleet, stack)
        await add_adapters(adapters, resources.redis_url, data_dir)
        models = [clients[n % NUM_TENANTS].model(f"a{n}") for n in range(adapters)]
        zipf, start = [1 / (n + 1) for n in range(adapters)], time.monotonic()
        for _ in range(NUM_SAMPLES):
            outcomes += await send_all(rng.choices(models, zipf, k=requests // NUM_SAMPLES), rng)
            await asyncio.sleep(1)  # for what was cancelled to end
            samples.append(resources.read())
            print(f"{outcomes.total():,} requests in {time.monotonic() - start:.0f} s", flush=True)
    with lorafleet.Client(fleet.address, fleet.key) as operator:
        counters = operator.status().pools[0].replicas[0].counters
        called = {row.adapter for row in operator.usage()}
    print(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()))
    evictions = [
        f"{n:,} {name.replace('_', ' ')}" for name, n in counters.items() if "evic" in name
    ]
    print(f"{len(called):,} adapters were billed; {', '.join(sorted(evictions))}")
    return samples


def report(samples: list[Sample]) -> bool:
    """Print the table, and return whether nothing has grown."""
    print("| What | Unit | Start of the plateau | End | Ratio | |\n|---|---|---|---|---|---|")
    is_flat = True
    for unit, name in samples[-1]:
        values = [sample[unit, name] for sample in samples]
        start, end = statistics.median(values[PLATEAU]), statistics.median(values[END])
        has_grown = end - start > max(TOLERANCE * start, FLOORS[unit])
        is_flat &= not has_grown
        verdict = "grows" if has_grown else ""
        print(f"| {name} | {unit} | {start:,.1f} | {end:,.1f} | {end / start:.2f} | {verdict} |")
    floors = ", ".join(f"{floor} {unit}" for unit, floor in FLOORS.items())
    print(f"To grow is to gain more than {TOLERANCE:.0%}, and more than {floors}.")
    return is_flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--adapters", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny_model.make_model(Path(scratch, "tiny"))
        config, data_dir = Path(scratch, "fleet.yaml"), Path(scratch, "data")
        pool = POOL | {"cpus": 1}  # the gateway and the callers need the other
        config.write_text(json.dumps({"bases": [{"model": str(model), "pools": [pool]}]}))
        with serving(data_dir, ["--config", str(config)]) as fleet:
            samples = asyncio.run(soak(fleet, data_dir, arguments.requests, arguments.adapters))
    sys.exit(not report(samples))


if __name__ == "__main__":
    main()

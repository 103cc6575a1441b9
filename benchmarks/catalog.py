"""Whether reading the catalog costs more as it grows.

Run it from the repository's root: .venv/bin/python -m benchmarks.catalog
"""

import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from lorafleet_cluster.local.redis_server import find_redis, running_redis
from lorafleet_store import database
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.database import PageRequest
from lorafleet_store.names import Reference
from lorafleet_store.records import Content, Origin
from lorafleet_store.tenants.tenants import Tenant, Tenants

ROUNDS, PAGE = 1000, 50


@dataclass(frozen=True)
class Size:
    """The first tenant is the one that is read. Each of the others has its share of the rest."""

    tenants: int
    versions: int
    own_adapters: int
    own_versions_each: int

    def names(self) -> list[tuple[str, str]]:
        """The tenant and the adapter of each version."""
        own = [("t00000", f"a{n:05}") for n in range(self.own_adapters)] * self.own_versions_each
        others = range(self.versions - len(own))
        return own + [(f"t{1 + n % (self.tenants - 1):05}", f"a{n % 4}") for n in others]


SMALL, LARGE = Size(100, 100, 100, 1), Size(10_000, 100_000, 10_000, 3)


async def fill(store: database.Database, size: Size) -> None:
    await store.config_set("appendfsync", "no")  # only reads are timed
    for number in range(size.tenants):
        await Tenants(store).create(Tenant(name=f"t{number:05}"), "benchmark")
    for number, (tenant, name) in enumerate(size.names()):
        content = Content(tenant=tenant, base="b", digest=f"{number:064x}", size_bytes=1, rank=16)
        staged = StagedVersion(content, Origin(files={}, intake_version=1), blobs={})
        await Versions(store).add(name, staged, "benchmark")


def reads(store: database.Database, size: Size) -> dict[str, Callable[[], Awaitable[None]]]:
    """As a gateway makes them when it remembers nothing, each at a random place."""
    rng = random.Random(0)

    async def resolve() -> None:
        name = f"a{rng.randrange(size.own_adapters):05}"
        assert await Catalog(store).resolve("t00000", Reference(name))

    async def adapters() -> None:
        wanted = PageRequest(PAGE, f"a{rng.randrange(size.own_adapters - PAGE):05}")
        assert len((await Catalog(store).page("t00000", wanted)).items) == PAGE

    async def tenants() -> None:
        wanted = PageRequest(PAGE, f"t{rng.randrange(size.tenants - PAGE):05}")
        assert len((await Tenants(store).page(wanted)).items) == PAGE

    return {"Resolve a name": resolve, "A page of adapters": adapters, "A page of tenants": tenants}


async def microseconds(read: Callable[[], Awaitable[None]]) -> float:
    start = time.perf_counter()
    await read()
    return 1e6 * (time.perf_counter() - start)


async def main() -> None:
    async with AsyncExitStack() as stack:
        both = []
        for size in (SMALL, LARGE):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            url = stack.enter_context(running_redis(find_redis(), folder, folder / "redis.sock"))
            store = await stack.enter_async_context(await database.connect(url))
            await fill(store, size)
            both.append(reads(store, size))

        print("| Read | Small, µs | Large, µs | Ratio |\n|---|---|---|---|")
        for name in both[0]:
            rounds = [[await microseconds(each[name]) for each in both] for _ in range(ROUNDS)]
            small, large = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {small:,.0f} | {large:,.0f} | {large / small:.2f} |")


if __name__ == "__main__":
    asyncio.run(main())

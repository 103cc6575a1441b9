"""A real blob store, and an engine that only checks the contract's rules."""

import asyncio

import pytest

from lorafleet_deployments.replica.adapter_cache import AdapterCache, claim_cache_folder
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.records import Content

SLOTS, SIZE = 2, 100


class StrictEngine:
    limits = ReplicaLimits(SLOTS, requests=99, kv_tokens=99)

    def __init__(self):
        self.slots, self.in_use, self.violations = {}, [], []
        self.may_load, self.loading = asyncio.Event(), asyncio.Event()
        self.may_load.set()
        self.failing = set()

    def expect(self, condition, rule):
        if not condition:
            self.violations.append(rule)

    async def prepare(self, digest, file):
        return file

    async def load(self, digest, file):
        self.loading.set()
        await self.may_load.wait()
        await asyncio.sleep(0)
        if digest in self.failing:
            raise RuntimeError("cannot load")
        self.expect(digest not in self.slots and len(self.slots) < SLOTS, "a free slot")
        self.expect(file.exists(), "the file is there to load")
        self.slots[digest] = file

    async def unload(self, digest):
        await asyncio.sleep(0)
        self.expect(digest not in self.in_use, "no stream is open")
        self.expect(self.slots.pop(digest).exists(), "the file outlives the slot")


@pytest.fixture
def engine():
    engine = StrictEngine()
    yield engine
    assert engine.violations == []


@pytest.fixture
async def adapters(tmp_path):
    blobs, file, contents = BlobStore(str(tmp_path / "blobs")), tmp_path / "file", []
    for index in range(8):
        file.write_bytes(bytes([index]) * SIZE)
        digest = await blobs.put(tenant_area("t"), file)
        contents.append(Content(tenant="t", base="b", digest=digest, size_bytes=SIZE, rank=1))
    return contents


@pytest.fixture
def cache(engine, adapters, tmp_path):
    with claim_cache_folder(tmp_path / "cache") as folder:
        sizes = {"host_bytes": 3 * SIZE, "disk_bytes": 4 * SIZE}
        yield AdapterCache(
            engine, BlobStore(str(tmp_path / "blobs")), folder, **sizes, on_change=list
        )

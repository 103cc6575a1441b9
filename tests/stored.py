"""A tenant's blobs in a real folder, with a collector. Time passes by moving deadlines back."""

import hashlib
from pathlib import Path

from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.garbage_collection import BlobLeases, GarbageCollector
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.tenants.tenants import Tenants
from tests.catalog import ACTOR, add_tenant, staged


class World:
    def __init__(self, store, folder):
        self.store, self.folder, self.root = store, folder, folder / "blobs"
        self.blob_leases, self.blobs = BlobLeases(store), BlobStore(str(self.root))
        self.collector = GarbageCollector(store, self.blobs)

    @classmethod
    async def new(cls, store, folder):
        world = cls(store, folder)
        await add_tenant(store, "t")
        await ownership.confirm_ownership(store, world.blobs)
        await world.blob_leases.renew()
        return world

    async def put(self, area, text):
        (self.folder / "file").write_text(text)
        return await self.blobs.put(area, self.folder / "file")

    async def stage(self, *texts):
        sizes = {hashlib.sha256(text.encode()).hexdigest(): len(text) for text in texts}
        await self.blob_leases.reserve("t", sizes)
        for text in texts:
            await self.put(tenant_area("t"), text)
        return staged(next(iter(sizes)), sizes)

    async def push(self, name, *texts):
        return await Versions(self.store).add(name, await self.stage(*texts), ACTOR)

    async def delete(self, name):
        await Versions(self.store).delete_adapter("t", name, ACTOR)

    async def pass_time(self, seconds):
        for deadlines in ("lorafleet:garbage", "lorafleet:collecting"):
            for blob in await self.store.zrange(deadlines, 0, -1):
                await self.store.zincrby(deadlines, -seconds, blob)
        await BlobLeases(self.store).renew()
        await self.store.incrbyfloat("lorafleet:renewing", -seconds)

    async def left_after(self, seconds):
        await self.pass_time(seconds)
        await self.blob_leases.renew()
        await self.collector.collect()
        return self.left()

    def left(self):
        files = filter(Path.is_file, self.root.glob("tenants/t/*"))
        return {file.read_text(errors="replace") for file in files}

    def file_of(self, digest):
        return self.root / tenant_area("t") / digest

    async def stored_bytes(self):
        return (await Tenants(self.store).storage_usage(["t"]))[0].stored_bytes

"""A fresh fleet of one replica, with the adapters registered and none of them loaded."""

import asyncio
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.fleet import Fleet, serving
from benchmarks.resource_usage import ResourceUsage
from benchmarks.speed.assets import BASE_ID, WEIGHTS, Assets
from benchmarks.speed.server import Server
from lorafleet_cluster.bench.client import BenchClient
from lorafleet_deployments.intake.jobs import INTAKE_VERSION
from lorafleet_store import database
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.hashing import digest_of
from lorafleet_store.blobs.store import tenant_area
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.names import DEFAULT_TENANT
from lorafleet_store.records import Content, Origin


@contextmanager
def lorafleet(
    assets: Assets, adapters: Sequence[Path], pool: Mapping[str, Any]
) -> Iterator[tuple[Server, Path]]:
    """Run a fleet, and yield it as a `Server` with its data folder."""
    with fleet_of(assets, adapters, pool) as (fleet, data_dir):
        names = [folder.name for folder in adapters]
        yield Server(BenchClient(fleet.url, BASE_ID, names, fleet.key), fleet.pid), data_dir


@contextmanager
def fleet_of(
    assets: Assets, adapters: Sequence[Path], pool: Mapping[str, Any]
) -> Iterator[tuple[Fleet, Path]]:
    with tempfile.TemporaryDirectory(dir=assets.folder) as scratch:
        config, data_dir = Path(scratch, "fleet.yaml"), Path(scratch, "data")
        base = {"model": str(assets.model), "id": BASE_ID, "pools": [pool]}
        config.write_text(json.dumps({"bases": [base]}))
        with serving(data_dir, ["--config", str(config)]) as fleet:
            register(adapters, data_dir, ResourceUsage(fleet.pid, data_dir).redis_url)
            yield fleet, data_dir


def register(adapters: Sequence[Path], data_dir: Path, redis_url: str) -> None:
    """Add the adapters to the default tenant's catalog."""
    staged = {folder.name: _stage(folder, data_dir) for folder in adapters}
    asyncio.run(_register(staged, redis_url))


def _stage(folder: Path, data_dir: Path) -> StagedVersion:
    """Store an adapter as intake would, but faster. A hard link saves copying gigabytes."""
    file = folder / WEIGHTS
    digest, size = digest_of(file), file.stat().st_size
    rank = json.loads((folder / "adapter_config.json").read_text())["r"]
    blob = data_dir / "blobs" / tenant_area(DEFAULT_TENANT) / digest
    blob.parent.mkdir(parents=True, exist_ok=True)
    blob.hardlink_to(file)
    content = Content(
        tenant=DEFAULT_TENANT, base=BASE_ID, digest=digest, size_bytes=size, rank=rank
    )
    return StagedVersion(content, Origin(files={}, intake_version=INTAKE_VERSION), {digest: size})


async def _register(staged: Mapping[str, StagedVersion], redis_url: str) -> None:
    async with await database.connect(redis_url) as store:
        for name, each in staged.items():
            await BlobLeases(store).reserve(DEFAULT_TENANT, [each.content.digest])
            await Versions(store).add(name, each, "benchmark")

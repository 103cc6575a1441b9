"""Intake: turns a push into a stored version, or into a reason for refusing it."""

import asyncio
import tempfile
from dataclasses import dataclass
from pathlib import Path

from adapter_store import database
from adapter_store.blobs import BASES, tenant_area, upload_area
from adapter_store.capabilities import Capabilities, why_none
from adapter_store.catalog import Catalog
from adapter_store.records import Base, Content, Origin, Push, Version
from deployments.intake.job import INTAKE_VERSION, TIME_LIMIT_S, Job, convert
from deployments.settings import Storage
from lorafleet.errors import AdapterRefusedError, LorafleetError

JOBS_AT_ONCE = 2  # each is a process that may use a core and gigabytes


@dataclass(frozen=True)
class PushOrder:
    tenant: str
    name: str
    base: Base
    pools: dict[str, Capabilities]  # the base's, by name
    upload_id: str
    files: dict[str, str]  # checked path -> digest in the upload's area
    uri: str | None


class Intake:
    async def __init__(self, storage: Storage) -> None:  # type: ignore[misc]
        self._catalog = Catalog(await database.connect(storage.redis_url))
        self._blobs = storage.open_blobs()
        self._turn = asyncio.Semaphore(JOBS_AT_ONCE)

    async def push(self, order: PushOrder) -> Version:
        """Runs to its end, and records how it ended, even if the caller goes away."""
        return await asyncio.shield(self._run(order))

    async def _run(self, order: PushOrder) -> Version:
        ending = Push(name=order.name, state="failed", error="Intake failed. Push it again.")
        try:
            # Should this process die, the state expires rather than saying "running" for a day.
            running = Push(name=order.name, state="running")
            await self._catalog.note_push(order.tenant, running, keep_s=2 * TIME_LIMIT_S)
            async with self._turn:
                with tempfile.TemporaryDirectory(prefix="lorafleet-intake-") as scratch:
                    version = await self._take_in(order, Path(scratch))
            ending = Push(name=order.name, state="succeeded", version=version.number)
            return version
        except LorafleetError as error:
            ending = Push(name=order.name, state="failed", error=str(error))
            raise
        finally:
            await self._blobs.delete(upload_area(order.upload_id), order.files.values())
            await self._catalog.note_push(order.tenant, ending)

    async def _take_in(self, order: PushOrder, scratch: Path) -> Version:
        job = await self._lay_out(order, scratch)
        result = await convert(job)
        content = Content(
            tenant=order.tenant,
            base=order.base.id,
            digest="",  # known once it is stored, and a refused adapter is never stored
            size_bytes=job.output.stat().st_size,
            rank=result.rank,
            features=result.features,
        )
        if reasons := why_none(order.pools, content):
            raise AdapterRefusedError(
                f"No pool of {content.base} can serve this adapter, until the fleet's operator "
                f"changes one. {reasons}"
            )

        area = tenant_area(order.tenant)
        content = content.model_copy(update={"digest": await self._blobs.put(area, job.output)})
        originals = {path: await self._blobs.put(area, job.folder / path) for path in result.files}
        origin = Origin(files=originals, intake_version=INTAKE_VERSION, uri=result.uri)
        return await self._catalog.add_version(order.name, content, origin, result.warnings)

    async def _lay_out(self, order: PushOrder, scratch: Path) -> Job:
        job = Job(
            tenant=order.tenant,
            base=order.base,
            base_tokenizer=scratch / "tokenizer.json",
            folder=scratch / "pushed",
            uri=order.uri,
            output=scratch / "canonical.safetensors",
        )
        job.folder.mkdir()
        await self._blobs.fetch(BASES, order.base.text.tokenizer, job.base_tokenizer)
        for path, digest in order.files.items():
            (job.folder / path).parent.mkdir(parents=True, exist_ok=True)
            await self._blobs.fetch(upload_area(order.upload_id), digest, job.folder / path)
        return job

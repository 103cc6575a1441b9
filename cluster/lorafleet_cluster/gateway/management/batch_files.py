"""Receives batch jobs' input files, and streams any file back."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from datetime import UTC, datetime, timedelta

from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet.types import MAX_FILE_BYTES
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.batches.rows import FileCheck, read_rows
from lorafleet_cluster.gateway.management.pull import CHUNK_BYTES
from lorafleet_cluster.gateway.management.upload import (
    DECLARE_EVERY_BYTES,
    MAX_UPLOADS,
    MAX_UPLOADS_PER_TENANT,
    at_min_rate,
)
from lorafleet_cluster.gateway.time_slicing import TimeSlicer
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_store.batches.files import Files
from lorafleet_store.batches.index import new_id
from lorafleet_store.batches.records import File, InputSummary
from lorafleet_store.batches.segments import Segments
from lorafleet_store.blobs.disk import scratch_folder, translate_disk_full
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.spooling import write_and_hash
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.catalog.storage_quota import StorageQuota, StorageReservation
from lorafleet_store.database import Database

REMEDY = "Send it over a faster link, or split it into smaller files."


class FileTransfers:
    def __init__(
        self, database: Database, blobs: BlobStore, blob_leases: BlobLeases, slicer: TimeSlicer
    ) -> None:
        self._files = Files(database)
        self._storage_quota = StorageQuota(database)
        self._blobs = blobs
        self._blob_leases = blob_leases
        self._segments = Segments(blobs, blob_leases)
        self._slicer = slicer
        self._uploads = FairSemaphore(MAX_UPLOADS, MAX_UPLOADS_PER_TENANT)

    async def upload(
        self,
        caller: Caller,
        filename: str,
        chunks: AsyncIterator[bytes],
        lifetime: Callable[[], timedelta],
    ) -> File:
        """Spools a file on this gateway's disk, checks it, and stores it within the quota."""
        grant, tenant = caller.grant, caller.grant.tenant
        await self._files.check_room(tenant)
        async with (
            self._uploads.acquire(caller.share),
            self._storage_quota.reserve(tenant, name="") as reservation,
        ):
            with translate_disk_full("the upload"), scratch_folder() as scratch:
                with caller.cancel_on_revoke():
                    content = self._within_limits(chunks, reservation)
                    digest = await write_and_hash(content, spool := scratch / "file")
                    kept_for, check = lifetime(), FileCheck()
                    rows = map(check.add, read_rows(spool))
                    await self._slicer.exhaust(Share(tenant, is_background=True), rows)
                summary = check.summary().model_dump_json().encode()
                async with self._segments.writing(tenant) as writer:
                    await writer.adopt(spool, digest)
                    file = File(
                        id=new_id("file-"),
                        tenant=tenant,
                        key_id=grant.id,
                        created=(now := datetime.now(UTC)),
                        expires=now + kept_for,
                        filename=filename,
                        purpose="batch",
                        size_bytes=spool.stat().st_size,
                    )
                    await writer.put_compressed(summary)
                    await self._files.add(file, digest, writer.sizes, grant.actor)
        return file

    async def summary(self, file: File) -> InputSummary | None:
        """Returns what an upload found in a file. A file of results has no summary."""
        if not (digest := await self._files.summary_digest(file)):
            return None
        stored = await self._segments.read_compressed(file.tenant, digest)
        return InputSummary.model_validate_json(stored)

    async def download(self, file: File) -> AsyncGenerator[bytes, None]:
        """Yields a file's bytes. Its blobs stay meanwhile, even if it is deleted."""
        if not (parts := await self._files.parts(file.tenant, file.id)):
            raise NotFoundError(f"The file {file.id} has just been deleted.")
        with self._blob_leases.lease(file.tenant, parts):
            for digest in parts:
                async for chunk in self._blobs.stream(tenant_area(file.tenant), digest):
                    for start in range(0, len(chunk), CHUNK_BYTES):
                        yield bytes(chunk[start : start + CHUNK_BYTES])

    async def _within_limits(
        self, chunks: AsyncIterator[bytes], reservation: StorageReservation | None
    ) -> AsyncIterator[bytes]:
        """Passes an upload on, and holds it to the limits and the quota as it grows."""
        size = reserved = 0
        async for chunk in at_min_rate(chunks, REMEDY):
            if (size := size + len(chunk)) > MAX_FILE_BYTES:
                raise InvalidRequestError(
                    f"The file is over {MAX_FILE_BYTES >> 20} MiB. Split it.", param="file"
                )
            if reservation and size - reserved >= DECLARE_EVERY_BYTES:
                await self._storage_quota.settle(reservation, reserved := size)
            yield chunk
        if reservation:
            await self._storage_quota.settle(reservation, size)

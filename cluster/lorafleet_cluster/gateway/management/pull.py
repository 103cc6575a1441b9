"""Streams a version as files, which intake writes in the format that was asked for."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ray.serve.handle import DeploymentHandle

from lorafleet.errors import InvalidRequestError
from lorafleet.types import PullFormat
from lorafleet_cluster.gateway.access.resolver import ModelResolver
from lorafleet_cluster.ray_compat import await_or_cancel
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.store import BlobStore, new_upload_area, tenant_area
from lorafleet_store.records import Version

CHUNK_BYTES = 1 << 20


class AdapterPuller:
    """Reads versions out of the blob store as files."""

    def __init__(
        self,
        resolver: ModelResolver,
        blobs: BlobStore,
        blob_leases: BlobLeases,
        intake: DeploymentHandle[Any],
    ) -> None:
        self._resolver = resolver
        self._blobs = blobs
        self._blob_leases = blob_leases
        self._intake: Any = intake
        self._semaphore = FairSemaphore(total=4, per_tenant=2)

    async def pull(
        self, share: Share, name: str, format: PullFormat
    ) -> AsyncGenerator[tuple[str, bytes], None]:
        """Yields each file's path with each of its chunks. The version's blobs stay meanwhile."""
        version = await self._resolver.version(share.tenant, name)
        with self._blob_leases.lease(share.tenant, version.blobs):
            async with self._files(share, version, format) as (area, files):
                for path, digest in files.items():
                    async for chunk in self._chunks(share, area, digest):
                        for start in range(0, len(chunk), CHUNK_BYTES):
                            yield path, bytes(chunk[start : start + CHUNK_BYTES])

    async def _chunks(self, share: Share, area: str, digest: str) -> AsyncIterator[memoryview]:
        """Reads a blob's chunks, each of which is hashed in a thread.

        The semaphore is held for one chunk at a time, so a slow client holds up nobody.
        """
        chunks = self._blobs.stream(area, digest)
        while True:
            async with self._semaphore.acquire(share):
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk

    @asynccontextmanager
    async def _files(
        self, share: Share, version: Version, format: PullFormat
    ) -> AsyncIterator[tuple[str, dict[str, str]]]:
        """Yields an area of the blob store, and each path's digest there.

        For any format but the original files, intake exports them to an area of their own.
        """
        if format == "original":
            origin = version.origin
            if not origin.files:
                made = f"is a merge ({origin.recipe})" if origin.recipe else "came from memory"
                raise InvalidRequestError(
                    f"{version.label} {made}, so it has no original files. Choose another format."
                )
            yield tenant_area(version.content.tenant), version.origin.files
            return
        base = await self._resolver.base(version.content.base)
        area = new_upload_area()
        with self._blob_leases.lease_upload(area):
            files = await await_or_cancel(
                self._intake.export.remote(share, version, base, format, area)
            )
            try:
                yield area, files
            finally:
                await self._blobs.discard(area, files.values())

"""Streams a version as files, which intake writes in the format that was asked for."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ray.serve.handle import DeploymentHandle

from lorafleet.errors import InvalidRequestError
from lorafleet.types import PullFormat
from lorafleet_cluster.gateway.lookup.directory import Directory
from lorafleet_cluster.ray_internals import result_of
from lorafleet_deployments.sharing.shares import Share
from lorafleet_deployments.sharing.turns import Turns
from lorafleet_store.blobs import Blobs, new_upload_area, tenant_area
from lorafleet_store.garbage import Garbage
from lorafleet_store.records import Version

CHUNK_BYTES = 1 << 20


class Pulls:
    def __init__(
        self, directory: Directory, blobs: Blobs, garbage: Garbage, intake: DeploymentHandle[Any]
    ) -> None:
        self._directory = directory
        self._blobs = blobs
        self._garbage = garbage
        self._intake: Any = intake
        self._turns = Turns(in_all=4, for_each=2)

    async def pull(
        self, share: Share, name: str, format: PullFormat
    ) -> AsyncGenerator[tuple[str, bytes], None]:
        version = await self._directory.version(share.tenant, name)
        with self._garbage.holding(share.tenant, version.blobs):
            async with self._files(share, version, format) as (area, files):
                for path, digest in files.items():
                    async for chunk in self._chunks(share, area, digest):
                        for start in range(0, len(chunk), CHUNK_BYTES):
                            yield path, bytes(chunk[start : start + CHUNK_BYTES])

    async def _chunks(self, share: Share, area: str, digest: str) -> AsyncIterator[memoryview]:
        """Each is hashed in a thread. A turn is for one, so that a slow reader holds none."""
        chunks = self._blobs.stream(area, digest)
        while True:
            async with self._turns.take(share):
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk

    @asynccontextmanager
    async def _files(
        self, share: Share, version: Version, format: PullFormat
    ) -> AsyncIterator[tuple[str, dict[str, str]]]:
        """An area of the blob store, and each path's digest there."""
        if format == "original":
            if not version.origin.files:
                raise InvalidRequestError(
                    f"{version.label} is a merge ({version.origin.recipe}), so it has no original "
                    "files. Choose another format."
                )
            yield tenant_area(version.content.tenant), version.origin.files
            return
        base = await self._directory.base(version.content.base)
        area = new_upload_area()
        with self._garbage.holding_upload(area):
            files = await result_of(self._intake.export.remote(share, version, base, format, area))
            try:
                yield area, files
            finally:
                await self._blobs.discard(area, files.values())

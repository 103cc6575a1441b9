"""Batch jobs' files. A file's content is its parts, which are counted blobs of its tenant.

tenant:T:files:ID    hash: beside its record, `parts` and an input's `summary`

Both map digests to bytes. A summary is a blob too, since it may hold megabytes of names.
"""

import json
from collections.abc import Callable, Mapping
from datetime import datetime

from lorafleet.errors import QuotaExceededError
from lorafleet_store import audit
from lorafleet_store.batches.index import Index
from lorafleet_store.batches.records import File
from lorafleet_store.blobs.garbage_collection import add_references, lease_for_commit
from lorafleet_store.database import Database, Page, PageRequest, tenant_key, transaction
from lorafleet_store.tenants.tenants import Tenants

MAX_FILES = 10_000  # of a tenant, since Redis holds their records

FILES = Index("files", File)


class Files:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, tenant: str, file_id: str) -> File | None:
        return await FILES.get(self._database, tenant, file_id)

    async def page(
        self, tenant: str, wanted: PageRequest, is_shown: Callable[[File], bool], oldest_first: bool
    ) -> Page[File]:
        return await FILES.page(self._database, tenant, wanted, is_shown, oldest_first)

    async def parts(self, tenant: str, file_id: str) -> dict[str, int]:
        """Returns the digests and sizes of a file's blobs. A file that is gone has none."""
        return await self._sizes(tenant, file_id, "parts")

    async def summary_digest(self, file: File) -> str | None:
        """Returns the digest of an input file's `InputSummary`."""
        return next(iter(await self._sizes(file.tenant, file.id, "summary")), None)

    async def check_room(self, tenant: str) -> None:
        """Refuses a tenant that may have no more files."""
        if await self._database.zcard(FILES.key(tenant)) >= MAX_FILES:
            raise QuotaExceededError(
                f"This tenant has {MAX_FILES:,} files, which is the limit. Delete some."
            )

    async def add(self, file: File, digest: str, summary: Mapping[str, int], actor: str) -> None:
        """Commits an input file, whose one part and whose summary are stored."""

        async def add(pipe: Database) -> None:
            await Tenants(pipe).require(file.tenant)
            await lease_for_commit(pipe, file.tenant, [digest, *summary])
            pipe.multi()
            write_file(pipe, file, {digest: file.size_bytes})
            pipe.hset(FILES.key(file.tenant, file.id), "summary", json.dumps(summary))
            add_references(pipe, file.tenant, summary, +1)
            detail = f"{file.size_bytes:,} bytes"
            audit.append_event(pipe, file.tenant, actor, "file.upload", file.id, detail)

        await transaction(self._database, add, tenant_key(file.tenant))

    async def delete(self, tenant: str, file_id: str, actor: str | None) -> None:
        """Deletes a file, if it is there. With no actor it has expired, which is not audited."""

        async def delete(pipe: Database) -> None:
            held = await Files(pipe)._sizes(tenant, file_id, "parts", "summary")
            pipe.multi()
            FILES.remove(pipe, tenant, file_id)
            add_references(pipe, tenant, held, -1)
            if held and actor:
                audit.append_event(pipe, tenant, actor, "file.delete", file_id)

        await transaction(self._database, delete, FILES.key(tenant, file_id))

    async def delete_all(self, tenant: str) -> None:
        for file_id in await FILES.ids(self._database, tenant):
            await self.delete(tenant, file_id, None)

    async def expire(self, now: datetime) -> None:
        """Deletes the files that have expired."""
        while due := await FILES.due(self._database, now):
            for tenant, file_id in due:
                await self.delete(tenant, file_id, None)

    async def blobs(self, tenant: str) -> set[str]:
        """Returns the digests of all that the tenant's files refer to."""
        ids = await FILES.ids(self._database, tenant)
        return {d for each in ids for d in await self._sizes(tenant, each, "parts", "summary")}

    async def _sizes(self, tenant: str, file_id: str, *fields: str) -> dict[str, int]:
        stored = filter(None, await self._database.hmget(FILES.key(tenant, file_id), fields))
        return {digest: size for each in stored for digest, size in json.loads(each).items()}


def write_file(pipe: Database, file: File, parts: Mapping[str, int]) -> None:
    """Queues a new file, with a reference to each of its parts."""
    FILES.write(pipe, file, file.expires)
    pipe.hset(FILES.key(file.tenant, file.id), "parts", json.dumps(parts))
    add_references(pipe, file.tenant, parts, +1)

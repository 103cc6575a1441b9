"""A job's first task: sorts its rows by adapter and then by prompt, and stores them in chunks.

So each adapter is loaded about once, and rows with a common prefix run together. SQLite sorts on
disk, which keeps memory the same for any file.
"""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from lorafleet_cluster.gateway.batches.rows import ReadRow, Row, read_rows
from lorafleet_cluster.gateway.time_slicing import TimeSlicer
from lorafleet_deployments.fairness.policy import Share
from lorafleet_store.batches.jobs import Batches, JobId
from lorafleet_store.batches.records import Batch, Chunk
from lorafleet_store.batches.segments import Segments
from lorafleet_store.blobs.disk import (
    FreeSpaceError,
    check_free_space,
    scratch_folder,
    translate_disk_full,
)
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.names import quoted

CHUNK_ROWS, CHUNK_BYTES = 256, 1 << 20  # a chunk ends once it reaches either
SORTED_PREFIX_BYTES = 32 << 10
DISK_PER_BYTE = 4  # the file, its rows, and their prompts in the table and in its index

SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE rows (line INTEGER PRIMARY KEY, custom_id, body, error, models, prompt);
CREATE INDEX by_id ON rows (custom_id);
CREATE INDEX in_order ON rows (models, prompt);
"""


class ChunkRows(BaseModel):
    """A chunk's blob: its rows, with all that is needed to run them."""

    rows: list[Row] = []
    splits: dict[str, str] = {}  # as in `FixedVersions`


@dataclass(frozen=True)
class RowSorter:
    batches: Batches
    blobs: BlobStore
    segments: Segments
    slicer: TimeSlicer

    async def sort(self, batch: Batch) -> None:
        """Makes a task of each chunk of a job's rows."""
        tenant, chunks = batch.tenant, []
        splits = from_json(await self.segments.read_compressed(tenant, batch.models_digest))
        with translate_disk_full("sorting a job"), scratch_folder() as scratch:
            await self.blobs.fetch(tenant_area(tenant), batch.input_digest, file := scratch / "in")
            check_free_space(scratch, (DISK_PER_BYTE - 1) * file.stat().st_size)
            with closing(RowTable(scratch / "rows", batch.endpoint)) as table:
                await self.slicer.exhaust(
                    Share(tenant, is_background=True), map(table.add, read_rows(file))
                )
                async with self.segments.writing(tenant) as writer:
                    for chunk in table.chunks(splits):
                        digest = await writer.put_compressed(chunk.model_dump_json().encode())
                        chunks.append(Chunk(digest=digest, num_rows=len(chunk.rows)))
                    await self.batches.start(JobId(tenant, batch.id), chunks, writer.sizes)


class RowTable:
    """A job's rows in a temporary database, which keeps them in order as they are added."""

    def __init__(self, file: Path, endpoint: str) -> None:
        self._database = sqlite3.connect(file)
        self._database.executescript(SCHEMA)
        self._endpoint = endpoint

    def add(self, read: ReadRow | None) -> None:
        if read is None:
            return
        row, url, models, prompt = read
        if error := row.error or self._why_refused(row, url):
            row, models, prompt = Row(row.line, row.custom_id, error=error), (), b""
        values = (*row, to_json(models), prompt[:SORTED_PREFIX_BYTES])
        try:
            self._database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", values)
        except sqlite3.OperationalError as failure:
            if failure.sqlite_errorcode == sqlite3.SQLITE_FULL:
                raise FreeSpaceError from None
            raise

    def chunks(self, splits: Mapping[str, str]) -> Iterator[ChunkRows]:
        """Yields the rows in order, each chunk with the splits that it names."""
        chunk, size = ChunkRows(), 0
        query = "SELECT line, custom_id, body, error, models FROM rows ORDER BY models, prompt"
        for *fields, models in self._database.execute(query):
            chunk.rows.append(row := Row(*fields))
            chunk.splits |= {name: splits[name] for name in from_json(models) if name in splits}
            size += len(row.body)
            if len(chunk.rows) == CHUNK_ROWS or size >= CHUNK_BYTES:
                yield chunk
                chunk, size = ChunkRows(), 0
        if chunk.rows:
            yield chunk

    def close(self) -> None:
        self._database.close()

    def _why_refused(self, row: Row, url: str) -> str:
        if url not in ("", self._endpoint):
            return f"The row is for {quoted(url)}, and the job is for {self._endpoint}."
        query = "SELECT line FROM rows WHERE custom_id = ? LIMIT 1"
        if first := self._database.execute(query, [row.custom_id]).fetchone():
            return f"Line {first[0]:,} has this custom_id too. Give each row its own."
        return ""

"""Runs one chunk of a job, and commits its results as they come."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

import redis

from lorafleet.errors import UnavailableError
from lorafleet_cluster.gateway.batches.answering import RowAnswerer, RowResult, Usage, unsent_row
from lorafleet_cluster.gateway.batches.rows import Row
from lorafleet_store.batches.jobs import Batches, JobId, Results, Role
from lorafleet_store.batches.records import Batch
from lorafleet_store.batches.segments import Segments

logger = logging.getLogger(__name__)

TICK_S = 1
# Each commit adds a part to the job's output, so the older the job, the rarer its commits.
COMMIT_SHARE_OF_AGE, MAX_COMMIT_PERIOD_S = 0.02, 60
COMMIT_BYTES = 4 << 20
CANCEL_AGAIN_S = 1  # redis-py can swallow a cancellation

STOP_MESSAGES = {
    "cancelled": "The job was cancelled before this row was answered.",
    "expired": "The job's completion window closed before this row was answered.",
    "failed": "The job failed before this row was answered.",
}


class ChunkRun:
    """The rows of a chunk that have no committed result, by their places in it."""

    def __init__(
        self, batches: Batches, segments: Segments, batch: Batch, task: int, rows: Mapping[int, Row]
    ) -> None:
        self._batches = batches
        self._segments = segments
        self._batch = batch
        self._job, self._task = JobId(batch.tenant, batch.id), task
        self._rows = dict(rows)
        self._running: dict[int, asyncio.Task[RowResult]] = {}
        self._results: dict[int, RowResult] = {}
        self._last_commit = time.monotonic()

    @property
    def is_answering(self) -> bool:
        """Whether any of its rows has yet to end. If none has, it only has results to commit."""
        return not all(task.done() for task in self._running.values())

    async def run(self, answerer: RowAnswerer, leave: asyncio.Future[None]) -> None:
        """Runs the rows until all are committed, or `leave` is done.

        It also ends if its job is deleted, or another gateway turns out to have the chunk.
        """
        try:
            if not self._batch.stopped:
                self._running = {place: answerer.start(row) for place, row in self._rows.items()}
            answered = asyncio.gather(*self._running.values(), return_exceptions=True)
            while True:
                ends: list[asyncio.Future[Any]] = [answered, leave]
                await asyncio.wait(ends, timeout=TICK_S, return_when=asyncio.FIRST_COMPLETED)
                try:
                    if not await self._tick(is_leaving=leave.done()):
                        return
                except (redis.RedisError, UnavailableError) as error:
                    logger.warning("Could not store answers of %s yet: %s", self._job.id, error)
                    if leave.done():
                        return
                    await asyncio.sleep(TICK_S)
        finally:
            await cancel_all(self._running.values())

    async def _tick(self, is_leaving: bool) -> bool:
        """Follows the job's state, and commits what is due. Returns whether to go on."""
        if not (batch := await self._batches.get(self._job)) or batch.ended:
            return False
        if is_leaving or batch.stop_reason:
            await cancel_all(self._running.values())
        for place in [place for place, task in self._running.items() if task.done()]:
            if not (task := self._running.pop(place)).cancelled():
                self._results[place] = task.result()
        if reason := batch.stop_reason:
            for place in self._rows.keys() - self._results.keys():
                row = self._rows[place]
                error = ("invalid_row", row.error) if row.error else None
                self._results[place] = unsent_row(
                    row, *error or (f"batch_{reason}", STOP_MESSAGES[reason])
                )
        if self._results and self._is_commit_due() and not await self._commit():
            return False
        if is_leaving:
            await self._batches.release(self._job, self._task)
        # A row that was cancelled from below has no result, and runs again once the lease lapses.
        return bool(self._running)

    def _is_commit_due(self) -> bool:
        age_s = (datetime.now(UTC) - self._batch.created).total_seconds()
        period_s = min(COMMIT_SHARE_OF_AGE * age_s, MAX_COMMIT_PERIOD_S)
        return (
            not self._running
            or time.monotonic() - self._last_commit >= period_s
            or sum(len(result.line) for result in self._results.values()) >= COMMIT_BYTES
        )

    async def _commit(self) -> bool:
        lines: dict[Role, list[str]] = {"output": [], "error": []}
        usage: Usage = defaultdict(Counter)
        totals = Counter[str]()
        for _, result in sorted(self._results.items()):
            lines["error" if result.is_failed else "output"].append(result.line)
            totals.update(result.counts)
            for key, counts in result.usage.items():
                usage[key].update(counts)
        async with self._segments.writing(self._job.tenant) as writer:
            blobs: dict[Role, dict[str, int]] = {}
            for role in filter(lines.get, lines):
                digest = await writer.put("".join(lines[role]).encode())
                blobs[role] = {digest: writer.sizes[digest]}
            results = Results(list(self._results), totals, blobs, usage)
            is_accepted = await self._batches.commit(self._job, self._task, results)
        for place in self._results:
            del self._rows[place]
        self._results, self._last_commit = {}, time.monotonic()
        return is_accepted


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancels tasks, and waits until they have ended."""
    while unfinished := [task for task in tasks if task.cancel()]:
        await asyncio.wait(unfinished, timeout=CANCEL_AGAIN_S)

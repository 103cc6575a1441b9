"""Claims jobs' tasks for this gateway. Every gateway has a runner, and they share each job."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

import redis

from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet_cluster.gateway.batches.answering import BackgroundLane, RowAnswerer
from lorafleet_cluster.gateway.batches.chunk_run import ChunkRun, cancel_all
from lorafleet_cluster.gateway.batches.sorting import ChunkRows, RowSorter
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_store.batches.files import Files
from lorafleet_store.batches.jobs import SORTING, Batches, JobId
from lorafleet_store.batches.records import Batch
from lorafleet_store.batches.segments import Segments
from lorafleet_store.blobs.disk import StorageError
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import Database

logger = logging.getLogger(__name__)

POLL_S = 1
CLOSE_TIMEOUT_S = 5
# Of tasks that are waiting for room. Each holds a chunk's rows in memory.
MAX_WAITING, MAX_WAITING_PER_TENANT = 64, 4
FIRST_TASK_ROOM = 4  # times as many, for a tenant with none. Others' may wait for hours
MAX_SORTING = 2  # each takes a few times its file's size on disk


@dataclass
class _Claim:
    """A task that this gateway is doing."""

    job: JobId
    task: int
    leave: asyncio.Future[None] = field(default_factory=asyncio.Future)
    answerer: RowAnswerer | None = None  # once a chunk's rows have been started
    run: ChunkRun | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for room or for the store, so that its job needs no other task here."""
        if self.answerer is None or self.run is None:
            return True
        return bool(self.answerer.waiting) or not self.run.is_answering

    def give_up(self) -> None:
        if not self.leave.done():
            self.leave.set_result(None)


class BatchRunner:
    def __init__(self, database: Database, blobs: BlobStore, lane: BackgroundLane) -> None:
        self._batches, self._files = Batches(database), Files(database)
        self.endpoints = tuple(lane.endpoints)
        self.segments = Segments(blobs, lane.blob_leases)
        self._sorter = RowSorter(self._batches, blobs, self.segments, lane.pipeline.slicer)
        self._sorting = asyncio.Semaphore(MAX_SORTING)
        self._lane = lane
        self._claims: dict[asyncio.Task[None], _Claim] = {}
        self._last_claimed: dict[JobId, float] = {}
        self._wake = asyncio.Event()
        self._is_closed = False

    def wake(self) -> None:
        """Looks for tasks now, rather than at the next poll."""
        self._wake.set()

    async def run_forever(self) -> None:
        try:
            while True:
                self._wake.clear()
                with suppress(redis.RedisError):
                    await self._claim_tasks()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), POLL_S)
        finally:
            await cancel_all(self._claims)

    async def renew_forever(self) -> None:
        """Keeps the leases on this gateway's tasks, and gives up those of suspended tenants."""
        while True:
            await asyncio.sleep(POLL_S)
            self._lane.resize_windows()
            with suppress(redis.RedisError):
                for claim in list(self._claims.values()):
                    if not claim.leave.done():
                        await self._batches.renew(claim.job, claim.task)
                    if claim.answerer and not await self._is_active(claim.job):
                        claim.give_up()

    async def expire_forever(self) -> None:
        while True:
            await asyncio.sleep(POLL_S)
            with suppress(redis.RedisError):
                await self._batches.expire(datetime.now(UTC))
                await self._files.expire(datetime.now(UTC))

    async def close(self) -> None:
        """Commits the results so far, and hands this gateway's tasks to the others."""
        self._is_closed = True
        for running, claim in self._claims.items():
            claim.give_up()
            if claim.task == SORTING:
                running.cancel()
        if self._claims:
            await asyncio.wait(self._claims, timeout=CLOSE_TIMEOUT_S)
        await cancel_all(self._claims)

    async def _claim_tasks(self) -> None:
        """Claims a task of each job that has none waiting here, as far as the limits allow."""
        jobs = await self._batches.open_jobs()
        self._last_claimed = {job: self._last_claimed.get(job, 0) for job in jobs}
        for job in sorted(jobs, key=self._last_claimed.__getitem__):
            is_stopped = jobs[job]  # its rows need no room, and its tenant may be suspended
            if not self._has_room(job, is_stopped):
                continue
            if not (is_stopped or await self._is_active(job)):
                continue
            if (task := await self._batches.claim(job)) is None:
                continue
            # A tenant sorts one job at a time here, so that tenants take turns.
            sorting = {claim.job.tenant for claim in self._claims.values() if claim.task == SORTING}
            if self._is_closed or (task == SORTING and job.tenant in sorting):
                await self._batches.release(job, task)
            # A lease lapses here too while Redis is away.
            elif all((each.job, each.task) != (job, task) for each in self._claims.values()):
                self._last_claimed[job] = time.monotonic()
                claim = _Claim(job, task)
                self._claims[running := asyncio.create_task(self._do(claim))] = claim
                running.add_done_callback(self._on_done)

    def _has_room(self, job: JobId, is_stopped: bool) -> bool:
        waiting = [claim.job for claim in self._claims.values() if claim.is_waiting]
        if self._is_closed or job in waiting:
            return False
        of_tenant = Counter(each.tenant for each in waiting)[job.tenant]
        spare = 2 if is_stopped else 1  # so that jobs which wait for a pool hold up no cancellation
        most = spare * MAX_WAITING * (1 if of_tenant else FIRST_TASK_ROOM)
        return len(waiting) < most and of_tenant < spare * MAX_WAITING_PER_TENANT

    async def _is_active(self, job: JobId) -> bool:
        return (await self._lane.pipeline.resolver.tenant(job.tenant)).state == "active"

    def _on_done(self, running: asyncio.Task[None]) -> None:
        del self._claims[running]
        self.wake()

    async def _do(self, claim: _Claim) -> None:
        """Does a task. After an outage its lease lapses, and any gateway tries it again."""
        job = claim.job
        try:
            with sanitize_errors():
                if not (batch := await self._batches.get(job)):
                    return
                if claim.task == SORTING:
                    await self._sort(job, batch)
                else:
                    await self._run_chunk(claim, batch)
        except UnavailableError as error:
            logger.warning("A task of %s will be tried again: %s", job.id, error)
            await asyncio.sleep(POLL_S)  # or the job's other tasks would each fail in a rush
        except LorafleetError as error:
            logger.error("%s has failed: %s", job.id, error)
            with suppress(redis.RedisError):
                await self._batches.abandon(job, str(error))

    async def _sort(self, job: JobId, batch: Batch) -> None:
        """Sorts even a job that is stopped, so that its errors can list its rows."""
        try:
            async with self._sorting:
                await self._sorter.sort(batch)
        except StorageError as error:
            if not batch.stopped:
                raise
            await self._batches.abandon(job, str(error))  # or it might never end

    async def _run_chunk(self, claim: _Claim, batch: Batch) -> None:
        if not (chunk := await self._batches.chunk(claim.job, claim.task)):
            return
        stored = await self.segments.read_compressed(batch.tenant, chunk.digest)
        content = ChunkRows.model_validate_json(stored)
        weight = (await self._lane.pipeline.resolver.tenant(batch.tenant)).weight
        answerer = RowAnswerer(self._lane, batch, weight, content.splits, self.wake)
        if not batch.stopped:
            claim.answerer = answerer
        rows = {place: content.rows[place] for place in chunk.remaining}
        claim.run = ChunkRun(self._batches, self.segments, batch, claim.task, rows)
        await claim.run.run(answerer, claim.leave)

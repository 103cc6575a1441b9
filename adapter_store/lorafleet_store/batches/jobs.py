"""A batch job's life. Each change is one transaction, so any gateway may die at any step.

A job's work is a set of tasks: first `SORTING`, and then its chunks. A lease on a task only keeps
two gateways from doing the same work. What makes each row count once is `commit`, which stores
results, marks their rows and bills them together, and refuses a row that is marked already.

batches:open                  sorted set: `TENANT ID` -> 1 if it is stopped, or else 0
tenant:T:batches:open         sorted set of ids, for the limit
tenant:T:batches:ID:tasks     sorted set: task -> when its lease lapses. Unclaimed, its own number
tenant:T:batches:ID:chunks    hash: task -> Chunk
tenant:T:batches:ID:ROLE      hash: digest -> bytes, of the blobs that it refers to. See `ROLES`
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from lorafleet.errors import QuotaExceededError
from lorafleet_store import audit
from lorafleet_store.batches.files import write_file
from lorafleet_store.batches.index import Index, new_id
from lorafleet_store.batches.records import MAX_LIFETIME, Batch, Chunk, File, StopReason
from lorafleet_store.blobs.garbage_collection import add_references, lease_for_commit
from lorafleet_store.database import (
    NOW,
    Database,
    Page,
    PageRequest,
    redis_key,
    tenant_key,
    transaction,
)
from lorafleet_store.tenants.tenants import Tenants
from lorafleet_store.tenants.usage import UsageCounts, UsageKey, add_usage

LEASE_S = 10
MAX_OPEN_BATCHES, MAX_BATCHES = 100, 10_000  # of a tenant
SORTING = 0  # the first task. Chunks are numbered from 1

BATCHES = Index("batches", Batch)
OPEN = redis_key("batches", "open")

# `inputs` are its file, its versions and its chunks. The other two become files at its end.
Role = Literal["inputs", "output", "error"]
ROLES: tuple[Role, ...] = ("inputs", "output", "error")

CLAIM = f"""{NOW}
local task = redis.call('ZRANGE', KEYS[1], 0, now, 'BYSCORE', 'LIMIT', 0, 1)[1]
if task then redis.call('ZADD', KEYS[1], now + ARGV[1], task) end
return task
"""
RENEW = f"{NOW} redis.call('ZADD', KEYS[1], 'XX', now + ARGV[1], ARGV[2])"


class JobId(NamedTuple):
    tenant: str
    id: str

    def key(self, *parts: str) -> str:
        return BATCHES.key(self.tenant, self.id, *parts)


@dataclass(frozen=True)
class Results:
    """The results of some of a chunk's rows, whose blobs are stored."""

    rows: Sequence[int]  # their places in the chunk
    counts: Mapping[str, int]  # what they add to the job's own, by the names of its fields
    blobs: Mapping[Role, Mapping[str, int]]
    usage: Mapping[UsageKey, UsageCounts]


class Batches:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, job: JobId) -> Batch | None:
        return await BATCHES.get(self._database, *job)

    async def page(
        self, tenant: str, wanted: PageRequest, is_shown: Callable[[Batch], bool]
    ) -> Page[Batch]:
        return await BATCHES.page(self._database, tenant, wanted, is_shown)

    async def open_jobs(self) -> dict[JobId, bool]:
        """Returns every job that has not ended, with whether it is stopped."""
        found = await self._database.zrange(OPEN, 0, -1, withscores=True)
        return {JobId(*entry.split()): bool(is_stopped) for entry, is_stopped in found}

    async def chunk(self, job: JobId, task: int) -> Chunk | None:
        stored = await self._database.hget(job.key("chunks"), task)
        return Chunk.model_validate_json(stored) if stored else None

    async def blobs(self, tenant: str) -> set[str]:
        """Returns the digests of all that the tenant's open jobs refer to."""
        ids = await self._database.zrange(_open_key(tenant), 0, -1)
        held = [await self._held(JobId(tenant, each), role) for each in ids for role in ROLES]
        return {digest for sizes in held for digest in sizes}

    # What its tenant does.

    async def create(self, batch: Batch, inputs: Mapping[str, int], actor: str) -> None:
        """Starts a job, which keeps the blobs in `inputs` until it ends."""
        job = JobId(batch.tenant, batch.id)

        async def create(pipe: Database) -> None:
            await Tenants(pipe).require(job.tenant)
            if await pipe.zcard(_open_key(job.tenant)) >= MAX_OPEN_BATCHES:
                raise QuotaExceededError(
                    f"This tenant has {MAX_OPEN_BATCHES} batch jobs under way, which is the "
                    "limit. Try again when some have ended."
                )
            if quota := await _passed_quota(pipe, job.tenant, more=0):
                raise QuotaExceededError(
                    f"This tenant is past its {quota}, so a job's answers would have no room. "
                    "Delete files or versions first.",
                    quota="stored_bytes",
                )
            await lease_for_commit(pipe, job.tenant, inputs)
            pipe.multi()
            _write(pipe, batch)
            _hold(pipe, job, "inputs", inputs)
            pipe.zadd(job.key("tasks"), {SORTING: SORTING})
            detail = f"{batch.total_rows:,} rows of {batch.input_file_id}"
            audit.append_event(pipe, job.tenant, actor, "batch.create", job.id, detail)

        await transaction(self._database, create, tenant_key(job.tenant), _open_key(job.tenant))
        await self._forget_oldest(job.tenant)

    async def stop(
        self, job: JobId, reason: StopReason, error: str = "", actor: str | None = None
    ) -> Batch | None:
        """Has a job's remaining rows fail without running. Returns the job, if there is one."""

        async def stop(pipe: Database) -> Batch | None:
            before = await Batches(pipe).get(job)
            pipe.multi()
            if not before or (after := before.stop(reason, error)) is before:
                return before
            _write(pipe, after)
            if actor:
                audit.append_event(pipe, job.tenant, actor, "batch.cancel", job.id)
            return after

        return await transaction(self._database, stop, job.key())

    async def delete(self, job: JobId) -> None:
        """Deletes a job in any state. The files of one that has ended stay."""

        async def delete(pipe: Database) -> None:
            held = {role: await Batches(pipe)._held(job, role) for role in ROLES}
            pipe.multi()
            _close(pipe, job, held)
            BATCHES.remove(pipe, *job)

        await transaction(self._database, delete, job.key())

    async def delete_all(self, tenant: str) -> None:
        for batch_id in await BATCHES.ids(self._database, tenant):
            await self.delete(JobId(tenant, batch_id))

    # What gateways do.

    async def claim(self, job: JobId) -> int | None:
        """Leases the job's first task that no gateway is doing, if it has one."""
        task = await self._database.eval(CLAIM, 1, job.key("tasks"), LEASE_S)
        return None if task is None else int(task)

    async def renew(self, job: JobId, task: int) -> None:
        await self._database.eval(RENEW, 1, job.key("tasks"), LEASE_S, task)

    async def release(self, job: JobId, task: int) -> None:
        """Lets any gateway claim a task at once."""
        await self._database.zadd(job.key("tasks"), {task: task}, xx=True)

    async def start(self, job: JobId, chunks: Sequence[Chunk], sizes: Mapping[str, int]) -> None:
        """Ends the task of sorting, and makes a task of each chunk. `sizes` has their blobs."""

        async def start(pipe: Database) -> None:
            batch = await Batches(pipe).get(job)
            if not batch or batch.started or batch.ended:
                pipe.multi()
                return
            await lease_for_commit(pipe, job.tenant, sizes)
            pipe.multi()
            _write(pipe, batch.model_copy(update={"started": datetime.now(UTC)}))
            _hold(pipe, job, "inputs", sizes)
            numbered = {task: chunk.model_dump_json() for task, chunk in enumerate(chunks, 1)}
            pipe.hset(job.key("chunks"), mapping=numbered)
            pipe.zadd(job.key("tasks"), {task: task for task in numbered})
            pipe.zrem(job.key("tasks"), SORTING)

        await transaction(self._database, start, job.key())

    async def commit(self, job: JobId, task: int, results: Results) -> bool:
        """Adds rows' results to a job and bills them, or does neither if any is there already.

        A job that has taken its tenant past `stored_bytes` keeps these results, and stops.
        """
        rows = sum(1 << row for row in results.rows)
        sizes = {d: size for each in results.blobs.values() for d, size in each.items()}

        async def commit(pipe: Database) -> bool:
            batch, chunk = await Batches(pipe).get(job), await Batches(pipe).chunk(job, task)
            if not batch or not chunk or chunk.done & rows:
                pipe.multi()
                return False
            chunk = chunk.model_copy(update={"done": chunk.done | rows})
            counts = {name: getattr(batch, name) + more for name, more in results.counts.items()}
            batch = batch.model_copy(update=counts)
            is_last = batch.completed_rows + batch.failed_rows == batch.total_rows
            if not is_last and (
                quota := await _passed_quota(pipe, job.tenant, sum(sizes.values()))
            ):
                batch = batch.stop(
                    "failed",
                    f"Its answers took this tenant past its {quota}. Delete files or versions, "
                    "and then send the remaining rows again.",
                )
            held = {role: await Batches(pipe)._held(job, role) for role in ROLES if is_last}
            await lease_for_commit(pipe, job.tenant, sizes)
            pipe.multi()
            add_usage(pipe, results.usage)
            for role, blobs in results.blobs.items():
                _hold(pipe, job, role, blobs)
            if is_last:
                _end(pipe, batch, {r: {**held[r], **results.blobs.get(r, {})} for r in ROLES})
                return True
            _write(pipe, batch)
            pipe.hset(job.key("chunks"), task, chunk.model_dump_json())
            if not chunk.remaining:
                pipe.zrem(job.key("tasks"), task)
            return True

        return await transaction(self._database, commit, job.key())

    async def abandon(self, job: JobId, error: str) -> None:
        """Ends a job whose remaining rows cannot be read. The results so far become its files.

        It has failed even if it was stopped before, since those rows are in neither file.
        """

        async def abandon(pipe: Database) -> None:
            batch = await Batches(pipe).get(job)
            held = {role: await Batches(pipe)._held(job, role) for role in ROLES}
            pipe.multi()
            if batch and not batch.ended:
                failure = {"stop_reason": "failed", "error": error}
                _end(pipe, batch.stop("failed").model_copy(update=failure), held)

        await transaction(self._database, abandon, job.key())

    async def expire(self, now: datetime) -> None:
        """Stops the jobs whose windows have closed, and forgets those that ended long ago."""
        while due := await BATCHES.due(self._database, now):
            for job in map(JobId._make, due):
                batch = await self.stop(job, "expired")
                if not batch or (batch.ended and batch.ended + MAX_LIFETIME <= now):
                    await self.delete(job)

    async def _held(self, job: JobId, role: Role) -> dict[str, int]:
        return {d: int(size) for d, size in (await self._database.hgetall(job.key(role))).items()}

    async def _forget_oldest(self, tenant: str) -> None:
        """Deletes the records of ended jobs beyond the newest `MAX_BATCHES`."""
        for batch_id in await self._database.zrange(BATCHES.key(tenant), 0, -MAX_BATCHES - 1):
            if (batch := await self.get(job := JobId(tenant, batch_id))) and batch.ended:
                await self.delete(job)


def _open_key(tenant: str) -> str:
    return BATCHES.key(tenant, "open")


def _write(pipe: Database, batch: Batch) -> None:
    """Queues the record of a job that has not ended."""
    BATCHES.write(pipe, batch, None if batch.stopped else batch.expires)
    pipe.zadd(OPEN, {f"{batch.tenant} {batch.id}": int(bool(batch.stopped))})
    pipe.zadd(_open_key(batch.tenant), {batch.id: 0})


def _hold(pipe: Database, job: JobId, role: Role, sizes: Mapping[str, int]) -> None:
    if sizes:
        pipe.hset(job.key(role), mapping=sizes)
        add_references(pipe, job.tenant, sizes, +1)


def _end(pipe: Database, batch: Batch, held: Mapping[Role, Mapping[str, int]]) -> None:
    """Queues a job's end: its results become files, and it lets go of its blobs."""
    now, file_ids = datetime.now(UTC), {}
    for role in ("output", "error"):
        if parts := held[role]:
            file = File(
                id=new_id("file-"),
                tenant=batch.tenant,
                key_id=batch.key_id,
                expires=now + batch.output_lifetime,
                filename=f"{batch.id}_{role}.jsonl",
                purpose="batch_output",
                size_bytes=sum(parts.values()),
            )
            write_file(pipe, file, parts)
            file_ids[f"{role}_file_id"] = file.id
    _close(pipe, JobId(batch.tenant, batch.id), held)
    BATCHES.write(pipe, batch.model_copy(update={"ended": now, **file_ids}), now + MAX_LIFETIME)


def _close(pipe: Database, job: JobId, held: Mapping[Role, Mapping[str, int]]) -> None:
    for sizes in held.values():
        add_references(pipe, job.tenant, sizes, -1)
    pipe.unlink(*map(job.key, ("tasks", "chunks", *ROLES)))
    pipe.zrem(OPEN, " ".join(job))
    pipe.zrem(_open_key(job.tenant), job.id)


async def _passed_quota(database: Database, name: str, more: int) -> str | None:
    """Describes a tenant's storage quota, if `more` bytes would leave the tenant past it."""
    tenant = await Tenants(database).get(name)
    if not tenant or (quota := tenant.quotas.stored_bytes) is None:
        return None
    stored = int(await database.get(tenant_key(name, "stored_bytes")) or 0)
    return f"quota `stored_bytes` of {quota:,}" if stored + more > quota else None

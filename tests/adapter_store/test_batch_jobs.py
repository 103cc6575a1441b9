"""Random lives of batch jobs in a real Redis, against a model of their rows, bills and blobs."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count
from random import Random

import pytest

from lorafleet_store.archive.usage import UsageArchive
from lorafleet_store.batches.files import Files
from lorafleet_store.batches.index import new_id
from lorafleet_store.batches.jobs import SORTING, Batches, JobId, Results
from lorafleet_store.batches.records import Batch, Chunk, File
from lorafleet_store.blobs.garbage_collection import REFERENCES, BlobLeases
from lorafleet_store.database import PageRequest, iter_pages
from lorafleet_store.tenants.tenants import Tenants
from lorafleet_store.tenants.usage import UsageKey
from tests.catalog import ACTOR, add_tenant

NUM_STEPS, CHUNK_ROWS = 150, 3
ACCOUNT = UsageKey("2027-01-01T00", "t", "b", "", 0, is_batch=True)


@dataclass
class Job:
    """What a job should be."""

    id: JobId
    num_chunks: int
    inputs: set[str]
    is_sorted: bool = False
    stop_reason: str | None = None
    has_ended: bool = False
    is_deleted: bool = False
    done: dict[tuple[int, int], str] = field(default_factory=dict)  # (task, row) -> role
    parts: dict[str, set[str]] = field(default_factory=lambda: {"output": set(), "error": set()})

    @property
    def is_open(self):
        return not (self.has_ended or self.is_deleted)

    @property
    def tasks(self):
        if not self.is_sorted:
            return {SORTING}
        done = Counter(task for task, _ in self.done)
        return {task for task in range(1, self.num_chunks + 1) if done[task] < CHUNK_ROWS}


class Model:
    """Each step changes the store and the model. Any may come late, as a stale gateway's would."""

    def __init__(self, store, random):
        self.store, self.random = store, random
        self.batches, self.files = Batches(store), Files(store)
        self.jobs, self.parts_of_files, self.sizes = [], {}, {}
        self.num_billed, self.numbers = 0, count()

    async def new_blob(self, digest=None):
        digest = digest or f"blob-{next(self.numbers)}"
        await BlobLeases(self.store).reserve("t", [digest])
        return {digest: self.sizes.setdefault(digest, self.random.randrange(1, 1000))}

    async def create(self):
        """Jobs and files share their blobs, as repeats of a file do."""
        now, num_chunks = datetime.now(UTC), self.random.randint(1, 2)
        ((digest, size),) = (await self.new_blob(self.random.choice("xy"))).items()
        owned = {"tenant": "t", "key_id": "k", "expires": now + timedelta(hours=1)}
        file = File(id=new_id("file-"), filename="", purpose="batch", size_bytes=size, **owned)
        await self.files.add(file, digest, await self.new_blob(f"summary-{digest}"), ACTOR)
        self.parts_of_files[file.id] = {digest}
        batch = Batch(
            id=new_id("batch_"),
            adapter=None,
            endpoint="",
            completion_window="1h",
            metadata={},
            output_lifetime=timedelta(hours=1),
            input_file_id=file.id,
            input_digest=digest,
            models_digest="",
            total_rows=num_chunks * CHUNK_ROWS,
            **owned,
        )
        await self.batches.create(batch, {digest: size}, ACTOR)
        self.jobs.append(Job(JobId("t", batch.id), num_chunks, {digest}))

    async def start(self, job):
        sizes = {}
        for number in range(job.num_chunks):
            sizes |= await self.new_blob(f"chunk-{number}")
        chunks = [Chunk(digest=digest, num_rows=CHUNK_ROWS) for digest in sizes]
        await asyncio.gather(*(self.batches.start(job.id, chunks, sizes) for _ in range(2)))
        if job.is_open:
            job.is_sorted = True
            job.inputs |= sizes.keys()

    async def commit(self, job):
        """Two gateways commit results at once, which may overlap each other and earlier ones."""
        commits = [await self.new_results(job) for _ in range(2)]
        outcomes = await asyncio.gather(*(self.batches.commit(job.id, *c[:2]) for c in commits))
        for is_accepted in (True, False):  # a refusal may be for the other's sake
            for (_, results, roles), outcome in zip(commits, outcomes, strict=True):
                if outcome == is_accepted:
                    is_new = job.done.keys().isdisjoint(roles)
                    assert is_accepted == (job.is_open and job.is_sorted and is_new)
                    if is_accepted:
                        await self.record(job, results, roles)

    async def new_results(self, job):
        task = self.random.randint(1, job.num_chunks)
        rows = self.random.sample(range(CHUNK_ROWS), self.random.randint(1, CHUNK_ROWS))
        roles = {(task, row): self.random.choice(["output", "error"]) for row in rows}
        tally = Counter(roles.values())
        counts = {"completed_rows": tally["output"], "failed_rows": tally["error"]}
        blobs = {role: await self.new_blob() for role in tally}
        usage = {ACCOUNT: Counter(requests=tally["output"])} if tally["output"] else {}
        return task, Results(rows, counts, blobs, usage), roles

    async def record(self, job, results, roles):
        job.done |= roles
        self.num_billed += results.counts["completed_rows"]
        for role, blobs in results.blobs.items():
            job.parts[role] |= blobs.keys()
        if not job.tasks:
            await self.end(job)

    async def end(self, job):
        job.has_ended, batch = True, await self.batches.get(job.id)
        for role, parts in job.parts.items():
            file_id = getattr(batch, f"{role}_file_id")
            assert bool(file_id) == bool(parts)
            if parts:
                self.parts_of_files[file_id] = parts

    async def cancel(self, job):
        await self.batches.stop(job.id, "cancelled")
        if job.is_open:
            job.stop_reason = job.stop_reason or "cancelled"

    async def abandon(self, job):
        await self.batches.abandon(job.id, "Its rows are lost.")
        if job.is_open:
            job.stop_reason = "failed"
            await self.end(job)

    async def delete(self, job):
        await self.batches.delete(job.id)
        job.is_deleted = True

    async def renew_and_release(self, job):
        await self.batches.renew(job.id, task := self.random.randint(SORTING, job.num_chunks))
        await self.batches.release(job.id, task)

    async def delete_file(self, _):
        if self.parts_of_files:
            file_id = self.random.choice(list(self.parts_of_files))
            await asyncio.gather(*(self.files.delete("t", file_id, ACTOR) for _ in range(2)))
            del self.parts_of_files[file_id]

    async def expire(self, _):
        days = self.random.choice([1, 31])
        await self.batches.expire(later := datetime.now(UTC) + timedelta(days=days))
        await self.files.expire(later)
        self.parts_of_files.clear()
        for job in self.jobs:
            if job.is_open:
                job.stop_reason = job.stop_reason or "expired"
            job.is_deleted |= job.has_ended and days > 30

    async def step(self):
        if sum(job.is_open for job in self.jobs) < 2:
            return await self.create()
        rare = [self.cancel, self.abandon, self.delete, self.delete_file, self.expire]
        steps = [*rare, *[self.start, self.renew_and_release] * 4, *[self.commit] * 20]
        jobs = [job for job in self.jobs if job.is_open] + self.jobs[-4:]
        return await self.random.choice(steps)(self.random.choice(jobs))

    async def check(self):
        open_jobs = [job for job in self.jobs if job.is_open]
        assert await self.batches.open_jobs() == {j.id: bool(j.stop_reason) for j in open_jobs}
        for job in self.jobs[-6:]:
            await self.check_job(job)

        files = (await self.files.page("t", PageRequest(1000), lambda _: True, False)).items
        assert {file.id: file.size_bytes for file in files} == {
            file_id: sum(map(self.sizes.get, parts))
            for file_id, parts in self.parts_of_files.items()
        }
        held = [each for job in open_jobs for each in (job.inputs, *job.parts.values())]
        references = Counter(d for each in (*held, *self.parts_of_files.values()) for d in each)
        for file in files:
            if file.purpose == "batch":
                references.update(f"summary-{digest}" for digest in self.parts_of_files[file.id])
        assert await self.files.blobs("t") | await self.batches.blobs("t") == references.keys()
        expected = {f"t/{digest}": str(number) for digest, number in references.items()}
        assert await self.store.hgetall(REFERENCES) == expected
        (usage,) = await Tenants(self.store).storage_usage(["t"])
        assert usage.stored_bytes == sum(map(self.sizes.get, references))

        ledger = iter_pages(partial(UsageArchive(self.store, None).page, None, None, None))
        assert sum([counts["requests"] async for _, counts in ledger]) == self.num_billed

    async def check_job(self, job):
        batch, tally = await self.batches.get(job.id), Counter(job.done.values())
        tasks = set(map(int, await self.store.zrange(job.id.key("tasks"), 0, -1)))
        assert tasks == (job.tasks if job.is_open else set())
        assert (batch is None) == job.is_deleted
        if batch:
            assert (batch.completed_rows, batch.failed_rows) == (tally["output"], tally["error"])
            assert (batch.stop_reason, bool(batch.ended)) == (job.stop_reason, job.has_ended)
            if batch.ended and batch.status != "failed":
                assert tally.total() == batch.total_rows


@pytest.mark.parametrize("seed", range(4))
async def test_counts_bills_and_references_stay_exact(store, seed):
    await add_tenant(store, "t")
    model = Model(store, Random(seed))
    for _ in range(NUM_STEPS):
        await model.step()
        await model.check()
    assert any(job.has_ended and not job.tasks for job in model.jobs)

    await model.batches.delete_all("t")
    await model.files.delete_all("t")
    assert await store.keys("*batches*") + await store.keys("*files*") == []
    assert not await store.hgetall(REFERENCES)

import asyncio
import itertools
from contextlib import aclosing
from dataclasses import replace

import pytest

from lorafleet_deployments.protocol import EngineOutput, EngineRequest, SamplingParams, Token
from lorafleet_deployments.replica.adapter_cache import AdapterCache
from lorafleet_deployments.replica.reporting import LoadTracker
from lorafleet_deployments.replica.requests import BatchStats, Coalescer, RequestRunner
from lorafleet_deployments.runtime.tracing import Tracing
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.records import Content


class EndlessEngine:
    """Has room for one request, to which it gives one token and never another."""

    limits = ReplicaLimits(1, requests=1, kv_tokens=99)
    unload = None

    def __init__(self):
        self.started, self.running = asyncio.Queue(), set()

    async def generate(self, request):
        self.started.put_nowait(request.id)
        self.running.add(request.id)
        try:
            yield EngineOutput((Token(7),))
            await asyncio.Event().wait()
        finally:
            self.running.remove(request.id)


@pytest.fixture
def engine():
    return EndlessEngine()


@pytest.fixture
def runner(engine, tmp_path):
    blobs, sizes = BlobStore(str(tmp_path)), {"host_bytes": 1, "disk_bytes": 1}
    cache = AdapterCache(engine, blobs, tmp_path, **sizes, on_change=list)
    return RequestRunner("r1", engine, cache, LoadTracker(list), Tracing("replica", "r1"), "int4")


async def ask(runner, request_id):
    request = EngineRequest(request_id, "tenant", digest=None, prompt=(5,), max_tokens=9)
    return [each async for each in runner.generate(request, None, "gateway")]


async def test_an_abort_gives_its_place_to_the_next_request(runner, engine):
    async with asyncio.TaskGroup() as tasks:
        first, second = (tasks.create_task(ask(runner, name)) for name in "ab")
        assert await engine.started.get() == "a"
        assert engine.started.empty()
        runner.abort("a")
        assert await engine.started.get() == "b"
        runner.abort("b")
    assert (first.cancelled(), second.cancelled()) == (True, True)


async def test_closing_a_stream_takes_it_out_of_the_engine_and_frees_its_place(runner, engine):
    for name in "ab":
        request = EngineRequest(name, "tenant", digest=None, prompt=(5,), max_tokens=9)
        async with aclosing(runner.generate(request, None, "gateway")) as outputs:
            async with asyncio.timeout(30):
                await anext(outputs)
            assert engine.running == {name}
        assert engine.running == set()
    assert runner.counters()["pauses"] == 0


async def test_replies_name_the_replica_and_its_quantization(runner):
    request = EngineRequest("a", "tenant", digest=None, prompt=(5,), max_tokens=9)
    async with aclosing(runner.generate(request, None, "gateway")) as outputs:
        reply = await anext(outputs)
    assert (reply.replica, reply.quantization) == ("r1", "int4")


async def test_an_abort_may_overtake_its_request(runner, engine):
    runner.abort("a")
    with pytest.raises(asyncio.CancelledError):
        await ask(runner, "a")
    assert engine.started.empty()


class CountingEngine:
    """Each answer counts up from 0, and gets a token whenever the test takes a step."""

    def __init__(self, limits):
        self.limits, self.running, self.requests = limits, {}, []

    async def prepare(self, digest, file):
        return file

    async def load(self, digest, prepared):
        pass

    async def unload(self, digest):
        assert digest not in [request.digest for request in self.running]

    async def generate(self, request):
        self.requests.append(request)
        steps = self.running[request] = asyncio.Semaphore(0)
        try:
            for token in range(len(request.generated), request.max_tokens):
                await steps.acquire()
                yield EngineOutput(
                    (Token(token),), "length" if token + 1 == request.max_tokens else None
                )
        finally:
            del self.running[request]

    async def step(self):
        for steps in self.running.values():
            steps.release()
        await asyncio.sleep(0.001)

    async def until_running(self, *ids):
        async with asyncio.timeout(30):
            while sorted(request.id for request in self.running) != sorted(ids):  # noqa: ASYNC110
                await asyncio.sleep(0.001)


@pytest.mark.parametrize(
    ("slots", "places", "host_bytes", "disk_bytes"),
    [(9, 2, 9, 9), (2, 9, 9, 9), (9, 9, 2, 9), (9, 9, 9, 2)],
    ids=["places", "slots", "host", "disk"],
)
@pytest.mark.parametrize("is_a_job", [False, True])
async def test_the_youngest_request_is_preempted_and_resumes_where_it_was(
    tmp_path, slots, places, host_bytes, disk_bytes, is_a_job, monkeypatch
):
    monkeypatch.setattr("lorafleet_deployments.replica.allocator.GRACE_S", 0.01)
    monkeypatch.setattr("lorafleet_deployments.replica.allocator.HOT_S", 0)
    engine, blobs = (
        CountingEngine(ReplicaLimits(slots, places, 99)),
        BlobStore(str(tmp_path / "blobs")),
    )
    sizes = {"host_bytes": host_bytes, "disk_bytes": disk_bytes}
    cache = AdapterCache(engine, blobs, tmp_path, **sizes, on_change=list)
    runner = RequestRunner("r1", engine, cache, LoadTracker(list), Tracing("replica", "r1"), "int4")

    async def count(name, tenant, max_tokens):
        (file := tmp_path / "file").write_text(name[0])
        digest = await blobs.put(tenant_area(tenant), file)
        content = Content(tenant=tenant, base="b", digest=digest, size_bytes=1, rank=1)
        request = EngineRequest(
            name, tenant, digest, (5,), max_tokens, SamplingParams(prompt_logprobs=0)
        )
        request = replace(request, is_background=is_a_job and name != "quiet")
        outputs = [each async for each in runner.generate(request, content, "gateway")]
        return [token.id for each in outputs for token in each.output.tokens]

    async with asyncio.TaskGroup() as tasks:
        old = tasks.create_task(count("old", "flood", 9))
        await engine.until_running("old")
        young = tasks.create_task(count("young", "flood", 9))
        await engine.until_running("old", "young")
        await engine.step()
        quiet = tasks.create_task(count("quiet", "flood" if is_a_job else "quiet", 1))
        await engine.until_running("old", "quiet")
        await engine.step()
        await engine.until_running("old", "young")
        while engine.running:
            await engine.step()
    assert (old.result(), young.result(), quiet.result()) == ([*range(9)], [*range(9)], [0])
    resumed = engine.requests[-1]
    assert (resumed.generated, resumed.sampling.prompt_logprobs) == ((0,), None)
    assert runner.counters()["pauses"] == (0 if is_a_job else 1)
    assert is_a_job is (cache.scores.score(resumed.digest) == 0)


PROMPT = (Token(8), Token(9, -1.0))


@pytest.mark.parametrize(
    ("num_streams", "sizes"), [(1, [1] * 8), (18, [1, 2, 2, 2, 1]), (9999, [1, 4, 3])]
)
def test_a_busy_replica_sends_fewer_and_longer_messages(num_streams, sizes):
    every_48_ms = itertools.count(0, 0.048)
    coalescer, outputs = Coalescer(clock=lambda: next(every_48_ms)), []
    for step in range(8):
        output = EngineOutput(
            (Token(step),), "length" if step == 7 else None, () if step else PROMPT
        )
        if due := coalescer.add(output, num_streams):
            outputs.append(due)
    assert [len(output.tokens) for output in outputs] == sizes
    assert [token.id for output in outputs for token in output.tokens] == list(range(8))
    assert [output.prompt for output in outputs] == [PROMPT] + [()] * (len(sizes) - 1)
    assert [output.finish_reason for output in outputs] == [None] * (len(sizes) - 1) + ["length"]


def test_an_unhurried_answer_is_one_message_with_all_that_its_first_output_had():
    coalescer = Coalescer(clock=lambda: 0, is_unhurried=True)
    assert coalescer.add(EngineOutput((Token(0),), None, PROMPT, cached_tokens=16), 1) is None
    whole = coalescer.add(EngineOutput((Token(1),), "stop"), 1)
    assert whole == EngineOutput((Token(0), Token(1)), "stop", PROMPT, cached_tokens=16)


def test_answers_and_distinct_adapters_are_summed_over_the_time_that_they_run():
    now = 0
    batches = BatchStats(lambda: now)
    now += 5
    with batches.track("a"):
        now += 1
        with batches.track("a"), batches.track("b"), batches.track(None):
            now += 2
            assert batches.counters() == {"busy_ms": 3000, "request_ms": 9000, "adapter_ms": 5000}
        now += 1
    now += 5
    assert batches.counters() == {"busy_ms": 4000, "request_ms": 10_000, "adapter_ms": 6000}

"""A request's way through a replica: a slot for its adapter, a place in the engine, and tokens."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from lorafleet.errors import LorafleetError
from lorafleet_deployments.coalescing import coalesced
from lorafleet_deployments.engines.contract import Engine, Output, Request
from lorafleet_deployments.observing import logs
from lorafleet_deployments.observing.batches import Batches
from lorafleet_deployments.observing.timings import Laps, Stage
from lorafleet_deployments.observing.tracing import Tracing
from lorafleet_deployments.reporting.workload import Workload
from lorafleet_deployments.residency.holds import Holder, Holds, pausable
from lorafleet_deployments.residency.ledger import ARRIVING, Ledger, Standing
from lorafleet_deployments.residency.tiers import Residency
from lorafleet_deployments.sharing.shares import LEAST_RUN
from lorafleet_store.placement import Tier
from lorafleet_store.records import Content
from lorafleet_store.work import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reply:
    replica: str  # may differ from the one asked for, if that has just gone
    tier: Tier | None  # where the adapter was found
    output: Output
    seconds: dict[Stage, float]  # so far


@dataclass
class _Answer:
    request: Request
    laps: Laps = field(default_factory=Laps)
    tier: Tier | None = None
    generated: list[int] = field(default_factory=list)  # on this replica
    standing: Standing = ARRIVING
    is_done: bool = False


class Answering:
    def __init__(
        self,
        replica_id: str,
        engine: Engine[Any],
        residency: Residency,
        workload: Workload,
        tracing: Tracing,
    ) -> None:
        self._batches = Batches()
        self._replica_id = replica_id
        self._engine = engine
        self._residency = residency
        self._workload = workload
        self._tracing = tracing
        places = Ledger.of_places(engine.limits.requests)
        self._places = Holds(places, on_idle=places.forget)
        self._num_pauses = 0
        self._tasks: dict[str, asyncio.Task[Any] | None] = {}  # by request
        self._aborted: TTLCache[str, bool] = TTLCache(maxsize=10_000, ttl=60)

    async def replies(
        self, request: Request, content: Content | None, gateway: str
    ) -> AsyncGenerator[Reply, None]:
        """An abort or a pause cancels the reader's task, which so must await nothing else."""
        task, answer = Task(request.digest, request.num_given), _Answer(request)
        with (
            self._traced(request, answer.laps),
            self._abortable(request.id),
            self._workload.counting(gateway, task) as advance,
        ):
            try:
                async with aclosing(self._outputs(answer, content)) as outputs:
                    async for output in coalesced(outputs, self._tasks.__len__):
                        advance(len(output.tokens))
                        seconds = dict(answer.laps.seconds)
                        yield Reply(self._replica_id, answer.tier, output, seconds)
            finally:
                if answer.generated:
                    held_s = answer.laps.seconds["prefill"] + answer.laps.seconds["decode"]
                    self._residency.stopwatch.record("hold", held_s)

    def abort(self, request_id: str) -> None:
        if task := self._tasks.get(request_id):
            task.cancel()
        else:
            self._aborted[request_id] = True  # it may have overtaken its request

    def counters(self) -> dict[str, int]:
        return self._batches.counters() | {"pauses": self._num_pauses}

    async def _outputs(
        self, answer: _Answer, content: Content | None
    ) -> AsyncGenerator[Output, None]:
        """Waits for a slot and then for a place, and again whenever it has had to give one up."""
        request, laps = answer.request, answer.laps
        while not answer.is_done:
            async with (
                self._pausable(answer) as holder,
                self._residency.hold(content, laps, holder) if content else nullcontext() as tier,
            ):
                answer.tier = answer.tier or tier
                while not answer.is_done:
                    async with (
                        self._pausable(answer) as holder,
                        self._places.hold(request.id, 1, holder),
                        aclosing(self._run(answer)) as outputs,
                    ):
                        async for output in outputs:
                            yield output

    @asynccontextmanager
    async def _pausable(self, answer: _Answer) -> AsyncIterator[Holder]:
        num_before = len(answer.generated)
        async with pausable(answer.request.share, answer.standing) as holder:
            yield holder
        if not answer.is_done:
            answer.standing = answer.standing.after_pause(len(answer.generated) - num_before)
            self._num_pauses += 1

    async def _run(self, answer: _Answer) -> AsyncGenerator[Output, None]:
        """One unbroken stay in the engine."""
        laps, generated, stopwatch = answer.laps, answer.generated, self._residency.stopwatch
        request = answer.request.after(generated)
        settles_at = len(generated) + LEAST_RUN
        laps.end("queued")
        try:
            with self._batches.including(request.digest):
                async with aclosing(self._engine.generate(request)) as outputs:
                    async for output in outputs:
                        laps.end("decode" if generated else "prefill")
                        if not generated:
                            stopwatch.record("prefill", laps.seconds["prefill"], request.num_given)
                        if request.digest and 0 < settles_at - len(generated) <= len(output.tokens):
                            self._residency.settle(request.digest)
                        generated += (token.id for token in output.tokens)
                        answer.is_done = output.finish_reason is not None
                        yield output
        finally:
            laps.end("decode" if generated else "prefill")

    @contextmanager
    def _traced(self, request: Request, laps: Laps) -> Iterator[None]:
        callers_id = request.id.partition("-")[0]  # the rest tells its answers and attempts apart
        with (
            self._tracing.staged_span("answer", request.traceparent, laps) as span,
            logs.about_request(callers_id, span),
        ):
            span.set_attribute("lorafleet.answer_id", request.id)
            try:
                yield
            except Exception as error:
                if not isinstance(error, LorafleetError):  # its frames do not reach the gateway
                    logger.error("Internal error %s\n%s", callers_id, logs.frames_of(error))
                raise

    @contextmanager
    def _abortable(self, request_id: str) -> Iterator[None]:
        if request_id in self._aborted:
            raise asyncio.CancelledError
        self._tasks[request_id] = asyncio.current_task()
        try:
            yield
        finally:
            del self._tasks[request_id]

"""A request's path through a replica: an adapter slot, a place in the batch, and the engine."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from cachetools import TTLCache

from lorafleet.errors import LorafleetError
from lorafleet_deployments.fairness.policy import MIN_RUN_TOKENS
from lorafleet_deployments.protocol import Engine, EngineOutput, EngineRequest, Token
from lorafleet_deployments.replica.adapter_cache import AdapterCache
from lorafleet_deployments.replica.allocator import (
    NO_BACKOFF,
    Allocator,
    AsyncAllocator,
    Backoff,
    Requester,
    preemptible,
)
from lorafleet_deployments.replica.reporting import LoadTracker
from lorafleet_deployments.runtime import logs
from lorafleet_deployments.runtime.tracing import Stage, StageTimer, Tracing
from lorafleet_store.fleet.load import RequestProgress
from lorafleet_store.fleet.placement import Tier
from lorafleet_store.records import Content

# How full an engine's batch is, summed over time, in the same way for every engine.


class BatchStats:
    """The rise of `request_ms` over that of `busy_ms` is the mean size. Likewise `adapter_ms`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._running: Counter[str | None] = Counter()  # by digest. None: the base
        self._seconds = {"busy": 0.0, "request": 0.0, "adapter": 0.0}
        self._clock = clock
        self._since = clock()

    @contextmanager
    def including(self, digest: str | None) -> Iterator[None]:
        self._catch_up()
        self._running[digest] += 1
        try:
            yield
        finally:
            self._catch_up()
            self._running[digest] -= 1
            if not self._running[digest]:
                del self._running[digest]

    def counters(self) -> dict[str, int]:
        self._catch_up()
        return {f"{name}_ms": round(1000 * seconds) for name, seconds in self._seconds.items()}

    def _catch_up(self) -> None:
        since, self._since = self._since, self._clock()
        elapsed, running = self._since - since, self._running
        self._seconds["busy"] += elapsed * bool(running)
        self._seconds["request"] += elapsed * running.total()
        self._seconds["adapter"] += elapsed * (len(running) - (None in running))


# A message costs far more than a token in it, so tokens that come fast travel together.


GAP_PER_STREAM_S = 0.005
LEAST_GAP_S, MOST_GAP_S = 0.04, 0.15  # 256 streams then fit in what one gateway can relay


async def coalesced(
    outputs: AsyncIterator[EngineOutput], num_streams: Callable[[], int]
) -> AsyncGenerator[EngineOutput, None]:
    """The first and last outputs never wait, so a prompt is never held back."""
    tokens: tuple[Token, ...] = ()
    due = -math.inf
    async for output in outputs:
        tokens += output.tokens
        if (now := time.monotonic()) >= due or output.finish_reason:
            due = now + min(max(GAP_PER_STREAM_S * num_streams(), LEAST_GAP_S), MOST_GAP_S)
            yield EngineOutput(tokens, output.finish_reason, output.prompt)
            tokens = ()


# A request's way through a replica: a slot for its adapter, a place in the engine, and tokens.


logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplicaOutput:
    replica: str  # may differ from the one asked for, if that has just gone
    tier: Tier | None  # where the adapter was found
    output: EngineOutput
    seconds: dict[Stage, float]  # so far


@dataclass
class _RequestState:
    request: EngineRequest
    timer: StageTimer = field(default_factory=StageTimer)
    tier: Tier | None = None
    generated: list[int] = field(default_factory=list)  # on this replica
    backoff: Backoff = NO_BACKOFF
    is_done: bool = False


class RequestRunner:
    def __init__(
        self,
        replica_id: str,
        engine: Engine[Any],
        residency: AdapterCache,
        workload: LoadTracker,
        tracing: Tracing,
    ) -> None:
        self._batches = BatchStats()
        self._replica_id = replica_id
        self._engine = engine
        self._residency = residency
        self._workload = workload
        self._tracing = tracing
        places = Allocator.for_batch(engine.limits.requests)
        self._places = AsyncAllocator(places, on_idle=places.remove)
        self._num_pauses = 0
        self._tasks: dict[str, asyncio.Task[Any] | None] = {}  # by request
        self._aborted: TTLCache[str, bool] = TTLCache(maxsize=10_000, ttl=60)

    async def replies(
        self, request: EngineRequest, content: Content | None, gateway: str
    ) -> AsyncGenerator[ReplicaOutput, None]:
        """An abort or a pause cancels the reader's task, which so must await nothing else."""
        task, answer = (
            RequestProgress(request.digest, request.num_input_tokens),
            _RequestState(request),
        )
        with (
            self._traced(request, answer.timer),
            self._abortable(request.id),
            self._workload.counting(gateway, task) as advance,
        ):
            try:
                async with aclosing(self._outputs(answer, content)) as outputs:
                    async for output in coalesced(outputs, self._tasks.__len__):
                        advance(len(output.tokens))
                        seconds = dict(answer.timer.seconds)
                        yield ReplicaOutput(self._replica_id, answer.tier, output, seconds)
            finally:
                if answer.generated:
                    held_s = answer.timer.seconds["prefill"] + answer.timer.seconds["decode"]
                    self._residency.latency_tracker.record("hold", held_s)

    def abort(self, request_id: str) -> None:
        if task := self._tasks.get(request_id):
            task.cancel()
        else:
            self._aborted[request_id] = True  # it may have overtaken its request

    def counters(self) -> dict[str, int]:
        return self._batches.counters() | {"pauses": self._num_pauses}

    async def _outputs(
        self, answer: _RequestState, content: Content | None
    ) -> AsyncGenerator[EngineOutput, None]:
        """Waits for a slot and then for a place, and again whenever it has had to give one up."""
        request, timer = answer.request, answer.timer
        while not answer.is_done:
            async with (
                self._pausable(answer) as holder,
                self._residency.hold(content, timer, holder) if content else nullcontext() as tier,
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
    async def _pausable(self, answer: _RequestState) -> AsyncIterator[Requester]:
        num_before = len(answer.generated)
        async with preemptible(answer.request.share, answer.backoff) as holder:
            yield holder
        if not answer.is_done:
            answer.backoff = answer.backoff.after_preemption(len(answer.generated) - num_before)
            self._num_pauses += 1

    async def _run(self, answer: _RequestState) -> AsyncGenerator[EngineOutput, None]:
        """One unbroken stay in the engine."""
        timer, generated, latency_tracker = (
            answer.timer,
            answer.generated,
            self._residency.latency_tracker,
        )
        request = answer.request.after(generated)
        settles_at = len(generated) + MIN_RUN_TOKENS
        timer.end("queued")
        try:
            with self._batches.including(request.digest):
                async with aclosing(self._engine.generate(request)) as outputs:
                    async for output in outputs:
                        timer.end("decode" if generated else "prefill")
                        if not generated:
                            latency_tracker.record(
                                "prefill", timer.seconds["prefill"], request.num_input_tokens
                            )
                        if request.digest and 0 < settles_at - len(generated) <= len(output.tokens):
                            self._residency.end_protection(request.digest)
                        generated += (token.id for token in output.tokens)
                        answer.is_done = output.finish_reason is not None
                        yield output
        finally:
            timer.end("decode" if generated else "prefill")

    @contextmanager
    def _traced(self, request: EngineRequest, timer: StageTimer) -> Iterator[None]:
        callers_id = request.id.partition("-")[0]  # the rest tells its answers and attempts apart
        with (
            self._tracing.staged_span("answer", request.traceparent, timer) as span,
            logs.request_context(callers_id, span),
        ):
            span.set_attribute("lorafleet.answer_id", request.id)
            try:
                yield
            except Exception as error:
                if not isinstance(error, LorafleetError):  # its frames do not reach the gateway
                    logger.error(
                        "Internal error %s\n%s", callers_id, logs.redacted_traceback(error)
                    )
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

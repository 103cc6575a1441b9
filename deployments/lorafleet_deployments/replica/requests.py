"""A request's path through a replica: an adapter slot, a place in the batch, and the engine."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from cachetools import TTLCache

from lorafleet.errors import LorafleetError
from lorafleet_deployments.fairness.idle_turns import IdleTurns
from lorafleet_deployments.fairness.policy import MIN_RUN_TOKENS
from lorafleet_deployments.protocol import Engine, EngineOutput, EngineRequest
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

logger = logging.getLogger(__name__)

# The time between a stream's messages grows with the number of streams, within these bounds.
GAP_PER_STREAM_S = 0.005
MIN_GAP_S, MAX_GAP_S = 0.04, 0.15  # 256 streams then fit in what one gateway can relay
UNHURRIED_GAP_S = 5.0  # which bounds only what is lost with a replica, and how late quotas hear


@dataclass(frozen=True)
class ReplicaOutput:
    """One message from a replica to a gateway: new tokens, and how they were served."""

    replica: str  # may differ from the one asked for, if that has just gone
    tier: Tier | None  # where the adapter was found
    output: EngineOutput
    seconds: dict[Stage, float]  # so far
    quantization: str = ""  # the replica's own, which in a deploy may not be its pool's


@dataclass
class _RequestState:
    """What a request keeps across preemptions."""

    request: EngineRequest
    content: Content | None  # its adapter. None: the base model
    timer: StageTimer = field(default_factory=StageTimer)
    tier: Tier | None = None  # where its adapter was first found
    generated: list[int] = field(default_factory=list)  # on this replica
    protected_until: int = 0  # the length of `generated` at which it has had its minimum run
    backoff: Backoff = NO_BACKOFF
    is_done: bool = False

    def end_engine_stage(self) -> None:
        self.timer.end("decode" if self.generated else "prefill")


class RequestRunner:
    """Runs a replica's requests, and preempts and resumes them so that tenants share it fairly."""

    def __init__(
        self,
        replica_id: str,
        engine: Engine[Any],
        cache: AdapterCache,
        load: LoadTracker,
        tracing: Tracing,
        quantization: str,
    ) -> None:
        self._reply = partial(ReplicaOutput, replica_id, quantization=quantization)
        self._engine = engine
        self._cache = cache
        self._load = load
        self._tracing = tracing
        places = Allocator.for_batch(engine.limits.requests)
        self._places = AsyncAllocator(places, on_idle=places.remove)
        self._idle_turns = IdleTurns()
        self._batch_stats = BatchStats()
        self._num_preemptions = 0
        self._num_interactive = 0
        self._tasks: dict[str, asyncio.Task[Any] | None] = {}  # by request id
        self._aborted: TTLCache[str, bool] = TTLCache(maxsize=10_000, ttl=60)

    async def generate(
        self, request: EngineRequest, content: Content | None, gateway: str
    ) -> AsyncGenerator[ReplicaOutput, None]:
        """Run a request to its end, and yield its tokens.

        It takes a slot for its adapter, and then a place in the batch. If it is preempted from
        either, it waits for that again and resumes after its last token.

        An abort or a preemption cancels the task that reads this stream, so that task must await
        nothing else. `read_ahead` provides such a task.
        """
        state, coalescer = (
            _RequestState(request, content),
            Coalescer(is_unhurried=request.is_unhurried),
        )
        if not request.is_background:
            self._idle_turns.hold()
        with (
            self._traced(state),
            self._abortable(request.id),
            self._counted(state, gateway) as add_tokens,
        ):
            while not state.is_done:
                async with self._preemptible(state) as outer, self._slot(state, outer) as tier:
                    state.tier = state.tier or tier
                    while not state.is_done:
                        async with (
                            self._preemptible(state) as inner,
                            self._places.hold(request.id, 1, inner),
                            self._in_engine(state) as outputs,
                        ):
                            async for output in outputs:
                                self._record(state, output)
                                if due := coalescer.add(output, self._num_streams(request)):
                                    add_tokens(len(due.tokens))
                                    seconds = dict(state.timer.seconds)
                                    reply = self._reply(state.tier, due, seconds)
                                    if not (state.is_done and request.is_background):
                                        yield reply
            if request.is_background:  # its end brings the gateway's next, so this paces them all
                await self._idle_turns.wait()
                yield reply

    def abort(self, request_id: str) -> None:
        """Cancel a request, even one that has not arrived: an abort may overtake its request."""
        if task := self._tasks.get(request_id):
            task.cancel()
        else:
            self._aborted[request_id] = True

    def counters(self) -> dict[str, int]:
        # The metric calls these pauses, to tell them from the engine's preemptions of KV pages.
        return self._batch_stats.counters() | {"pauses": self._num_preemptions}

    def _num_streams(self, request: EngineRequest) -> int:
        """Return how many streams count towards the gap between this one's messages."""
        return len(self._tasks) if request.is_background else self._num_interactive

    @contextmanager
    def _traced(self, state: _RequestState) -> Iterator[None]:
        """Give the request a span and its log lines an id, and log an unexpected error."""
        request = state.request
        callers_id = request.id.partition("-")[0]  # the rest tells its answers and attempts apart
        with (
            self._tracing.staged_span("answer", request.traceparent, state.timer) as span,
            logs.request_context(callers_id, span),
        ):
            span.set_attribute("lorafleet.answer_id", request.id)
            try:
                yield
            except Exception as error:
                if not isinstance(error, LorafleetError):  # its frames do not reach the gateway
                    frames = logs.redacted_traceback(error)
                    logger.error("Internal error %s\n%s", callers_id, frames)
                raise

    @contextmanager
    def _abortable(self, request_id: str) -> Iterator[None]:
        """Let `abort` cancel the current task."""
        if request_id in self._aborted:
            raise asyncio.CancelledError
        self._tasks[request_id] = asyncio.current_task()
        try:
            yield
        finally:
            del self._tasks[request_id]

    @contextmanager
    def _counted(self, state: _RequestState, gateway: str) -> Iterator[Callable[[int], None]]:
        """Count the request in the replica's load and latency. Yield what adds its new tokens."""
        request, is_background = state.request, state.request.is_background
        progress = RequestProgress(
            request.digest, request.num_input_tokens, 0, is_background, request.group
        )
        with self._load.track(gateway, progress) as add_tokens:
            self._num_interactive += not is_background
            try:
                yield add_tokens
            finally:
                self._num_interactive -= not is_background
                if state.generated and not is_background:
                    engine_s = state.timer.seconds["prefill"] + state.timer.seconds["decode"]
                    self._cache.latency_tracker.record("hold", engine_s)

    @asynccontextmanager
    async def _preemptible(self, state: _RequestState) -> AsyncIterator[Requester]:
        """Run a block that a preemption ends early, and then set the request's backoff."""
        num_before = len(state.generated)
        async with preemptible(state.request.share, state.backoff) as requester:
            yield requester
        if not state.is_done and state.request.is_background:
            state.backoff = Backoff(is_resumed=True)
        elif not state.is_done:
            state.backoff = state.backoff.after_preemption(len(state.generated) - num_before)
            self._num_preemptions += 1

    def _slot(
        self, state: _RequestState, requester: Requester
    ) -> AbstractAsyncContextManager[Tier | None]:
        """Hold the request's adapter in a slot. The base model needs none."""
        if state.content is None:
            return nullcontext()
        return self._cache.hold(state.content, state.timer, requester)

    @asynccontextmanager
    async def _in_engine(self, state: _RequestState) -> AsyncIterator[AsyncIterator[EngineOutput]]:
        """Submit the rest of the request, and yield its outputs. Leaving the block aborts it."""
        rest = state.request.after(state.generated)
        state.protected_until = len(state.generated) + MIN_RUN_TOKENS
        state.timer.end("queued")
        try:
            with self._batch_stats.track(rest.digest):
                async with aclosing(self._engine.generate(rest)) as outputs:
                    yield outputs
        finally:
            state.end_engine_stage()

    def _record(self, state: _RequestState, output: EngineOutput) -> None:
        """Time an output and keep its tokens. A minimum run ends the adapter's protection."""
        request = state.request
        state.end_engine_stage()
        if not state.generated and not request.is_background:
            prefill_s = state.timer.seconds["prefill"]
            self._cache.latency_tracker.record("prefill", prefill_s, request.num_input_tokens)
        has_had_its_run = 0 < state.protected_until - len(state.generated) <= len(output.tokens)
        if request.digest and has_had_its_run and not request.is_background:
            self._cache.end_protection(request.digest)
        state.generated += (token.id for token in output.tokens)
        state.is_done = output.finish_reason is not None


class Coalescer:
    """Joins one stream's outputs that come fast, since a message costs far more than a token."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, is_unhurried: bool = False
    ) -> None:
        self._clock = clock
        self._is_unhurried = is_unhurried
        self._held: EngineOutput | None = None
        self._due_at = clock() + UNHURRIED_GAP_S if is_unhurried else -math.inf

    def add(self, output: EngineOutput, num_streams: int) -> EngineOutput | None:
        """Buffer an output, and return all that is buffered if a message is due.

        The last output never waits, nor does the first unless the stream is unhurried.
        """
        if held := self._held:
            tokens = held.tokens + output.tokens
            output = replace(held, tokens=tokens, finish_reason=output.finish_reason)
        if (now := self._clock()) < self._due_at and not output.finish_reason:
            self._held = output
            return None
        gap_s = min(max(GAP_PER_STREAM_S * num_streams, MIN_GAP_S), MAX_GAP_S)
        self._held, self._due_at = None, now + (UNHURRIED_GAP_S if self._is_unhurried else gap_s)
        return output


class BatchStats:
    """Integrates the batch's size over time, in the same way for every engine.

    The rise of `request_ms` over that of `busy_ms` is the mean number of requests in the batch.
    Likewise, `adapter_ms` gives the mean number of distinct adapters.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._running: Counter[str | None] = Counter()  # by digest. None: the base model
        self._seconds = {"busy": 0.0, "request": 0.0, "adapter": 0.0}
        self._clock = clock
        self._since = clock()

    @contextmanager
    def track(self, digest: str | None) -> Iterator[None]:
        """Count one request as in the batch for the length of the block."""
        self._accumulate()
        self._running[digest] += 1
        try:
            yield
        finally:
            self._accumulate()
            self._running[digest] -= 1
            if not self._running[digest]:
                del self._running[digest]

    def counters(self) -> dict[str, int]:
        self._accumulate()
        return {f"{name}_ms": round(1000 * seconds) for name, seconds in self._seconds.items()}

    def _accumulate(self) -> None:
        since, self._since = self._since, self._clock()
        elapsed, running = self._since - since, self._running
        self._seconds["busy"] += elapsed * bool(running)
        self._seconds["request"] += elapsed * running.total()
        self._seconds["adapter"] += elapsed * (len(running) - (None in running))

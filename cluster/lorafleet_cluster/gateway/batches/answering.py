"""Sends a job's rows through the inference pipeline, as background work.

A row waits where an interactive request would be refused, and its usage goes with its result
rather than to the meter, so that the two are committed together.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from lorafleet.errors import (
    InvalidRequestError,
    LorafleetError,
    QuotaExceededError,
    UnavailableError,
)
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.access.metering import UsageMeter
from lorafleet_cluster.gateway.access.rate_limits import RateLimiter
from lorafleet_cluster.gateway.access.resolver import MixResolver
from lorafleet_cluster.gateway.batches.fixed_versions import look_up
from lorafleet_cluster.gateway.batches.rows import Row, answer_line, error_line
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.events import CompletionOutput
from lorafleet_cluster.gateway.inference.admission import Admission
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline, RequestContext
from lorafleet_cluster.gateway.request import InferenceRequest, Json, new_request_id
from lorafleet_cluster.gateway.routing.replica_client import ReplicaError
from lorafleet_cluster.validation import validating_request
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_store.batches.records import Batch
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.tenants.api_keys import Grant
from lorafleet_store.tenants.rate_limits import MixLimiter
from lorafleet_store.tenants.usage import UsageCounts, UsageKey

MAX_FAULTS = 3  # of one row, which may be what kills its replicas
RETRY_S = 2
WINDOWS = 8  # of a base, one to a tenant, since rows that are paused for their quota keep theirs
PLACE_POLL_S = 0.02  # for a tenant at its `concurrent_requests`

TOKEN_COUNTS = ("prompt_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")

RenderReply = Callable[[Sequence[CompletionOutput]], Iterable[str]]  # pieces of JSON, in ASCII
Usage = dict[UsageKey, UsageCounts]


@dataclass(frozen=True)
class BatchEndpoint:
    """How the rows for one route are parsed, and their replies written."""

    parse: Callable[[bytes, str], tuple[InferenceRequest, RenderReply]]  # a body, and its id
    render_error: Callable[[LorafleetError], Json]


class RowResult(NamedTuple):
    line: str
    counts: Counter[str]  # as in `Results`
    usage: Usage

    @property
    def is_failed(self) -> bool:
        return "failed_rows" in self.counts


def unsent_row(row: Row, code: str, message: str) -> RowResult:
    """Returns the result of a row that fails without being sent."""
    return RowResult(error_line(row, new_request_id(), code, message), Counter(failed_rows=1), {})


class RowMeter:
    """Keeps one row's usage, in the ledger's rows for batch jobs."""

    def __init__(self, meter: UsageMeter) -> None:
        self.usage: Usage = defaultdict(Counter)
        self._meter = meter

    def add(self, key: UsageKey, counts: Mapping[str, int]) -> None:
        self.usage[self._meter.capped(key)._replace(is_batch=True)].update(counts)


@dataclass
class QuotaGate:
    """Lets a tenant's rows on one at a time, once its rate limits have room."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    opens_at: float = 0

    def close_for(self, refusal: QuotaExceededError) -> None:
        wait_s = PLACE_POLL_S if refusal.quota == "concurrent_requests" else refusal.retry_after
        self.opens_at = max(self.opens_at, time.monotonic() + (wait_s or 0))


@dataclass(frozen=True)
class BackgroundLane:
    """What all jobs on a gateway share. Its limiters count apart from interactive requests'."""

    pipeline: InferencePipeline
    endpoints: Mapping[str, BatchEndpoint]
    limiter: RateLimiter
    mix_limiter: MixLimiter
    meter: UsageMeter
    blob_leases: BlobLeases
    gates: WeakValueDictionary[str, QuotaGate] = field(default_factory=WeakValueDictionary)
    windows: dict[str, FairSemaphore] = field(default_factory=dict)  # by base

    def window(self, base_id: str) -> FairSemaphore:
        """Returns the semaphore that lets a tenant open just enough answers to fill a base."""
        if base_id not in self.windows:
            self.windows[base_id] = FairSemaphore(*self._window_sizes(base_id))
        return self.windows[base_id]

    def resize_windows(self) -> None:
        for base_id, window in self.windows.items():
            window.resize(*self._window_sizes(base_id))

    def _window_sizes(self, base_id: str) -> tuple[int, int]:
        per_tenant = self.pipeline.dispatcher.background_window(base_id)
        return WINDOWS * per_tenant, per_tenant


class RowAnswerer:
    """Answers the rows of one chunk. `on_started` is called whenever none is left waiting."""

    def __init__(
        self,
        lane: BackgroundLane,
        batch: Batch,
        weight: float,
        splits: Mapping[str, str],
        on_started: Callable[[], None],
    ) -> None:
        self.waiting: set[int] = set()  # the lines of rows that have neither ended nor got room
        self._lane = lane
        self._endpoint = lane.endpoints[batch.endpoint]
        self._grant = Grant(
            id=batch.key_id, tenant=batch.tenant, scopes=frozenset({"infer"}), adapter=batch.adapter
        )
        self._weight = weight
        self._on_started = on_started
        self._gate = lane.gates.setdefault(batch.tenant, QuotaGate())
        resolver = lane.pipeline.resolver.with_names(partial(look_up, splits))
        self._pipeline = replace(
            lane.pipeline, mix_resolver=MixResolver(resolver, lane.mix_limiter)
        )

    def start(self, row: Row) -> asyncio.Task[RowResult]:
        self.waiting.add(row.line)
        task = asyncio.create_task(self._answer(row))
        task.add_done_callback(lambda _: self._stop_waiting(row))
        return task

    def _stop_waiting(self, row: Row) -> None:
        if row.line in self.waiting:
            self.waiting.remove(row.line)
            if not self.waiting:
                self._on_started()

    async def _answer(self, row: Row) -> RowResult:
        """Tries a row until it is answered, or fails in a way that waiting will not mend."""
        if row.error:
            return unsent_row(row, "invalid_row", row.error)
        num_faults = 0
        while True:
            request_id = new_request_id()
            try:
                with sanitize_errors():
                    return await self._attempt(row, request_id)
            except LorafleetError as error:
                self.waiting.add(row.line)
                if isinstance(error, QuotaExceededError) and error.retry_after:
                    self._gate.close_for(error)
                    continue
                # An outage is waited out, for as long as the job's window lasts.
                is_outage = isinstance(error, UnavailableError)
                num_faults += isinstance(error, ReplicaError) or not is_outage
                if error.http_status < 500 or num_faults == MAX_FAULTS:
                    return self._failure(row, request_id, error)
            await asyncio.sleep(RETRY_S)

    async def _attempt(self, row: Row, request_id: str) -> RowResult:
        lane, tenant = self._lane, self._grant.tenant
        slicer, share = self._pipeline.slicer, Share(tenant, is_background=True)
        with validating_request():
            parse = partial(self._endpoint.parse, row.body.encode(), request_id)
            request, render = await slicer.parse(share, len(row.body), parse)
        if request.stream:
            raise InvalidRequestError("A job's rows cannot stream. Leave it out.", param="stream")
        request = request.model_copy(update={"is_background": True})
        # A job outlives its key, and `BatchRunner` watches its tenant.
        caller = Caller(self._grant, lambda _: nullcontext(), self._weight)
        base = (await self._pipeline.resolve(request, self._grant)).base

        await self._pass_gate()
        admission = Admission(lane.limiter, meter := RowMeter(lane.meter), lane.blob_leases)
        async with lane.window(base.id).acquire(caller.share, request.num_answers):
            self._stop_waiting(row)
            with self._pipeline.tracer.trace(request_id, traceparent="") as trace:
                trace.record_tenant(tenant)
                pipeline = replace(self._pipeline, admission=admission)
                answers = await pipeline.generate(request, RequestContext(caller, trace, slicer))
        pieces = await slicer.in_slices(share, answer_line(row, request_id, render(answers)))
        return RowResult("".join(pieces), _count(answers), meter.usage)

    async def _pass_gate(self) -> None:
        """Waits for room in the tenant's rate limits, so that few rows are sent to be refused."""
        async with self._gate.lock:
            while True:
                if (wait_s := self._gate.opens_at - time.monotonic()) > 0:
                    await asyncio.sleep(wait_s)
                    continue
                try:
                    tenant = await self._pipeline.resolver.tenant(self._grant.tenant)
                    return await self._lane.limiter.check(tenant)
                except QuotaExceededError as refusal:
                    if not refusal.retry_after:
                        raise
                    self._gate.close_for(refusal)

    def _failure(self, row: Row, request_id: str, error: LorafleetError) -> RowResult:
        reply = (error.http_status, self._endpoint.render_error(error))
        line = error_line(row, request_id, error.reason.lower(), str(error), reply)
        return RowResult(line, Counter(failed_rows=1), {})


def _count(answers: Sequence[CompletionOutput]) -> Counter[str]:
    """Returns what an answered row adds to its job's counts."""
    counts = Counter(completed_rows=1)
    for ending in filter(None, (answer.finished for answer in answers)):
        counts.update({name: getattr(ending, name) for name in TOKEN_COUNTS})
    return counts

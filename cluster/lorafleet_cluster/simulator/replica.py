"""A modelled replica, with its adapter cache tiers."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lorafleet_cluster.simulator.clock import Clock
from lorafleet_cluster.simulator.engine import SimulatedEngine
from lorafleet_cluster.simulator.hardware import HardwareModel, TransferModel
from lorafleet_cluster.simulator.workload import SimulatedRequest
from lorafleet_deployments.fairness.policy import MIN_RUN_TOKENS
from lorafleet_deployments.replica.allocator import GRACE_S, Allocator, EvictionScores, Preempt
from lorafleet_store.fleet.load import (
    LatencyKind,
    LatencyTracker,
    ReplicaLimits,
    ReplicaLoad,
    effective_bytes,
)
from lorafleet_store.fleet.placement import ReplicaReport, ReplicaStats, Tier

DISK, HOST, SLOT, BATCH, ENGINE = range(5)  # the stages that a request passes, in order


@dataclass(frozen=True)
class SimulationContext:
    """What all of a fleet's replicas share."""

    clock: Clock
    hardware: HardwareModel
    emit: Callable[[SimulatedRequest, int], None]  # called with a request's new tokens
    loads: Counter[Tier]  # by the tier that was loaded into
    is_plain_lru: bool  # replicas evict by LRU, with no aging of waiters and no tenants


class SimulatedReplica:
    """A request acquires disk, memory, a slot and a place in the batch, as on a real replica."""

    def __init__(self, context: SimulationContext, limits: ReplicaLimits) -> None:
        self.work: defaultdict[str, ReplicaLoad] = defaultdict(ReplicaLoad)  # by gateway
        self._context, self._clock, self._limits = context, context.clock, limits
        hardware = context.hardware
        self._engine = SimulatedEngine(self._clock, hardware, limits.kv_tokens, self._emit)
        self._eviction_scores, self._latency_tracker = EvictionScores(), LatencyTracker()
        tier = partial(
            SimulatedTier,
            on_ready=self._next_stage,
            preempt=partial(self._preempt, DISK),
            clock=self._clock,
        )
        self._disk = tier(
            self._new_allocator(hardware.disk_bytes),
            lambda request: (str(request.digest), request.size_bytes),
            load=partial(self._transfer, "fetch", hardware.fetch, Tier.DISK),
            evict=self._evict_from_disk,
        )
        self._host = tier(
            self._new_allocator(hardware.host_bytes),
            self._disk.key_and_size,
            load=partial(self._transfer, "prepare", hardware.prepare, Tier.HOST),
            evict=self._evict_from_host,
        )
        self._slots = tier(
            self._new_allocator(limits.slots),
            lambda request: (str(request.digest), 1),
            load=partial(self._transfer, "load", hardware.load, Tier.SLOT),
            evict=partial(self._set_tier, Tier.HOST),
        )
        batch = SimulatedTier(
            Allocator.for_batch(limits.requests),
            lambda request: (str(id(request)), 1),
            self._next_stage,
            partial(self._preempt, BATCH),
            self._clock,
        )
        self._stages = [self._disk, self._host, self._slots, batch]
        self._awaiting_first_token: Counter[str] = Counter()  # by gateway
        self._is_cordoned = False
        self._tiers: dict[str, Tier] = {}
        self._reported_tiers: dict[str, Tier] | None = None  # None: they have changed
        self._report: ReplicaReport | None = None

    def receive(self, request: SimulatedRequest) -> None:
        self.work[request.gateway].add(request.progress)
        self._awaiting_first_token[request.gateway] += 1
        self._report = None
        if request.digest:
            self._eviction_scores.touch(request.digest, request.size_bytes)
        self._enter_stage(request, _first_stage(request))

    def cordon(self) -> None:
        self._is_cordoned, self._report = True, None

    def report(self) -> ReplicaReport:
        """Return the replica's report. It is the same object for as long as nothing changes."""
        if self._reported_tiers is None:
            self._reported_tiers, self._report = self._tiers.copy(), None
        if self._report is None:
            work = {
                gateway: ReplicaLoad(w.requests, w.kv_tokens, w.prefill_tokens, w.adapters.copy())
                for gateway, w in self.work.items()
            }
            latency, counters = self._latency_tracker.measured(), dict(self._awaiting_first_token)
            status = ReplicaStats(self._limits, work, latency, self._is_cordoned, counters)
            self._report = ReplicaReport(status, self._reported_tiers)
        return self._report

    def _new_allocator(self, capacity: float) -> Allocator:
        if self._context.is_plain_lru:
            return Allocator(int(capacity), lambda _: 0, patience=math.inf)
        return Allocator(int(capacity), self._eviction_scores.score)

    def _transfer(
        self,
        kind: LatencyKind,
        transfer: TransferModel,
        tier: Tier,
        request: SimulatedRequest,
        on_ready: Callable[[], None],
    ) -> None:
        def finish() -> None:
            assert request.digest
            self._latency_tracker.record(
                kind, self._clock.now - start, effective_bytes(request.size_bytes)
            )
            self._context.loads[tier] += 1
            self._set_tier(tier, request.digest)
            on_ready()

        start = self._clock.now
        wait = self._engine.stall if transfer.stalls else self._clock.after
        wait(transfer.seconds(request.size_bytes), finish)

    def _set_tier(self, tier: Tier, digest: str) -> None:
        self._tiers[digest], self._reported_tiers = tier, None

    def _evict_from_host(self, digest: str) -> None:
        self._slots.drop(digest)
        self._set_tier(Tier.DISK, digest)

    def _evict_from_disk(self, digest: str) -> None:
        self._host.drop(digest)
        del self._tiers[digest]
        self._reported_tiers = None

    def _enter_stage(self, request: SimulatedRequest, stage: int) -> None:
        request.stage = stage
        self._stages[stage].acquire(request)
        if request.backoff.delay_s:
            self._clock.after(
                request.backoff.delay_s, partial(self._stages[stage].end_delay, request)
            )

    def _next_stage(self, request: SimulatedRequest) -> None:
        request.stage += 1
        if request.stage < ENGINE:
            self._enter_stage(request, request.stage)
        else:
            request.started = request.started if request.progress.output_tokens else self._clock.now
            self._engine.add(request)
        if request.preempted_to is not None:  # it was preempted in the middle of a load
            self._preempt(request.preempted_to, request)

    def _preempt(self, back_to: int, request: SimulatedRequest) -> None:
        """Make a request release all that it holds from the stage `back_to` on, and queue again."""

        def withdraw() -> None:
            if request.preempted_to is None:
                return
            if request.stage == ENGINE:
                self._engine.preempt(request, requeue)
            elif self._stages[request.stage].withdraw(request):
                requeue()

        def requeue() -> None:
            assert request.preempted_to is not None
            self._release(request, stage := request.preempted_to)
            request.backoff = request.backoff.after_preemption(
                request.progress.output_tokens - request.tokens_at_preemption
            )
            request.tokens_at_preemption = request.progress.output_tokens
            self._enter_stage(request, stage)

        request.preempted_to = (
            back_to if request.preempted_to is None else min(back_to, request.preempted_to)
        )
        self._clock.after(0, withdraw)  # an allocator's other decisions are still being carried out

    def _release(self, request: SimulatedRequest, back_to: int) -> None:
        for tier in reversed(self._stages[back_to : request.stage]):
            tier.release(request)
        request.preempted_to = None

    def _emit(self, request: SimulatedRequest, num_tokens: int) -> None:
        work, seconds = self.work[request.gateway], self._clock.now - request.started
        if not request.progress.output_tokens:
            self._latency_tracker.record("prefill", seconds, request.prompt_tokens)
            self._awaiting_first_token[request.gateway] -= 1
        work.advance(request.progress, num_tokens)
        if request.progress.output_tokens == request.spec.output_tokens:
            self._latency_tracker.record("hold", seconds)
            work.remove(request.progress)
            self._release(request, _first_stage(request))
        elif (
            request.digest
            and request.progress.output_tokens - request.tokens_at_admission >= MIN_RUN_TOKENS
        ):
            for tier in self._stages[:BATCH]:
                tier.end_protection(request)
        self._report = None
        self._context.emit(request, num_tokens)


def _first_stage(request: SimulatedRequest) -> int:
    return DISK if request.digest else BATCH


@dataclass
class SimulatedTier:
    """One cache tier, or the batch: carries out the decisions of the real `Allocator`."""

    allocator: Allocator
    key_and_size: Callable[[SimulatedRequest], tuple[str, int]]
    on_ready: Callable[[SimulatedRequest], None]  # called once a request has been granted its space
    preempt: Callable[[SimulatedRequest], None]
    clock: Clock
    # Starts a load, and calls back at its end. The batch has nothing to load or to cache.
    load: Callable[[SimulatedRequest, Callable[[], None]], None] | None = None
    evict: Callable[[str], None] = lambda key: None
    _waiting: dict[str, list[SimulatedRequest]] = field(default_factory=dict)
    _admitted: dict[str, dict[SimulatedRequest, None]] = field(default_factory=dict)
    _loading: dict[str, list[SimulatedRequest]] = field(default_factory=dict)
    _loaded: set[str] = field(default_factory=set)

    def acquire(self, request: SimulatedRequest) -> None:
        key, size = self.key_and_size(request)
        self.allocator.request(key, size, request.share, request.backoff)
        self._waiting.setdefault(key, []).append(request)
        self._admit()

    def withdraw(self, request: SimulatedRequest) -> bool:
        """Stop a request's wait. Return False if it was not waiting, as it has been granted."""
        key, _ = self.key_and_size(request)
        if request not in self._waiting.get(key, ()):
            return False
        self._waiting[key].remove(request)
        if not self._waiting[key]:
            del self._waiting[key]
        self.allocator.withdraw(key)
        self._admit()
        return True

    def end_delay(self, request: SimulatedRequest) -> None:
        key, _ = self.key_and_size(request)
        if request in self._waiting.get(key, ()):
            self.allocator.end_delay(key)
            self._admit()

    def end_protection(self, request: SimulatedRequest) -> None:
        self.allocator.end_protection(self.key_and_size(request)[0])
        self._admit()

    def release(self, request: SimulatedRequest) -> None:
        key, _ = self.key_and_size(request)
        del self._admitted[key][request]
        if self.allocator.release(key):
            self.clock.after(GRACE_S, partial(self._end_grace, key))
        if not self._admitted[key]:
            del self._admitted[key]
            if not self.load:
                self.allocator.remove(key)
        self._admit()

    def drop(self, digest: str) -> None:
        """Evict an idle adapter, because the tier below is evicting it."""
        if digest in self._loaded:
            self.allocator.remove(digest)
            self._evict(digest)
            self._admit()

    def _end_grace(self, key: str) -> None:
        self.allocator.end_grace(key)
        self._admit()

    def _admit(self) -> None:
        for decision in self.allocator.admit() if self._waiting else ():
            if isinstance(decision, Preempt):
                for request in self._admitted[decision.key]:
                    self.preempt(request)
            else:
                for victim in decision.evicted:
                    self._evict(victim)
                self._grant(decision.key)

    def _grant(self, key: str) -> None:
        requests = self._waiting.pop(key)
        self._admitted.setdefault(key, {}).update(dict.fromkeys(requests))
        if key in self._loaded or not self.load:
            for request in requests:
                self.on_ready(request)
        elif key in self._loading:
            self._loading[key] += requests
        else:
            self._loading[key] = requests
            self.load(requests[0], partial(self._finish_load, key))

    def _finish_load(self, digest: str) -> None:
        self._loaded.add(digest)
        for request in self._loading.pop(digest):
            self.on_ready(request)

    def _evict(self, digest: str) -> None:
        self._loaded.remove(digest)
        self.evict(digest)

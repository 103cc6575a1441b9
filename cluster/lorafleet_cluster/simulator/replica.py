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

# One tier of a modelled replica, or its places in the batch: carries out a ledger's decisions.


@dataclass
class SimulatedTier:
    ledger: Allocator
    claim: Callable[[SimulatedRequest], tuple[str, int]]  # its key and size
    then: Callable[[SimulatedRequest], None]  # where a request goes once it has its room
    pause: Callable[[SimulatedRequest], None]
    clock: Clock
    # Starts a load, and calls back at its end. Places have nothing to load, or to keep.
    load: Callable[[SimulatedRequest, Callable[[], None]], None] | None = None
    evict: Callable[[str], None] = lambda key: None
    _waiting: dict[str, list[SimulatedRequest]] = field(default_factory=dict)
    _admitted: dict[str, dict[SimulatedRequest, None]] = field(default_factory=dict)
    _loading: dict[str, list[SimulatedRequest]] = field(default_factory=dict)
    _loaded: set[str] = field(default_factory=set)

    def enter(self, call: SimulatedRequest) -> None:
        key, size = self.claim(call)
        self.ledger.request(key, size, call.share, call.backoff)
        self._waiting.setdefault(key, []).append(call)
        self._admit()

    def withdraw(self, call: SimulatedRequest) -> bool:
        """False if it has its room already."""
        key, _ = self.claim(call)
        if call not in self._waiting.get(key, ()):
            return False
        self._waiting[key].remove(call)
        if not self._waiting[key]:
            del self._waiting[key]
        self.ledger.withdraw(key)
        self._admit()
        return True

    def end_delay(self, call: SimulatedRequest) -> None:
        key, _ = self.claim(call)
        if call in self._waiting.get(key, ()):
            self.ledger.end_delay(key)
            self._admit()

    def end_protection(self, call: SimulatedRequest) -> None:
        self.ledger.end_protection(self.claim(call)[0])
        self._admit()

    def leave(self, call: SimulatedRequest) -> None:
        key, _ = self.claim(call)
        del self._admitted[key][call]
        if self.ledger.release(key):
            self.clock.after(GRACE_S, partial(self._end_grace, key))
        if not self._admitted[key]:
            del self._admitted[key]
            if not self.load:
                self.ledger.remove(key)
        self._admit()

    def drop(self, digest: str) -> None:
        """Evict an idle adapter, because the tier below is evicting it."""
        if digest in self._loaded:
            self.ledger.remove(digest)
            self._evict(digest)
            self._admit()

    def _end_grace(self, key: str) -> None:
        self.ledger.end_grace(key)
        self._admit()

    def _admit(self) -> None:
        for decision in self.ledger.admit() if self._waiting else ():
            if isinstance(decision, Preempt):
                for call in self._admitted[decision.key]:
                    self.pause(call)
            else:
                for victim in decision.evicted:
                    self._evict(victim)
                self._let_in(decision.key)

    def _let_in(self, key: str) -> None:
        calls = self._waiting.pop(key)
        self._admitted.setdefault(key, {}).update(dict.fromkeys(calls))
        if key in self._loaded or not self.load:
            for call in calls:
                self.then(call)
        elif key in self._loading:
            self._loading[key] += calls
        else:
            self._loading[key] = calls
            self.load(calls[0], partial(self._arrive, key))

    def _arrive(self, digest: str) -> None:
        self._loaded.add(digest)
        for call in self._loading.pop(digest):
            self.then(call)

    def _evict(self, digest: str) -> None:
        self._loaded.remove(digest)
        self.evict(digest)


# A modelled replica. A request takes disk, memory, a slot and a place, as on a real one.


DISK, HOST, SLOT, PLACE, ENGINE = range(5)


@dataclass(frozen=True)
class SimulationContext:
    """What all of a fleet's replicas share."""

    clock: Clock
    hardware: HardwareModel
    emit: Callable[[SimulatedRequest, int], None]  # told of a request's new tokens
    loads: Counter[Tier]  # by the tier that was loaded into
    is_plain: bool  # replicas evict by recency, age nobody and know no tenants


class SimulatedReplica:
    def __init__(self, surroundings: SimulationContext, limits: ReplicaLimits) -> None:
        self.work: defaultdict[str, ReplicaLoad] = defaultdict(ReplicaLoad)  # by gateway
        self._around, self._clock, self._limits = surroundings, surroundings.clock, limits
        hardware = surroundings.hardware
        self._engine = SimulatedEngine(self._clock, hardware, limits.kv_tokens, self._emit)
        self._heat, self._latency_tracker = EvictionScores(), LatencyTracker()
        tier = partial(
            SimulatedTier, then=self._go_on, pause=partial(self._pause, DISK), clock=self._clock
        )
        self._disk = tier(
            self._ledger(hardware.disk_bytes),
            lambda call: (str(call.digest), call.size_bytes),
            load=partial(self._move, "fetch", hardware.fetch, Tier.DISK),
            evict=self._evict_from_disk,
        )
        self._host = tier(
            self._ledger(hardware.host_bytes),
            self._disk.claim,
            load=partial(self._move, "prepare", hardware.prepare, Tier.HOST),
            evict=self._evict_from_host,
        )
        self._slots = tier(
            self._ledger(limits.slots),
            lambda call: (str(call.digest), 1),
            load=partial(self._move, "load", hardware.load, Tier.SLOT),
            evict=partial(self._place, Tier.HOST),
        )
        places = SimulatedTier(
            Allocator.for_batch(limits.requests),
            lambda call: (str(id(call)), 1),
            self._go_on,
            partial(self._pause, PLACE),
            self._clock,
        )
        self._stages = [self._disk, self._host, self._slots, places]
        self._unanswered: Counter[str] = Counter()  # requests without a token, by gateway
        self._is_cordoned = False
        self._tiers: dict[str, Tier] = {}
        self._reported_tiers: dict[str, Tier] | None = None  # None: they have changed
        self._report: ReplicaReport | None = None

    def receive(self, call: SimulatedRequest) -> None:
        self.work[call.gateway].add(call.task)
        self._unanswered[call.gateway] += 1
        self._report = None
        if call.digest:
            self._heat.touch(call.digest, call.size_bytes)
        self._ask(call, _first_stage(call))

    def cordon(self) -> None:
        self._is_cordoned, self._report = True, None

    def report(self) -> ReplicaReport:
        """The same object for as long as nothing changes."""
        if self._reported_tiers is None:
            self._reported_tiers, self._report = self._tiers.copy(), None
        if self._report is None:
            work = {
                gateway: ReplicaLoad(w.requests, w.kv_tokens, w.prefill_tokens, w.adapters.copy())
                for gateway, w in self.work.items()
            }
            latency, counters = self._latency_tracker.measured(), dict(self._unanswered)
            status = ReplicaStats(self._limits, work, latency, self._is_cordoned, counters)
            self._report = ReplicaReport(status, self._reported_tiers)
        return self._report

    def _ledger(self, capacity: float) -> Allocator:
        if self._around.is_plain:
            return Allocator(int(capacity), lambda _: 0, patience=math.inf)
        return Allocator(int(capacity), self._heat.score)

    def _move(
        self,
        measure: LatencyKind,
        move: TransferModel,
        tier: Tier,
        call: SimulatedRequest,
        then: Callable[[], None],
    ) -> None:
        def arrive() -> None:
            assert call.digest
            self._latency_tracker.record(
                measure, self._clock.now - start, effective_bytes(call.size_bytes)
            )
            self._around.loads[tier] += 1
            self._place(tier, call.digest)
            then()

        start = self._clock.now
        wait = self._engine.stall if move.stalls else self._clock.after
        wait(move.seconds(call.size_bytes), arrive)

    def _place(self, tier: Tier, digest: str) -> None:
        self._tiers[digest], self._reported_tiers = tier, None

    def _evict_from_host(self, digest: str) -> None:
        self._slots.drop(digest)
        self._place(Tier.DISK, digest)

    def _evict_from_disk(self, digest: str) -> None:
        self._host.drop(digest)
        del self._tiers[digest]
        self._reported_tiers = None

    def _ask(self, call: SimulatedRequest, stage: int) -> None:
        call.stage = stage
        self._stages[stage].enter(call)
        if call.backoff.delay_s:
            self._clock.after(call.backoff.delay_s, partial(self._stages[stage].end_delay, call))

    def _go_on(self, call: SimulatedRequest) -> None:
        call.stage += 1
        if call.stage < ENGINE:
            self._ask(call, call.stage)
        else:
            call.started = call.started if call.task.output_tokens else self._clock.now
            self._engine.add(call)
        if call.gives_up is not None:  # it was asked in the midst of a load
            self._pause(call.gives_up, call)

    def _pause(self, back_to: int, call: SimulatedRequest) -> None:
        def take_out() -> None:
            if call.gives_up is None:
                return
            if call.stage == ENGINE:
                self._engine.pause(call, ask_again)
            elif self._stages[call.stage].withdraw(call):
                ask_again()

        def ask_again() -> None:
            assert call.gives_up is not None
            self._let_go(call, stage := call.gives_up)
            call.backoff = call.backoff.after_preemption(call.task.output_tokens - call.paused_with)
            call.paused_with = call.task.output_tokens
            self._ask(call, stage)

        call.gives_up = back_to if call.gives_up is None else min(back_to, call.gives_up)
        self._clock.after(0, take_out)  # a ledger's other decisions are still being carried out

    def _let_go(self, call: SimulatedRequest, back_to: int) -> None:
        for cache in reversed(self._stages[back_to : call.stage]):
            cache.leave(call)
        call.gives_up = None

    def _emit(self, call: SimulatedRequest, num_tokens: int) -> None:
        work, seconds = self.work[call.gateway], self._clock.now - call.started
        if not call.task.output_tokens:
            self._latency_tracker.record("prefill", seconds, call.prompt_tokens)
            self._unanswered[call.gateway] -= 1
        work.advance(call.task, num_tokens)
        if call.task.output_tokens == call.request.output_tokens:
            self._latency_tracker.record("hold", seconds)
            work.remove(call.task)
            self._let_go(call, _first_stage(call))
        elif call.digest and call.task.output_tokens - call.admitted_with >= MIN_RUN_TOKENS:
            for cache in self._stages[:PLACE]:
                cache.end_protection(call)
        self._report = None
        self._around.emit(call, num_tokens)


def _first_stage(call: SimulatedRequest) -> int:
    return DISK if call.digest else PLACE

"""A modelled replica. A request takes disk, memory, a slot and a place, as on a real one."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lorafleet_cluster.simulation.cache import Cache
from lorafleet_cluster.simulation.call import Call
from lorafleet_cluster.simulation.clock import Clock
from lorafleet_cluster.simulation.engine import Engine
from lorafleet_cluster.simulation.hardware import Hardware, Move
from lorafleet_deployments.residency.heat import Heat
from lorafleet_deployments.residency.ledger import Ledger
from lorafleet_deployments.sharing.shares import LEAST_RUN
from lorafleet_store.pace import Measure, Stopwatch, effort
from lorafleet_store.placement import Report, Status, Tier
from lorafleet_store.work import Limits, Work

DISK, HOST, SLOT, PLACE, ENGINE = range(5)


@dataclass(frozen=True)
class Surroundings:
    """What all of a fleet's replicas share."""

    clock: Clock
    hardware: Hardware
    emit: Callable[[Call, int], None]  # told of a request's new tokens
    loads: Counter[Tier]  # by the tier that was loaded into
    is_plain: bool  # replicas evict by recency, age nobody and know no tenants


class Replica:
    def __init__(self, surroundings: Surroundings, limits: Limits) -> None:
        self.work: defaultdict[str, Work] = defaultdict(Work)  # by gateway
        self._around, self._clock, self._limits = surroundings, surroundings.clock, limits
        hardware = surroundings.hardware
        self._engine = Engine(self._clock, hardware, limits.kv_tokens, self._emit)
        self._heat, self._stopwatch = Heat(), Stopwatch()
        tier = partial(Cache, then=self._go_on, pause=partial(self._pause, DISK), clock=self._clock)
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
        places = Cache(
            Ledger.of_places(limits.requests),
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
        self._report: Report | None = None

    def receive(self, call: Call) -> None:
        self.work[call.gateway].add(call.task)
        self._unanswered[call.gateway] += 1
        self._report = None
        if call.digest:
            self._heat.touch(call.digest, call.size_bytes)
        self._ask(call, _first_stage(call))

    def cordon(self) -> None:
        self._is_cordoned, self._report = True, None

    def report(self) -> Report:
        """The same object for as long as nothing changes."""
        if self._reported_tiers is None:
            self._reported_tiers, self._report = self._tiers.copy(), None
        if self._report is None:
            work = {
                gateway: Work(w.requests, w.kv_tokens, w.prefill_tokens, w.adapters.copy())
                for gateway, w in self.work.items()
            }
            pace, counters = self._stopwatch.measured(), dict(self._unanswered)
            status = Status(self._limits, work, pace, self._is_cordoned, counters)
            self._report = Report(status, self._reported_tiers)
        return self._report

    def _ledger(self, capacity: float) -> Ledger:
        if self._around.is_plain:
            return Ledger(int(capacity), lambda _: 0, patience=math.inf)
        return Ledger(int(capacity), self._heat.worth)

    def _move(
        self, measure: Measure, move: Move, tier: Tier, call: Call, then: Callable[[], None]
    ) -> None:
        def arrive() -> None:
            assert call.digest
            self._stopwatch.record(measure, self._clock.now - start, effort(call.size_bytes))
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

    def _ask(self, call: Call, stage: int) -> None:
        call.stage = stage
        self._stages[stage].enter(call)
        if call.standing.delay_s:
            self._clock.after(call.standing.delay_s, partial(self._stages[stage].end_delay, call))

    def _go_on(self, call: Call) -> None:
        call.stage += 1
        if call.stage < ENGINE:
            self._ask(call, call.stage)
        else:
            call.started = call.started if call.task.output_tokens else self._clock.now
            self._engine.add(call)
        if call.gives_up is not None:  # it was asked in the midst of a load
            self._pause(call.gives_up, call)

    def _pause(self, back_to: int, call: Call) -> None:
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
            call.standing = call.standing.after_pause(call.task.output_tokens - call.paused_with)
            call.paused_with = call.task.output_tokens
            self._ask(call, stage)

        call.gives_up = back_to if call.gives_up is None else min(back_to, call.gives_up)
        self._clock.after(0, take_out)  # a ledger's other decisions are still being carried out

    def _let_go(self, call: Call, back_to: int) -> None:
        for cache in reversed(self._stages[back_to : call.stage]):
            cache.leave(call)
        call.gives_up = None

    def _emit(self, call: Call, num_tokens: int) -> None:
        work, seconds = self.work[call.gateway], self._clock.now - call.started
        if not call.task.output_tokens:
            self._stopwatch.record("prefill", seconds, call.prompt_tokens)
            self._unanswered[call.gateway] -= 1
        work.advance(call.task, num_tokens)
        if call.task.output_tokens == call.request.output_tokens:
            self._stopwatch.record("hold", seconds)
            work.remove(call.task)
            self._let_go(call, _first_stage(call))
        elif call.digest and call.task.output_tokens - call.admitted_with >= LEAST_RUN:
            for cache in self._stages[:PLACE]:
                cache.settle(call)
        self._report = None
        self._around.emit(call, num_tokens)


def _first_stage(call: Call) -> int:
    return DISK if call.digest else PLACE

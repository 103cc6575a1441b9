"""Allocation of a cache tier or of the batch: who is admitted, evicted or preempted.

`Allocator` decides, with no I/O and no clock, so that the simulator runs it too. `AsyncAllocator`
carries out its decisions on asyncio tasks. A key is an adapter's digest or, for places in the
batch, a request's id. docs/scheduling.md describes the policy.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from cachetools import TTLCache

from lorafleet_deployments.fairness.policy import (
    MIN_RUN_TOKENS,
    Allocation,
    Share,
    background_victims,
    fair_order,
    preemption_victims,
)
from lorafleet_deployments.runtime.streams import CancelScope
from lorafleet_store.fleet.load import effective_bytes

# Eviction scores halve after this many requests. Not seconds, so a quiet night forgets nothing.
HALF_LIFE = 1000
# After this many requests have overtaken a waiter, an adapter is drained to make room for it.
PATIENCE = 16
# After each further this many, one more is drained, since a long request may hold the first.
WIDEN_EVERY = 64
MIN_BACKOFF_S, MAX_BACKOFF_S = 0.25, 60
# An adapter that others were preempted for keeps its room for this long after each request.
# Otherwise a caller that pauses between requests would swap two adapters every time.
GRACE_S = 1
# Once background work holds this much of a tier, it evicts no hot adapter.
BACKGROUND_FRACTION = 0.25
HOT_S = 60  # after an interactive request. Not for ever, or a job could never fill an idle replica
DEFAULT_SHARE = Share("")


class EvictionScores:
    """Scores each adapter by its recent use times its reload cost. The lowest is evicted first.

    Scores outlive eviction, so an adapter that keeps coming back earns its place.
    """

    def __init__(self) -> None:
        self.kept: frozenset[str] = frozenset()  # an operator wants these warm
        self._scores: dict[str, float] = {}
        self._hot: TTLCache[str, bool] = TTLCache(math.inf, ttl=HOT_S)
        self._num_uses = 0

    def touch(self, digest: str, size_bytes: int) -> None:
        """Count one use of an adapter."""
        self._scores[digest] = self._scores.get(digest, 0) + effective_bytes(size_bytes)
        self._hot[digest] = True
        self._num_uses += 1
        if self._num_uses % HALF_LIFE == 0:
            cutoff = effective_bytes(0) / 32
            self._scores = {d: score / 2 for d, score in self._scores.items() if score > cutoff}

    def is_hot(self, digest: str) -> bool:
        return digest in self._hot or digest in self.kept

    def score(self, digest: str) -> float:
        """Return the score for slots, on which a kept adapter has no special claim."""
        return self._scores.get(digest, 0)

    def score_or_kept(self, digest: str) -> float:
        """Return the score for memory and disk, where a kept adapter is evicted last."""
        return math.inf if digest in self.kept else self._scores.get(digest, 0)


@dataclass(frozen=True, slots=True)
class Backoff:
    """How a request's earlier preemptions affect its next wait."""

    is_resumed: bool = False  # it goes ahead of its tenant's other waiters
    delay_s: float = 0  # how long it waits before it may preempt others

    def after_preemption(self, num_tokens: int) -> "Backoff":
        """Return the next backoff: none if the request had its minimum run, and otherwise double.

        Two tenants may each be over their share in a different tier, and would preempt each other
        without end.
        """
        delay_s = min(max(2 * self.delay_s, MIN_BACKOFF_S), MAX_BACKOFF_S)
        return Backoff(is_resumed=True, delay_s=0 if num_tokens >= MIN_RUN_TOKENS else delay_s)


NO_BACKOFF = Backoff()
NEVER_PREEMPTS = Backoff(delay_s=math.inf)


@dataclass(frozen=True, slots=True)
class Admit:
    """Every request that was waiting for this key may go on, once `evicted` are gone."""

    key: str
    evicted: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Preempt:
    """Every request that was admitted for this key must release it, and may then ask again."""

    key: str


@dataclass(slots=True)
class _Entry:
    """A key that is held or waited for."""

    size: int
    share: Share
    ref_count: int = 0
    num_background: int = 0  # of those references
    waiting_since: int = 0  # how many requests had been admitted when it began to wait
    is_protected: bool = True  # its requests have not had their minimum run
    may_preempt: bool = False  # at most once for each request
    has_preempted: bool = False  # the room that this frees is owed to it

    @property
    def is_background(self) -> bool:
        return self.num_background == self.ref_count


class Allocator:
    """Shares a fixed capacity between tenants by weight, counting references to each key.

    The tenant that uses least goes first. A waiter takes free room, then evicts idle adapters, and
    then preempts the requests of a tenant that is over its share.

    Failing those, it ages as requests for other adapters overtake it. The least busy adapters are
    then drained: they take no new requests until it is in. So it waits only for requests that were
    already running, and other traffic flows on.

    A key that only background requests want comes after all that. It is admitted only while no
    other waits, preempts nobody, and is preempted for any other, whoever's it is.
    """

    def __init__(
        self,
        capacity: int,
        score: Callable[[str], float],
        patience: float = PATIENCE,
        moving: Container[str] = (),  # being copied between two tiers, which cannot be interrupted
        has_grace_periods: bool = True,
        is_hot: Callable[[str], bool] = lambda key: False,  # so background work spares it
    ) -> None:
        self.capacity = capacity
        self.used = 0
        self.held: dict[str, _Entry] = {}  # busy or idle
        self.waiting: dict[str, _Entry] = {}  # oldest first
        self._score = score
        self._is_hot = is_hot
        self._moving = moving
        self._patience = patience
        self._has_grace_periods = has_grace_periods
        self._num_admitted = 0
        self._used_by: Counter[str] = Counter()  # by tenant, busy or idle
        self._busy: dict[str, _Entry] = {}  # with interactive requests, longest in use first
        self._in_background: dict[str, _Entry] = {}  # with background requests alone
        self._yielding: set[str] = set()  # those of them that are preempted, and not yet released
        self._idle: dict[str, _Entry] = {}  # least recently used first, which settles ties
        self._draining: set[str] = set()
        self._preempting: dict[str, str] = {}  # keys that are not yet released, with their tenants
        self._grace_periods: Counter[str] = Counter()  # that have begun and not ended

    @classmethod
    def for_batch(cls, num_places: int) -> "Allocator":
        """Return an allocator of places in the batch.

        Requests never share a place, so none overtakes another and waiters need not age. A place
        has nothing to reload, so it needs no score or grace period.
        """
        return cls(num_places, score=lambda key: 0, patience=math.inf, has_grace_periods=False)

    def request(
        self, key: str, size: int, share: Share = DEFAULT_SHARE, backoff: Backoff = NO_BACKOFF
    ) -> None:
        """Queue a request for a key."""
        if size > self.capacity:
            raise ValueError(f"{size} can never fit in {self.capacity}")
        entry = self.waiting.setdefault(key, _Entry(size, share))
        if entry.is_background and not share.is_background:  # its first interactive request
            entry.share, entry.waiting_since = share, self._num_admitted
            self.waiting[key] = self.waiting.pop(key)
        entry.ref_count += 1
        entry.num_background += share.is_background
        entry.may_preempt |= not (backoff.delay_s or share.is_background)
        if backoff.is_resumed and share.is_background == entry.is_background:
            self.waiting = {key: entry} | self.waiting

    def end_delay(self, key: str) -> None:
        """Let a waiter preempt others, now that its backoff has passed."""
        self.waiting[key].may_preempt = True

    def withdraw(self, key: str, is_background: bool = False) -> None:
        """Take back a request that has not been admitted."""
        self.waiting[key].ref_count -= 1
        self.waiting[key].num_background -= is_background
        if not self.waiting[key].ref_count:
            del self.waiting[key]

    def end_protection(self, key: str) -> None:
        """Record that a request for this key has generated MIN_RUN_TOKENS."""
        self.held[key].is_protected = False

    def release(self, key: str, is_background: bool = False) -> bool:
        """End an admitted request. If this returns True, call `end_grace` after GRACE_S."""
        entry = self.held[key]
        entry.ref_count -= 1
        entry.num_background -= is_background
        if not entry.is_background:
            return False
        entry.is_protected = True
        self._busy.pop(key, None)
        was_preempted = self._preempting.pop(key, None) is not None
        if entry.ref_count:
            self._in_background[key] = entry
            if was_preempted:
                self._yielding.add(key)
        else:
            self._in_background.pop(key, None)
            self._yielding.discard(key)
            self._idle[key] = entry
        is_owed = entry.has_preempted and not (was_preempted or is_background)
        if has_grace := self._has_grace_periods and is_owed:
            self._grace_periods[key] += 1
        return has_grace

    def end_grace(self, key: str) -> None:
        """End a grace period that `release` began."""
        self._grace_periods -= Counter([key])

    def remove(self, key: str) -> None:
        """Free the room of an idle key."""
        entry = self.held.pop(key)
        del self._idle[key]
        self.used -= entry.size
        self._used_by[entry.share.tenant] -= entry.size
        if not self._used_by[entry.share.tenant]:
            del self._used_by[entry.share.tenant]

    def admit(self) -> list[Admit | Preempt]:
        """Admit every waiter that fits, and preempt for others. Call it after any other change."""
        decisions: list[Admit | Preempt] = []
        draining = {*self._preempting, *self._yielding}
        coming = sum(self.held[key].size for key in self._yielding)  # and not yet claimed
        reserved = 0  # free room that is kept for an earlier waiter
        # Sizes and weights that have had their chance to preempt. Later waiters' tenants hold more.
        tried: set[tuple[int, float]] = set()
        blocked: set[str] = set()  # tenants
        for key in self._waiters_in_order():
            entry = self.waiting[key]
            tenant, kind = entry.share.tenant, (entry.size, entry.share.weight)
            if key in draining or (key not in self._busy and tenant in self._preempting.values()):
                continue

            # Take free room, and that of idle adapters.
            free = self.capacity - self.used - reserved
            needed = 0 if key in self.held else entry.size - free
            victims, lacking = self._pick_evictions(needed, self._spared_from(tenant, draining))
            if lacking <= 0:
                decisions.append(self._admit_key(key, victims))
                continue

            # Preempt background work.
            for victim in self._background_victims(lacking - coming):
                decisions.append(Preempt(victim))
                self._yielding.add(victim)
                draining.add(victim)
                coming += self.held[victim].size
            is_covered, coming = coming > 0, max(coming - lacking, 0)

            # Once that has gone, preempt a tenant that is over its share.
            entry.has_preempted &= bool(self._preempting or self._yielding)
            if entry.may_preempt and not (is_covered or self._preempting or kind in tried):
                decisions += self._preempt_for(entry, lacking)
                draining.update(self._preempting)
                tried.add(kind)

            # Reserve room for a waiter that has preempted or aged, and drain for one that has aged.
            overdue = self._num_admitted - entry.waiting_since - self._patience
            if entry.has_preempted or overdue >= 0:
                draining.update(victims)
                reserved += free
                if not entry.has_preempted:
                    lacking += entry.size * int(overdue // WIDEN_EVERY)
                    drainable = self._drainable_for(tenant, is_its_first=tenant not in blocked)
                    draining.update(self._pick(drainable, lacking, draining, self._drain_cost)[0])
            blocked.add(tenant)
        self._draining = draining
        if self.waiting and not self._has_interactive_waiters():
            decisions += self._admit_background()
        return decisions

    def victims_to_fit(self, key: str, size: int, spared: Container[str]) -> list[str] | None:
        """Return the idle keys to evict for this one to fit at once, or None if it cannot."""
        if self._has_interactive_waiters():
            return None
        needed = 0 if key in self.held else size - (self.capacity - self.used)
        victims, lacking = self._pick_evictions(needed, spared)
        return victims if lacking <= 0 else None

    def victims_to_free(self, size: int, spared: Container[str], partly: bool) -> list[str]:
        """Return the idle keys to evict to free this much: none if too few, unless `partly`."""
        victims, lacking = self._pick_evictions(size, spared)
        return victims if partly or lacking <= 0 else []

    def _has_interactive_waiters(self) -> bool:
        return not all(entry.is_background for entry in self.waiting.values())

    def _waiters_in_order(self, is_background: bool = False) -> list[str]:
        """Return one class's waiting keys in fair order, with those that have preempted first."""
        waiting = {key: e for key, e in self.waiting.items() if e.is_background == is_background}
        keys, busy = list(waiting), self._in_background if is_background else self._busy
        if len({entry.share.tenant for entry in waiting.values()}) > 1:
            waiters = (
                Allocation(key, entry.share, 0 if key in busy else entry.size)
                for key, entry in waiting.items()
            )
            keys = fair_order(waiters, _allocations(busy.items()))
        return sorted(keys, key=lambda key: not waiting[key].has_preempted)

    def _admit_background(self) -> list[Admit]:
        """Admit background waiters up to the first that does not fit, so that none is overtaken."""
        decisions = []
        for key in self._waiters_in_order(is_background=True):
            if key in self._yielding or key in self._preempting:
                continue
            size = self.waiting[key].size
            needed = 0 if key in self.held else size - (self.capacity - self.used)
            spared = self._spared_from_background(size) if needed > 0 else ()
            victims, lacking = self._pick_evictions(needed, spared)
            if lacking > 0:
                break
            decisions.append(self._admit_key(key, victims))
        return decisions

    def _spared_from_background(self, size: int) -> set[str]:
        """Return the idle keys that a background waiter of this size may not evict."""
        taken = sum(entry.size for entry in self._in_background.values())
        if not taken or taken + size <= BACKGROUND_FRACTION * self.capacity:
            return set()
        return set(filter(self._is_hot, self._idle))

    def _background_victims(self, lacking: int) -> list[str]:
        """Choose background keys to preempt: the least busy of those that are not moving."""
        held = (
            Allocation(key, entry.share._replace(is_background=True), entry.size)
            for key, entry in self._hardest_to_preempt_first(self._in_background)
            if key not in self._yielding
        )
        return background_victims(held, lacking)

    def _hardest_to_preempt_first(self, entries: dict[str, _Entry]) -> list[tuple[str, _Entry]]:
        return sorted(
            entries.items(), key=lambda item: (item[0] not in self._moving, -item[1].ref_count)
        )

    def _admit_key(self, key: str, victims: list[str]) -> Admit:
        entry = self.waiting.pop(key)
        for victim in victims:
            self.remove(victim)
        if key not in self.held:
            self.held[key] = _Entry(entry.size, entry.share, has_preempted=entry.has_preempted)
            self.used += entry.size
            self._used_by[entry.share.tenant] += entry.size
        held = self.held[key]
        held.share = entry.share
        held.ref_count += entry.ref_count
        held.num_background += entry.num_background
        self._idle.pop(key, None)
        if held.is_background:
            self._in_background[key] = held
        else:
            self._in_background.pop(key, None)
            self._busy[key] = held
        self._num_admitted += entry.ref_count - entry.num_background
        return Admit(key, tuple(victims))

    def _preempt_for(self, entry: _Entry, lacking: int) -> list[Preempt]:
        """Choose what to preempt. A tenant loses its least busy adapter that is not moving."""
        if self._used_by.keys() - {entry.share.tenant}:
            busy = self._hardest_to_preempt_first(self._busy)
            keys = preemption_victims(_allocations(busy), entry.share, entry.size, lacking)
            self._preempting = {key: self.held[key].share.tenant for key in keys}
        if self._preempting:
            entry.has_preempted, entry.may_preempt = True, False
        return [Preempt(key) for key in self._preempting]

    def _spared_from(self, tenant: str, draining: set[str]) -> set[str]:
        """Return the keys that this tenant may not evict.

        An adapter in a grace period is evicted only by its own tenant, or by one that runs nothing.
        """
        if self._grace_periods and any(each.share.tenant == tenant for each in self._busy.values()):
            in_grace = self._grace_periods.keys() & self._idle.keys()
            return draining | {key for key in in_grace if self.held[key].share.tenant != tenant}
        return draining

    def _drainable_for(self, tenant: str, is_its_first: bool) -> list[str]:
        """Return the keys that may be drained for one of this tenant's waiters.

        Other tenants' adapters are drained only for the first waiter of a tenant that uses none.
        """
        own = [key for key, entry in self._busy.items() if entry.share.tenant == tenant]
        return own if own or not is_its_first else list(self._busy)

    def _pick_evictions(self, needed: int, spared: Container[str]) -> tuple[list[str], int]:
        """Return idle keys to evict, and how much room would still be lacking.

        First go those that nobody has used for long, then those of tenants over their share, and
        then any, each by its score.
        """
        if needed <= 0 or not self._idle:
            return [], needed
        entries = chain(self._busy.values(), self.waiting.values())
        active = {
            each.share.tenant: each.share.weight for each in entries if not each.is_background
        }
        # All the tenants that are idle count as one more, or a lone one would have no limit.
        total_weight = sum(active.values()) * (1 + 1 / len(active)) if active else 1.0

        def cost(key: str) -> tuple[bool, bool, float]:
            (tenant, weight, _), score = self.held[key].share, self._score_per_size(key)
            is_within_share = self._used_by[tenant] <= self.capacity * weight / total_weight
            is_recent, is_kept = score > 0, score == math.inf
            return is_recent, is_kept or (is_recent and is_within_share), score

        return self._pick(self._idle, needed, spared, cost)

    def _pick(
        self, among: Iterable[str], needed: int, spared: Container[str], cost: Callable[[str], Any]
    ) -> tuple[list[str], int]:
        """Return the cheapest keys that would free this much, and what would still be lacking."""
        victims = []
        for key in sorted(among, key=cost):
            if key not in spared:
                victims.append(key)
                needed -= self.held[key].size
                if needed <= 0:
                    break
        return victims, needed

    def _score_per_size(self, key: str) -> float:
        return self._score(key) / self.held[key].size

    def _drain_cost(self, key: str) -> tuple[bool, int, float]:
        # One that is draining goes on doing so. If two alternated, neither would ever empty.
        return key not in self._draining, self.held[key].ref_count, self._score_per_size(key)


def _allocations(entries: Iterable[tuple[str, _Entry]]) -> list[Allocation[str]]:
    return [Allocation(key, entry.share, entry.size, entry.is_protected) for key, entry in entries]


@dataclass(frozen=True, eq=False)
class Requester:
    """A task that asks an `AsyncAllocator` for room."""

    share: Share
    preempt: Callable[[], None] = lambda: None  # tells it to release its room and ask again
    backoff: Backoff = NO_BACKOFF


@asynccontextmanager
async def preemptible(share: Share, backoff: Backoff) -> AsyncIterator[Requester]:
    """Yield a requester whose preemption cancels this block, which then ends with no error."""
    async with CancelScope() as scope:
        yield Requester(share, scope.cancel, backoff)


class AsyncAllocator:
    """Carries out an allocator's decisions: it wakes, preempts and evicts."""

    def __init__(
        self,
        allocator: Allocator,
        on_idle: Callable[[str], None],
        evict: Callable[[str], None] = lambda key: None,
    ) -> None:
        self._allocator = allocator
        self._on_idle = on_idle
        self._evict = evict
        self._next_admission: dict[str, asyncio.Event] = {}  # of each key that is waited for
        # Admitted or waiting, each with the event that admits it.
        self._requesters: dict[str, list[tuple[Requester, asyncio.Event]]] = {}

    @asynccontextmanager
    async def hold(self, key: str, size: int, requester: Requester) -> AsyncIterator[None]:
        """Wait for room for a key, and hold it for the length of the block."""
        self._allocator.request(key, size, requester.share, requester.backoff)
        admitted = self._next_admission.setdefault(key, asyncio.Event())
        self._requesters.setdefault(key, []).append((requester, admitted))
        try:
            self.admit()
            if not admitted.is_set():
                await self._wait(key, admitted, requester.backoff.delay_s)
            yield
        finally:
            self._release(key, requester, admitted)

    def end_protection(self, key: str) -> None:
        """Record that a request for this key has generated MIN_RUN_TOKENS."""
        self._allocator.end_protection(key)
        self.admit()

    def admit(self) -> None:
        """Carry out the allocator's decisions. Call it after any change to the allocator."""
        for decision in self._allocator.admit():
            if isinstance(decision, Preempt):
                for requester, admitted in self._requesters[decision.key]:
                    if admitted.is_set():
                        requester.preempt()
            else:
                for key in decision.evicted:
                    self._evict(key)
                self._next_admission.pop(decision.key).set()

    async def _wait(self, key: str, admitted: asyncio.Event, delay_s: float) -> None:
        if 0 < delay_s < math.inf:
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    await admitted.wait()
            if not admitted.is_set():
                self._allocator.end_delay(key)
                self.admit()
        await admitted.wait()

    def _release(self, key: str, requester: Requester, admitted: asyncio.Event) -> None:
        self._requesters[key].remove((requester, admitted))
        if not self._requesters[key]:
            del self._requesters[key]
        if admitted.is_set():
            if self._allocator.release(key, requester.share.is_background):
                asyncio.get_running_loop().call_later(GRACE_S, self._end_grace, key)
            if not self._allocator.held[key].ref_count:
                self._on_idle(key)
        else:
            self._allocator.withdraw(key, requester.share.is_background)
            if key not in self._allocator.waiting:
                del self._next_admission[key]
        self.admit()

    def _end_grace(self, key: str) -> None:
        self._allocator.end_grace(key)
        self.admit()

"""Allocation of a cache tier or of the batch: who is admitted, evicted or preempted."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Container, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lorafleet_deployments.fairness.policy import (
    MIN_RUN_TOKENS,
    Allocation,
    Share,
    fair_order,
    preemption_victims,
)
from lorafleet_store.fleet.load import effective_bytes

# What each adapter is worth keeping: how much it is used, times what a reload would take.


HALF_LIFE = 1000  # requests. Not seconds, so that a quiet night forgets nothing


class EvictionScores:
    """It remembers evicted adapters too, so one that keeps coming back earns its place."""

    def __init__(self) -> None:
        self.kept: frozenset[str] = frozenset()  # an operator wants these warm
        self._worth: dict[str, float] = {}
        self._num_uses = 0

    def touch(self, digest: str, size_bytes: int) -> None:
        self._worth[digest] = self._worth.get(digest, 0) + effective_bytes(size_bytes)
        self._num_uses += 1
        if self._num_uses % HALF_LIFE == 0:
            least = effective_bytes(0) / 32
            self._worth = {d: worth / 2 for d, worth in self._worth.items() if worth > least}

    def score(self, digest: str) -> float:
        return self._worth.get(digest, 0)

    def score_or_kept(self, digest: str) -> float:
        """For memory and disk, where a kept adapter goes last. It has no claim on a slot."""
        return math.inf if digest in self.kept else self._worth.get(digest, 0)


# Decides who gets room in one tier or in the batch, who is evicted, and who is paused.
#
# It does no I/O. A key is an adapter's digest or, for places in the batch, an answer's id.


PATIENCE = 16  # requests that may overtake a waiter before adapters are closed for it
WIDEN_EVERY = 64  # and then before one more is, since a long request may be holding the first
MIN_BACKOFF_S, MAX_BACKOFF_S = 0.25, 60
GRACE_S = 1  # or a caller that pauses between requests would swap two adapters at each
DEFAULT_SHARE = Share("")


@dataclass(frozen=True, slots=True)
class Backoff:
    """What a request's earlier pauses mean for its next wait."""

    is_resumed: bool = False  # it goes ahead of its tenant's others
    delay_s: float = 0  # before others may be paused for it

    def after_preemption(self, num_tokens: int) -> "Backoff":
        """It backs off unless it had its run. Two tenants may each be ahead in another tier."""
        backoff_s = min(max(2 * self.delay_s, MIN_BACKOFF_S), MAX_BACKOFF_S)
        return Backoff(is_resumed=True, delay_s=0 if num_tokens >= MIN_RUN_TOKENS else backoff_s)


NO_BACKOFF, NEVER_PREEMPTS = Backoff(), Backoff(delay_s=math.inf)


@dataclass(slots=True)
class _Entry:
    size: int
    share: Share
    users: int = 0
    since: int = 0  # how many requests had been admitted when it began to wait
    is_protected: bool = True  # in use, and not yet settled
    may_pause: bool = False  # others, once for each request
    is_owed: bool = False  # others have been paused for it


@dataclass(frozen=True, slots=True)
class Admit:
    """Every request that was waiting for this key may go on, once `evicted` are gone."""

    key: str
    evicted: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Preempt:
    """Every request that was admitted for this key must release it, and may then ask again."""

    key: str


class Allocator:
    """Counts references, and shares its room between tenants by weight.

    The tenant that uses least goes first. It gets free room, then that of idle adapters, and then
    that of a tenant further ahead, whose requests are paused.

    Failing those, it ages as requests for other adapters overtake it. Then the least busy adapters
    are closed to new requests until it is in. So it waits only for requests that were already
    running, and other traffic flows on.
    """

    def __init__(
        self,
        capacity: int,
        score: Callable[[str], float],
        patience: float = PATIENCE,
        moving: Container[str] = (),  # between two tiers, which cannot be interrupted
        has_graces: bool = True,
    ) -> None:
        self.capacity = capacity
        self.used = 0
        self.held: dict[str, _Entry] = {}
        self.waiting: dict[str, _Entry] = {}  # oldest first
        self._worth = score
        self._moving = moving
        self._patience = patience
        self._has_graces = has_graces
        self._num_admitted = 0
        self._used_by: Counter[str] = Counter()  # by tenant, idle or not
        self._busy: dict[str, _Entry] = {}  # longest in use first
        self._idle: dict[str, _Entry] = {}  # least recently used first, which settles ties
        self._closed: set[str] = set()
        self._pausing: dict[str, str] = {}  # with their tenants
        self._graces: Counter[str] = Counter()  # that have begun and not ended

    @classmethod
    def for_batch(cls, num_places: int) -> "Allocator":
        """Nobody overtakes by joining another's place, so nobody ages. Nor is one reloaded."""
        return cls(num_places, score=lambda key: 0, patience=math.inf, has_graces=False)

    def request(
        self, key: str, size: int, share: Share = DEFAULT_SHARE, backoff: Backoff = NO_BACKOFF
    ) -> None:
        if size > self.capacity:
            raise ValueError(f"{size} can never fit in {self.capacity}")
        claim = self.waiting.setdefault(key, _Entry(size, share, since=self._num_admitted))
        claim.users += 1
        claim.may_pause |= not backoff.delay_s
        if backoff.is_resumed:
            self.waiting = {key: claim} | self.waiting

    def end_delay(self, key: str) -> None:
        """A request has waited for as long as its standing asks."""
        self.waiting[key].may_pause = True

    def withdraw(self, key: str) -> None:
        """A request gave up before it was admitted."""
        self.waiting[key].users -= 1
        if not self.waiting[key].users:
            del self.waiting[key]

    def end_protection(self, key: str) -> None:
        """An admitted request has made LEAST_RUN tokens."""
        self.held[key].is_protected = False

    def release(self, key: str) -> bool:
        """An admitted request has ended. If true, call `end_grace` after GRACE_S."""
        claim = self.held[key]
        claim.users -= 1
        if claim.users:
            return False
        claim.is_protected = True
        self._idle[key] = self._busy.pop(key)
        was_paused = self._pausing.pop(key, None) is not None
        if has_grace := self._has_graces and claim.is_owed and not was_paused:
            self._graces[key] += 1
        return has_grace

    def end_grace(self, key: str) -> None:
        self._graces -= Counter([key])

    def remove(self, key: str) -> None:
        claim = self.held.pop(key)
        del self._idle[key]
        self.used -= claim.size
        self._used_by[claim.share.tenant] -= claim.size
        if not self._used_by[claim.share.tenant]:
            del self._used_by[claim.share.tenant]

    def admit(self) -> list[Admit | Preempt]:
        """Let in all who can go now. Call it after any other change."""
        decisions: list[Admit | Preempt] = []
        closed = set(self._pausing)
        promised = 0  # free room that is kept for an earlier waiter
        refused: set[tuple[int, float]] = set()  # later ones of such a size and weight hold more
        stuck: set[str] = set()  # tenants
        for key in self._in_turn():
            claim = self.waiting[key]
            tenant, kind = claim.share.tenant, (claim.size, claim.share.weight)
            if key in closed or (key not in self._busy and tenant in self._pausing.values()):
                continue
            free = self.capacity - self.used - promised
            room = 0 if key in self.held else claim.size - free
            victims, lacking = self._evictable(room, self._spared_from(tenant, closed))
            if lacking <= 0:
                decisions.append(self._let_in(key, victims))
                continue
            claim.is_owed &= bool(self._pausing)
            if claim.may_pause and not self._pausing and kind not in refused:
                decisions += self._pause_for(claim, lacking)
                closed.update(self._pausing)
                refused.add(kind)
            overdue = self._num_admitted - claim.since - self._patience
            if claim.is_owed or overdue >= 0:
                closed.update(victims)
                promised += free
                if not claim.is_owed:
                    lacking += claim.size * int(overdue // WIDEN_EVERY)
                    closable = self._closable_for(tenant, is_its_first=tenant not in stuck)
                    closed.update(self._pick(closable, lacking, closed, self._disruption)[0])
            stuck.add(tenant)
        self._closed = closed
        return decisions

    def in_the_way(self, key: str, size: int, spared: Container[str]) -> list[str] | None:
        """Whom to evict for an adapter to get in at once. None if it cannot without the spared."""
        if self.waiting:
            return None
        room = 0 if key in self.held else size - (self.capacity - self.used)
        victims, lacking = self._evictable(room, spared)
        return victims if lacking <= 0 else None

    def cheapest_idle(self, room: int, spared: Container[str], in_part: bool) -> list[str]:
        """Whom to evict to free this much. If that cannot be done, nobody, unless `in_part`."""
        victims, lacking = self._evictable(room, spared)
        return victims if in_part or lacking <= 0 else []

    def _in_turn(self) -> list[str]:
        keys = list(self.waiting)
        if len({claim.share.tenant for claim in self.waiting.values()}) > 1:
            waiters = (
                Allocation(key, claim.share, 0 if key in self._busy else claim.size)
                for key, claim in self.waiting.items()
            )
            keys = fair_order(waiters, _allocations(self._busy.items()))
        return sorted(keys, key=lambda key: not self.waiting[key].is_owed)

    def _let_in(self, key: str, victims: list[str]) -> Admit:
        claim = self.waiting.pop(key)
        for victim in victims:
            self.remove(victim)
        if key not in self.held:
            self.held[key] = _Entry(claim.size, claim.share, is_owed=claim.is_owed)
            self.used += claim.size
            self._used_by[claim.share.tenant] += claim.size
        held = self._busy[key] = self.held[key]
        held.share = claim.share
        held.users += claim.users
        self._idle.pop(key, None)
        self._num_admitted += claim.users
        return Admit(key, tuple(victims))

    def _pause_for(self, claim: _Entry, lacking: int) -> list[Preempt]:
        """Of a tenant's adapters, the least busy that is not moving counts as its youngest."""
        if self._used_by.keys() - {claim.share.tenant}:
            busy = sorted(
                self._busy.items(), key=lambda item: (item[0] not in self._moving, -item[1].users)
            )
            keys = preemption_victims(_allocations(busy), claim.share, claim.size, lacking)
            self._pausing = {key: self.held[key].share.tenant for key in keys}
        if self._pausing:
            claim.is_owed, claim.may_pause = True, False
        return [Preempt(key) for key in self._pausing]

    def _spared_from(self, tenant: str, closed: set[str]) -> set[str]:
        """An adapter in its grace gives way only to its own tenant, or to one that uses nothing."""
        if self._graces and any(claim.share.tenant == tenant for claim in self._busy.values()):
            in_grace = self._graces.keys() & self._idle.keys()
            return closed | {key for key in in_grace if self.held[key].share.tenant != tenant}
        return closed

    def _closable_for(self, tenant: str, is_its_first: bool) -> list[str]:
        """Other tenants' adapters are closed only for the first waiter of one that uses none."""
        own = [key for key, claim in self._busy.items() if claim.share.tenant == tenant]
        return own if own or not is_its_first else list(self._busy)

    def _evictable(self, room: int, spared: Container[str]) -> tuple[list[str], int]:
        """Those that nobody has used for long, then those of tenants over their share, then any."""
        if room <= 0 or not self._idle:
            return [], room
        active = dict(claim.share for claim in chain(self._busy.values(), self.waiting.values()))
        # All the tenants that are idle count as one more, or a lone one would have no limit.
        total_weight = sum(active.values()) * (1 + 1 / len(active)) if active else 1.0

        def cost(key: str) -> tuple[bool, bool, float]:
            (tenant, weight), loss = self.held[key].share, self._loss(key)
            is_within = self._used_by[tenant] <= self.capacity * weight / total_weight
            is_remembered, is_kept = loss > 0, loss == math.inf
            return is_remembered, is_kept or (is_remembered and is_within), loss

        return self._pick(self._idle, room, spared, cost)

    def _pick(
        self, among: Iterable[str], room: int, closed: Container[str], cost: Callable[[str], Any]
    ) -> tuple[list[str], int]:
        """The cheapest adapters that would free this much room, and what would still be lacking."""
        victims = []
        for key in sorted(among, key=cost):
            if key not in closed:
                victims.append(key)
                room -= self.held[key].size
                if room <= 0:
                    break
        return victims, room

    def _loss(self, key: str) -> float:
        return self._worth(key) / self.held[key].size

    def _disruption(self, key: str) -> tuple[bool, int, float]:
        # One that is closed stays so. If two took turns, neither would ever drain.
        return key not in self._closed, self.held[key].users, self._loss(key)


def _allocations(claims: Iterable[tuple[str, _Entry]]) -> list[Allocation[str]]:
    return [Allocation(key, claim.share, claim.size, claim.is_protected) for key, claim in claims]


# Waits for a ledger's room, and pauses whoever the ledger says must give way.


@dataclass(frozen=True, eq=False)
class Requester:
    share: Share
    pause: Callable[[], None] = lambda: None  # asks it to let go, and to ask again
    backoff: Backoff = NO_BACKOFF


@asynccontextmanager
async def preemptible(share: Share, backoff: Backoff) -> AsyncIterator[Requester]:
    """Pausing the holder cancels this block, which then ends with no error."""

    def pause() -> None:
        if not scope.expired():
            scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            yield Requester(share, pause, backoff)
    except TimeoutError:
        if not scope.expired():
            raise


class AsyncAllocator:
    def __init__(
        self,
        ledger: Allocator,
        on_idle: Callable[[str], None],
        evict: Callable[[str], None] = lambda key: None,
    ) -> None:
        self._ledger = ledger
        self._on_idle = on_idle
        self._evict = evict
        self._turns: dict[str, asyncio.Event] = {}
        self._holders: dict[str, list[tuple[Requester, asyncio.Event]]] = {}  # admitted or waiting

    @asynccontextmanager
    async def hold(self, key: str, size: int, holder: Requester) -> AsyncIterator[None]:
        self._ledger.request(key, size, holder.share, holder.backoff)
        turn = self._turns.setdefault(key, asyncio.Event())
        self._holders.setdefault(key, []).append((holder, turn))
        try:
            self.admit()
            if not turn.is_set():
                await self._wait(key, turn, holder.backoff.delay_s)
            yield
        finally:
            self._leave(key, holder, turn)

    def end_protection(self, key: str) -> None:
        self._ledger.end_protection(key)
        self.admit()

    def admit(self) -> None:
        """Call it after any change to the ledger."""
        for decision in self._ledger.admit():
            if isinstance(decision, Preempt):
                for holder, turn in self._holders[decision.key]:
                    if turn.is_set():
                        holder.pause()
            else:
                for key in decision.evicted:
                    self._evict(key)
                self._turns.pop(decision.key).set()

    async def _wait(self, key: str, turn: asyncio.Event, delay_s: float) -> None:
        if 0 < delay_s < math.inf:
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    await turn.wait()
            if not turn.is_set():
                self._ledger.end_delay(key)
                self.admit()
        await turn.wait()

    def _end_grace(self, key: str) -> None:
        self._ledger.end_grace(key)
        self.admit()

    def _leave(self, key: str, holder: Requester, turn: asyncio.Event) -> None:
        self._holders[key].remove((holder, turn))
        if not self._holders[key]:
            del self._holders[key]
        if turn.is_set():
            if self._ledger.release(key):
                asyncio.get_running_loop().call_later(GRACE_S, self._end_grace, key)
            if not self._ledger.held[key].users:
                self._on_idle(key)
        else:
            self._ledger.withdraw(key)
            if key not in self._ledger.waiting:
                del self._turns[key]
        self.admit()

"""Decides who gets room in one tier or in the batch, who is evicted, and who is paused.

It does no I/O. A key is an adapter's digest or, for places in the batch, an answer's id.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lorafleet_deployments.sharing.shares import LEAST_RUN, Holding, Share, giving_way, in_turn

PATIENCE = 16  # requests that may overtake a waiter before adapters are closed for it
WIDEN_EVERY = 64  # and then before one more is, since a long request may be holding the first
LEAST_BACKOFF_S, MOST_BACKOFF_S = 0.25, 60
GRACE_S = 1  # or a caller that pauses between requests would swap two adapters at each
ANYONE = Share("")


@dataclass(frozen=True, slots=True)
class Standing:
    """What a request's earlier pauses mean for its next wait."""

    is_resumed: bool = False  # it goes ahead of its tenant's others
    delay_s: float = 0  # before others may be paused for it

    def after_pause(self, num_tokens: int) -> "Standing":
        """It backs off unless it had its run. Two tenants may each be ahead in another tier."""
        backoff_s = min(max(2 * self.delay_s, LEAST_BACKOFF_S), MOST_BACKOFF_S)
        return Standing(is_resumed=True, delay_s=0 if num_tokens >= LEAST_RUN else backoff_s)


ARRIVING, WARMING = Standing(), Standing(delay_s=math.inf)


@dataclass(slots=True)
class Claim:
    size: int
    share: Share
    users: int = 0
    since: int = 0  # how many requests had been admitted when it began to wait
    is_new: bool = True  # in use, and not yet settled
    may_pause: bool = False  # others, once for each request
    is_owed: bool = False  # others have been paused for it


@dataclass(frozen=True, slots=True)
class Admission:
    """Every request that was waiting for this key may go on, once `evicted` are gone."""

    key: str
    evicted: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Pause:
    """Every request that was admitted for this key must release it, and may then ask again."""

    key: str


class Ledger:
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
        worth: Callable[[str], float],
        patience: float = PATIENCE,
        moving: Container[str] = (),  # between two tiers, which cannot be interrupted
        has_graces: bool = True,
    ) -> None:
        self.capacity = capacity
        self.used = 0
        self.held: dict[str, Claim] = {}
        self.waiting: dict[str, Claim] = {}  # oldest first
        self._worth = worth
        self._moving = moving
        self._patience = patience
        self._has_graces = has_graces
        self._num_admitted = 0
        self._used_by: Counter[str] = Counter()  # by tenant, idle or not
        self._busy: dict[str, Claim] = {}  # longest in use first
        self._idle: dict[str, Claim] = {}  # least recently used first, which settles ties
        self._closed: set[str] = set()
        self._pausing: dict[str, str] = {}  # with their tenants
        self._graces: Counter[str] = Counter()  # that have begun and not ended

    @classmethod
    def of_places(cls, num_places: int) -> "Ledger":
        """Nobody overtakes by joining another's place, so nobody ages. Nor is one reloaded."""
        return cls(num_places, worth=lambda key: 0, patience=math.inf, has_graces=False)

    def request(
        self, key: str, size: int, share: Share = ANYONE, standing: Standing = ARRIVING
    ) -> None:
        if size > self.capacity:
            raise ValueError(f"{size} can never fit in {self.capacity}")
        claim = self.waiting.setdefault(key, Claim(size, share, since=self._num_admitted))
        claim.users += 1
        claim.may_pause |= not standing.delay_s
        if standing.is_resumed:
            self.waiting = {key: claim} | self.waiting

    def end_delay(self, key: str) -> None:
        """A request has waited for as long as its standing asks."""
        self.waiting[key].may_pause = True

    def withdraw(self, key: str) -> None:
        """A request gave up before it was admitted."""
        self.waiting[key].users -= 1
        if not self.waiting[key].users:
            del self.waiting[key]

    def settle(self, key: str) -> None:
        """An admitted request has made LEAST_RUN tokens."""
        self.held[key].is_new = False

    def release(self, key: str) -> bool:
        """An admitted request has ended. If true, call `end_grace` after GRACE_S."""
        claim = self.held[key]
        claim.users -= 1
        if claim.users:
            return False
        claim.is_new = True
        self._idle[key] = self._busy.pop(key)
        was_paused = self._pausing.pop(key, None) is not None
        if has_grace := self._has_graces and claim.is_owed and not was_paused:
            self._graces[key] += 1
        return has_grace

    def end_grace(self, key: str) -> None:
        self._graces -= Counter([key])

    def forget(self, key: str) -> None:
        claim = self.held.pop(key)
        del self._idle[key]
        self.used -= claim.size
        self._used_by[claim.share.tenant] -= claim.size
        if not self._used_by[claim.share.tenant]:
            del self._used_by[claim.share.tenant]

    def admit(self) -> list[Admission | Pause]:
        """Let in all who can go now. Call it after any other change."""
        decisions: list[Admission | Pause] = []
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
                Holding(key, claim.share, 0 if key in self._busy else claim.size)
                for key, claim in self.waiting.items()
            )
            keys = in_turn(waiters, _holdings(self._busy.items()))
        return sorted(keys, key=lambda key: not self.waiting[key].is_owed)

    def _let_in(self, key: str, victims: list[str]) -> Admission:
        claim = self.waiting.pop(key)
        for victim in victims:
            self.forget(victim)
        if key not in self.held:
            self.held[key] = Claim(claim.size, claim.share, is_owed=claim.is_owed)
            self.used += claim.size
            self._used_by[claim.share.tenant] += claim.size
        held = self._busy[key] = self.held[key]
        held.share = claim.share
        held.users += claim.users
        self._idle.pop(key, None)
        self._num_admitted += claim.users
        return Admission(key, tuple(victims))

    def _pause_for(self, claim: Claim, lacking: int) -> list[Pause]:
        """Of a tenant's adapters, the least busy that is not moving counts as its youngest."""
        if self._used_by.keys() - {claim.share.tenant}:
            busy = sorted(
                self._busy.items(), key=lambda item: (item[0] not in self._moving, -item[1].users)
            )
            keys = giving_way(_holdings(busy), claim.share, claim.size, lacking)
            self._pausing = {key: self.held[key].share.tenant for key in keys}
        if self._pausing:
            claim.is_owed, claim.may_pause = True, False
        return [Pause(key) for key in self._pausing]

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


def _holdings(claims: Iterable[tuple[str, Claim]]) -> list[Holding[str]]:
    return [Holding(key, claim.share, claim.size, claim.is_new) for key, claim in claims]

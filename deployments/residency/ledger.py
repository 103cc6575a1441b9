"""Decides who gets room in one tier, and who is evicted. It does no I/O."""

from collections import OrderedDict
from dataclasses import dataclass


@dataclass
class Claim:
    size: int
    users: int = 0


@dataclass(frozen=True)
class Admission:
    """Every request that was waiting for this adapter may go on, once `evicted` are gone."""

    digest: str
    evicted: tuple[str, ...] = ()


class Ledger:
    """Counts references, and evicts the least recently used adapter that has none.

    Adapters wait in order of arrival. When the idle ones cannot make room for a waiter, the least
    busy are closed to new requests until it is in. So a wait lasts no longer than the requests
    that were already running, and traffic to the other adapters flows on.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.held: OrderedDict[str, Claim] = OrderedDict()  # least recently used first
        self.waiting: dict[str, Claim] = {}  # oldest first

    def request(self, digest: str, size: int) -> None:
        if size > self.capacity:
            raise ValueError(f"{size} can never fit in {self.capacity}")
        self.waiting.setdefault(digest, Claim(size)).users += 1

    def withdraw(self, digest: str) -> None:
        """A request gave up before it was admitted."""
        self.waiting[digest].users -= 1
        if not self.waiting[digest].users:
            del self.waiting[digest]

    def release(self, digest: str) -> None:
        """An admitted request has ended."""
        self.held[digest].users -= 1
        self.held.move_to_end(digest)

    def forget(self, digest: str) -> None:
        self.used -= self.held.pop(digest).size

    def admit(self) -> list[Admission]:
        """Let in all who can go now. Call it after any other change."""
        admissions = []
        closed: set[str] = set()
        promised = 0  # free room that is kept for an earlier waiter
        for digest, claim in list(self.waiting.items()):
            if digest in closed:
                continue
            victims: list[str] = []
            if digest not in self.held:
                free = self.capacity - self.used - promised
                victims, enough = self._victims(claim.size - free, closed)
                if not enough or any(self.held[victim].users for victim in victims):
                    closed.update(victims)
                    promised += free
                    continue
                for victim in victims:
                    self.forget(victim)
                self.held[digest] = Claim(claim.size)
                self.used += claim.size
            self.held[digest].users += self.waiting.pop(digest).users
            admissions.append(Admission(digest, tuple(victims)))
        return admissions

    def _victims(self, room: int, closed: set[str]) -> tuple[list[str], bool]:
        """The least busy adapters that would free this much room, and whether they suffice."""
        victims: list[str] = []
        if room > 0:
            open_to_all = (digest for digest in self.held if digest not in closed)
            for digest in sorted(open_to_all, key=lambda digest: self.held[digest].users):
                victims.append(digest)
                room -= self.held[digest].size
                if room <= 0:
                    break
        return victims, room <= 0

"""One tier of a modelled replica, or its places in the batch: carries out a ledger's decisions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from lorafleet_cluster.simulation.call import Call
from lorafleet_cluster.simulation.clock import Clock
from lorafleet_deployments.residency.ledger import GRACE_S, Ledger, Pause


@dataclass
class Cache:
    ledger: Ledger
    claim: Callable[[Call], tuple[str, int]]  # its key and size
    then: Callable[[Call], None]  # where a request goes once it has its room
    pause: Callable[[Call], None]
    clock: Clock
    # Starts a load, and calls back at its end. Places have nothing to load, or to keep.
    load: Callable[[Call, Callable[[], None]], None] | None = None
    evict: Callable[[str], None] = lambda key: None
    _waiting: dict[str, list[Call]] = field(default_factory=dict)
    _admitted: dict[str, dict[Call, None]] = field(default_factory=dict)
    _loading: dict[str, list[Call]] = field(default_factory=dict)
    _loaded: set[str] = field(default_factory=set)

    def enter(self, call: Call) -> None:
        key, size = self.claim(call)
        self.ledger.request(key, size, call.share, call.standing)
        self._waiting.setdefault(key, []).append(call)
        self._admit()

    def withdraw(self, call: Call) -> bool:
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

    def end_delay(self, call: Call) -> None:
        key, _ = self.claim(call)
        if call in self._waiting.get(key, ()):
            self.ledger.end_delay(key)
            self._admit()

    def settle(self, call: Call) -> None:
        self.ledger.settle(self.claim(call)[0])
        self._admit()

    def leave(self, call: Call) -> None:
        key, _ = self.claim(call)
        del self._admitted[key][call]
        if self.ledger.release(key):
            self.clock.after(GRACE_S, partial(self._end_grace, key))
        if not self._admitted[key]:
            del self._admitted[key]
            if not self.load:
                self.ledger.forget(key)
        self._admit()

    def drop(self, digest: str) -> None:
        """Evict an idle adapter, because the tier below is evicting it."""
        if digest in self._loaded:
            self.ledger.forget(digest)
            self._evict(digest)
            self._admit()

    def _end_grace(self, key: str) -> None:
        self.ledger.end_grace(key)
        self._admit()

    def _admit(self) -> None:
        for decision in self.ledger.admit() if self._waiting else ():
            if isinstance(decision, Pause):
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

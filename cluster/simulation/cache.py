"""One tier of a modelled replica: carries out its ledger's decisions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from cluster.simulation.call import Call
from deployments.residency.ledger import Ledger


@dataclass
class Cache:
    ledger: Ledger
    load: Callable[[Call, Callable[[], None]], None]  # starts a load, and calls back at its end
    evict: Callable[[str], None]
    then: Callable[[Call], None]  # where a request goes once its adapter is here
    counts_bytes: bool = True
    _waiting: dict[str, list[Call]] = field(default_factory=dict)
    _loading: dict[str, list[Call]] = field(default_factory=dict)
    _loaded: set[str] = field(default_factory=set)

    def enter(self, call: Call) -> None:
        assert call.digest
        self.ledger.request(call.digest, call.size_bytes if self.counts_bytes else 1)
        self._waiting.setdefault(call.digest, []).append(call)
        self._admit()

    def leave(self, digest: str) -> None:
        self.ledger.release(digest)
        if self._waiting:
            self._admit()

    def drop(self, digest: str) -> None:
        """Evict an idle adapter, because the tier below is evicting it."""
        if digest in self._loaded:
            self.ledger.forget(digest)
            self._evict(digest)
            self._admit()

    def _admit(self) -> None:
        for admission in self.ledger.admit():
            for victim in admission.evicted:
                self._evict(victim)
            digest = admission.digest
            calls = self._waiting.pop(digest)
            if digest in self._loaded:
                for call in calls:
                    self.then(call)
            elif digest in self._loading:
                self._loading[digest] += calls
            else:
                self._loading[digest] = calls
                self.load(calls[0], partial(self._arrive, digest))

    def _arrive(self, digest: str) -> None:
        self._loaded.add(digest)
        for call in self._loading.pop(digest):
            self.then(call)

    def _evict(self, digest: str) -> None:
        self._loaded.remove(digest)
        self.evict(digest)

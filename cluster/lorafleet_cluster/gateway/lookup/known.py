"""Redis's last answers, for when it gives none."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from functools import partial
from typing import Generic, TypeVar

import redis
from cachetools import LRUCache

from lorafleet.errors import LorafleetError
from lorafleet_cluster.gateway.lookup.contact import Contact, Subject

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

SIZE = 50_000


class Known(Generic[K, V]):
    """An answer is renewed when its subject changes, so an outage revives no revoked key."""

    def __init__(
        self,
        contact: Contact,
        look_up: Callable[[K], Awaitable[V]],
        subject_of: Callable[[K, V], Subject],
    ) -> None:
        self._contact = contact
        self._look_up = look_up
        self._subject_of = subject_of
        self._subjects: LRUCache[K, Subject] = LRUCache(SIZE)
        self._answers: LRUCache[Subject, dict[K, V]] = LRUCache(SIZE)
        self._asking: dict[object, set[Subject]] = {}  # what has changed during each look-up
        contact.listeners.append(self._renew)

    async def get(self, key: K) -> V:
        if key not in self._beside(key):
            return await self._learn(key)
        return await self._contact.ask(partial(self._learn, key), partial(self._recall, key))

    async def _learn(self, key: K) -> V:
        await self._contact.begin()  # a new gateway's first calls can outrun its first beat
        changed = self._asking[token := object()] = set()
        try:
            value = await self._look_up(key)
        except LorafleetError:
            self._beside(key).pop(key, None)
            raise
        finally:
            del self._asking[token]
        if (subject := self._subject_of(key, value)) not in changed:
            self._subjects[key] = subject
            self._answers.setdefault(subject, {})[key] = value
        return value

    def _recall(self, key: K) -> V:
        if key not in (answers := self._beside(key)):
            raise redis.ConnectionError("It changed just before Redis was lost.")
        return answers[key]

    def _beside(self, key: K) -> dict[K, V]:
        """The answers on the same subject."""
        subject = self._subjects.get(key)
        return self._answers.get(subject, {}) if subject else {}

    async def _renew(self, subjects: set[Subject]) -> None:
        for changed in self._asking.values():
            changed |= subjects
        keys = [key for subject in subjects for key in self._answers.pop(subject, {})]
        await asyncio.gather(*map(self._learn, keys), return_exceptions=True)

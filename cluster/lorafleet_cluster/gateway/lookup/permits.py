"""Withdraws the permits of calls under way, when their key or their tenant ceases to stand."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import redis
from cachetools import TTLCache

from lorafleet.errors import AuthenticationError, LorafleetError
from lorafleet_cluster.gateway.lookup.contact import Contact, Subject
from lorafleet_cluster.gateway.lookup.permit import Permit
from lorafleet_store.keys import Grant

# A call may be let in just after a change, on an answer from before it: one that was remembered,
# or slow to come. So what has changed is checked at each beat for this long.
DOUBT_S = 30

Refusals = tuple[LorafleetError | None, LorafleetError | None]  # of the key, and of its tenant


class Permits:
    def __init__(
        self,
        contact: Contact,
        refusals: Callable[[str, Grant], Awaitable[Refusals]],
        forget: Callable[[], None],
    ) -> None:
        """`refusals` takes a key's hash and grant, and may answer from memory until `forget`."""
        self._refusals = refusals
        self._forget = forget
        self._open: dict[Subject, dict[Permit, str]] = {}  # with their keys' hashes
        self._doubted: TTLCache[Subject, None] = TTLCache(100_000, DOUBT_S)
        self._unchecked: set[Subject] = set()  # as Redis failed, for however long that lasts
        contact.listeners.append(self._review)

    def issue(self, key_hash: str, grant: Grant, weight: float) -> Permit:
        return Permit(grant, lambda permit: self._watching(key_hash, permit), weight)

    def withdraw_all(self, refusal: LorafleetError) -> None:
        for permits in self._open.values():
            for permit in permits:
                permit.withdraw(refusal, spare_running=False)

    @contextmanager
    def _watching(self, key_hash: str, permit: Permit) -> Iterator[None]:
        grant, expiry = permit.grant, None
        if grant.expires:
            left_s = (grant.expires - datetime.now(UTC)).total_seconds()
            expiry = asyncio.get_running_loop().call_later(left_s, _expire, permit)
        subjects = {(grant.tenant, grant.tenant), (grant.tenant, grant.id)}
        for subject in subjects:
            self._open.setdefault(subject, {})[permit] = key_hash
        try:
            yield
        finally:
            if expiry:
                expiry.cancel()
            for subject in subjects:
                del self._open[subject][permit]
                if not self._open[subject]:
                    del self._open[subject]

    async def _review(self, changed: set[Subject]) -> None:
        changed, self._unchecked = changed | self._unchecked, set()
        self._doubted.update(dict.fromkeys(changed))
        if any(subject in self._open for subject in changed):
            self._forget()
        grants = {
            key_hash: permit.grant
            for subject, permits in self._open.items()
            if subject in self._doubted
            for permit, key_hash in permits.items()
        }
        await asyncio.gather(*(self._check(*each) for each in grants.items()))

    async def _check(self, key_hash: str, grant: Grant) -> None:
        subject = (grant.tenant, grant.id)
        try:
            of_key, of_tenant = await self._refusals(key_hash, grant)
        except redis.RedisError:
            self._unchecked.add(subject)
            return
        if refusal := of_key or of_tenant:
            for permit, its_hash in self._open.get(subject, {}).items():
                if its_hash == key_hash:  # a new first key has the id of the old one
                    permit.withdraw(refusal, spare_running=not of_tenant)


def expired(grant: Grant) -> AuthenticationError:
    return AuthenticationError(
        f"The API key expired at {grant.expires:%Y-%m-%d %H:%M:%S} UTC. Ask for a new one."
    )


def _expire(permit: Permit) -> None:
    permit.withdraw(expired(permit.grant), spare_running=True)

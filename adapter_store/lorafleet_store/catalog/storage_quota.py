"""Reserves a tenant's `stored_bytes` quota for the pushes under way, across all gateways.

tenant:T:reserved    hash: push -> `BYTES EXPIRY`, expiring. A push's gateway renews its entry
"""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import redis

from lorafleet.errors import QuotaExceededError
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import NOW, Database, tenant_key
from lorafleet_store.tenants.tenants import Tenants

LEASE_S = 30
RETRY_S = 5

PRELUDE = f"""{NOW}
local reserved, push = KEYS[1], ARGV[1]
local function lease(size)
    redis.call('HSET', reserved, push, size .. ' ' .. (now + {LEASE_S}))
    redis.call('EXPIRE', reserved, {LEASE_S})
end
"""
# Returns nothing, or on a refusal the bytes that are stored and those reserved by other pushes.
# A refused push loses its reservation in the same step, so two cannot refuse each other.
RESERVE = f"""{PRELUDE}
local size, quota, may_repeat = tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4] == '1'
local stored, others = tonumber(redis.call('GET', KEYS[2]) or 0), 0
redis.call('HDEL', reserved, push)
local entries = redis.call('HGETALL', reserved)
for i = 1, #entries, 2 do
    local bytes, lapses = entries[i + 1]:match('(%S+) (%S+)')
    if tonumber(lapses) > now then others = others + bytes
    else redis.call('HDEL', reserved, entries[i]) end
end
if size > 0 and stored + others + size > quota and not (may_repeat and others == 0) then
    return {{stored, others}}
end
lease(ARGV[2])
"""
RENEW = f"""{PRELUDE}
local entry = redis.call('HGET', reserved, push)
if entry then lease(entry:match('%S+')) end
"""


@dataclass(frozen=True)
class StorageReservation:
    """Identifies one push's share of the quota."""

    tenant: str
    name: str  # of the adapter
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class StorageQuota:
    def __init__(self, database: Database) -> None:
        self._database = database

    @asynccontextmanager
    async def reserve(self, tenant: str, name: str) -> AsyncIterator[StorageReservation | None]:
        """Yields an empty reservation and renews it until exit. None: the tenant has no quota."""
        if (await Tenants(self._database).require(tenant)).quotas.stored_bytes is None:
            yield None
            return
        reservation, has_ended = StorageReservation(tenant, name), asyncio.Event()
        renewing = asyncio.create_task(self._renew_until(reservation, has_ended))
        try:
            yield reservation
        finally:
            has_ended.set()
            await asyncio.shield(renewing)

    async def declare(self, reservation: StorageReservation, size: int) -> None:
        """Reserves bytes for files of which only the size is known.

        They may repeat an existing version, which costs nothing. So one push at a time may exceed
        the quota here, if it is no larger than such a version.
        """
        tenant, may_repeat = reservation.tenant, False
        quota = (await Tenants(self._database).require(tenant)).quotas.stored_bytes
        stored = int(await self._database.get(tenant_key(tenant, "stored_bytes")) or 0)
        if quota is not None and stored + size > quota:  # only then are all the versions read
            adapter = await Catalog(self._database).adapter(tenant, reservation.name)
            versions = adapter.versions.values() if adapter else ()
            may_repeat = any(size <= version.pushed_bytes for version in versions)
        await self._reserve(reservation, size, may_repeat)

    async def settle(self, reservation: StorageReservation, size: int) -> None:
        """Reserves the bytes that the push is now known to add, before they are stored."""
        await self._reserve(reservation, size, may_repeat=False)

    async def _reserve(self, reservation: StorageReservation, size: int, may_repeat: bool) -> None:
        tenant = reservation.tenant
        if (quota := (await Tenants(self._database).require(tenant)).quotas.stored_bytes) is None:
            return
        keys = (_reserved_key(tenant), tenant_key(tenant, "stored_bytes"))
        arguments = (reservation.id, size, quota, int(may_repeat))
        if refusal := await self._database.eval(RESERVE, len(keys), *keys, *arguments):
            stored, others = refusal
            if not may_repeat and stored + size > quota:
                raise storage_quota_exceeded(stored, size, quota)
            raise QuotaExceededError(
                f"This tenant stores {stored:,} bytes and is pushing {others:,}, and {size:,} more "
                f"would pass its quota `stored_bytes` of {quota:,}. Try again when those pushes "
                "have ended.",
                quota="stored_bytes",
                retry_after=RETRY_S,
            )

    async def _renew_until(self, reservation: StorageReservation, has_ended: asyncio.Event) -> None:
        """Renews a reservation, and then releases it. If Redis is down, it expires instead."""
        reserved = _reserved_key(reservation.tenant)
        while not has_ended.is_set():
            try:
                await asyncio.wait_for(has_ended.wait(), LEASE_S / 6)
            except TimeoutError:
                with suppress(redis.RedisError):
                    await self._database.eval(RENEW, 1, reserved, reservation.id)
        with suppress(redis.RedisError):
            await self._database.hdel(reserved, reservation.id)


def storage_quota_exceeded(stored: int, more: int, quota: int) -> QuotaExceededError:
    return QuotaExceededError(
        f"This tenant stores {stored:,} bytes, and {more:,} more would pass its quota "
        f"`stored_bytes` of {quota:,}. Try again after pruning versions or deleting files, or "
        "ask the operator for more.",
        quota="stored_bytes",
    )


def _reserved_key(tenant: str) -> str:
    return tenant_key(tenant, "reserved")

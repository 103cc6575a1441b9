"""Moves closed days of usage and audit events from Redis to the archive.

archive:lock    which gateway is moving a day, expiring. It only saves duplicate work
"""

import asyncio
import logging
import time
import uuid
from datetime import UTC, datetime, timedelta

import redis

from lorafleet.errors import LorafleetError
from lorafleet_store.archive.audit import AuditArchive
from lorafleet_store.archive.usage import UsageArchive
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import (
    EVEN_IF_FULL,
    FLEET_KEY,
    FORMAT_VERSION,
    Database,
    migrate,
    redis_key,
)

logger = logging.getLogger(__name__)

PERIOD_S = 60
UPGRADE_S = 3600  # for which a new release leaves format 2 alone, so that it can be rolled back
LOCK_KEY, LOCK_S = redis_key("archive", "lock"), 300
USAGE_DELAY = timedelta(hours=1)  # after its day, so that late counts seldom need a second part
AUDIT_DELAY = timedelta(days=1)  # for a gateway that was cut off to hear of what changed

ACQUIRE_LOCK = f"""{EVEN_IF_FULL}
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return false end
return redis.call('SET', KEYS[1], ARGV[1], 'EX', {LOCK_S})
"""


class Archiver:
    """Both archives, and the loop that fills them. Every gateway runs one."""

    def __init__(self, database: Database, store: BlobStore) -> None:
        self.is_behind = False
        self.usage = UsageArchive(database, store)
        self.audit = AuditArchive(database, store)
        self._database = database
        self._store = store
        self._id = uuid.uuid4().hex

    async def archive(self, now: datetime) -> None:
        """Moves the days that are closed at `now`, oldest first. It works even if Redis is full."""
        await migrate(self._database)  # first, so that no earlier release starts on a part of it
        await self._move_days(self.usage, now - USAGE_DELAY)
        if await self._move_days(self.audit, now - AUDIT_DELAY):
            await self.audit.trim_journal()

    async def adopt(self) -> None:
        """Registers the days that the blob store has and Redis does not know of."""
        await migrate(self._database)
        await self.usage.adopt()
        await self.audit.adopt()

    async def archive_forever(self, cluster: str) -> None:
        """Archives once a period. `cluster` is the id of this gateway's Ray cluster."""
        started = time.monotonic()
        while True:
            try:
                seconds, _ = await self._database.time()
                if not await self._is_upgrading(cluster, time.monotonic() - started):
                    await self.archive(datetime.fromtimestamp(seconds, UTC))
                self.is_behind = False
            except (ownership.OwnershipError, redis.RedisError, LorafleetError) as error:
                if not self.is_behind:
                    logger.warning("Closed days of usage and audit stay in Redis. %s", error)
                self.is_behind = True
            await asyncio.sleep(PERIOD_S)

    async def _is_upgrading(self, cluster: str, running_s: float) -> bool:
        """Whether an earlier release may still be serving this data, or be rolled back to."""
        if int(await self._database.hget(FLEET_KEY, "format_version") or 0) >= FORMAT_VERSION:
            return False
        leases = self._database.scan_iter(redis_key("placement", "*"), 1000)
        others = [
            each async for each in leases if not each.startswith(redis_key("placement", cluster))
        ]
        return running_s < UPGRADE_S or bool(others)

    async def _move_days(self, archive: UsageArchive | AuditArchive, end: datetime) -> bool:
        """Moves the days that are over by `end`, and returns whether there were any."""
        first_open, has_moved = end.astimezone(UTC).date().isoformat(), False
        while (day := await archive.oldest_day()) and day < first_open:
            if not await self._database.eval(ACQUIRE_LOCK, 1, LOCK_KEY, self._id):
                break
            await ownership.confirm_ownership(self._database, self._store)
            await archive.move_day(day)
            has_moved = True
        if has_moved:
            await self._database.delete(LOCK_KEY)
            await archive.adopt()  # an older copy of Redis would lack the days after its own
        return has_moved

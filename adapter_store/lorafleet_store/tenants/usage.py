"""Metered usage: the ledger in Redis, and a spool in the blob store for when Redis is down.

The ledger holds only counts and names, and outlives tenants.

tenant:T:usage:HOUR    hash: [base, adapter, version, counter] as JSON -> count
                       (a batch job's fields end with a fifth item, `true`)
tenant:T:usage         sorted set of `HOUR TENANT`, for paging
usage                  the same, for all tenants
usage:sealed           hash: day -> how many of its parts take no more counts
usage:sender:ID        the number of the last batch from one gateway, expiring

`archive/usage.py` seals a day before it moves it to the blob store. Counts that come later go to
the day's next part, whose number follows the hour in its keys and the tenant in its positions.
"""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError
from redis.asyncio.client import Pipeline

from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import Database, redis_key

logger = logging.getLogger(__name__)

SPOOL = "spool"  # its area of the blob store
SENDER_KEPT_S = 30 * 24 * 3600  # far longer than a batch can wait to be sent again
INDEX, SEALED = redis_key("usage"), redis_key("usage", "sealed")
SENDERS = redis_key("usage", "sender", "")  # a prefix

# Lua that returns the keys of a tenant's index, and of the hash of one of its hours.
LOCATE = f"""
local function locate(hour, tenant, part)
    local index = '{redis_key("tenant")}:' .. tenant .. ':usage'
    return index, index .. ':' .. hour .. (part == '' and '' or ':' .. part)
end
"""
ADD = f"""{LOCATE}
for _, entry in ipairs(cjson.decode(ARGV[1])) do
    local hour, tenant, amounts = unpack(entry)
    local part = redis.call('HGET', '{SEALED}', hour:sub(1, 10)) or ''
    local index, counts = locate(hour, tenant, part)
    for i = 1, #amounts, 2 do redis.call('HINCRBY', counts, amounts[i], amounts[i + 1]) end
    local position = hour .. ' ' .. tenant .. (part == '' and '' or ' ' .. part)
    redis.call('ZADD', index, 0, position)
    redis.call('ZADD', '{INDEX}', 0, position)
end
"""
RECORD = f"""
local sender, number = KEYS[1], tonumber(ARGV[2])
if number <= tonumber(redis.call('GET', sender) or 0) then return end
{ADD}
redis.call('SET', sender, number, 'EX', {SENDER_KEPT_S})
"""


class UsageKey(NamedTuple):
    """Identifies one row of the ledger. Rows are listed in this order."""

    hour: str  # from `hour_of`
    tenant: str
    base: str
    adapter: str  # a name, a mix's label, or empty for the base alone
    version: int  # 0 for a mix or a base
    is_batch: bool = False  # whether a batch job used it


COUNTERS = ("requests", "prompt_tokens", "output_tokens")
UsageCounts = Counter[str]  # of COUNTERS
# A sender, a batch's number, and its rows.
SPOOLED_BATCH = TypeAdapter(tuple[str, int, list[tuple[UsageKey, UsageCounts]]])


def hour_of(time: datetime) -> str:
    """Returns the hour in UTC, as 2027-01-31T09."""
    return time.astimezone(UTC).isoformat()[:13]


def start_of(hour: str) -> datetime:
    """Returns the time at which an hour from `hour_of` starts."""
    return datetime.fromisoformat(hour).replace(tzinfo=UTC)


def add_usage(pipe: Pipeline, rows: Mapping[UsageKey, UsageCounts]) -> None:
    """Queues usage on a transaction, so that it is billed if and only if that commits."""
    pipe.eval(ADD, 0, _encode_entries(rows))


def _encode_entries(rows: Mapping[UsageKey, UsageCounts]) -> str:
    """Returns the argument of ADD: each hour and tenant, with its fields and their amounts."""
    amounts: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for (hour, tenant, *names, is_batch), counts in rows.items():
        prefix, suffix = json.dumps(names)[:-1], ", true]" if is_batch else "]"
        for counter, amount in counts.items():
            amounts[hour, tenant] += (f'{prefix}, "{counter}"{suffix}', str(amount))
    return json.dumps([(*place, each) for place, each in amounts.items()])


class UsageLedger:
    def __init__(self, database: Database) -> None:
        self._record = database.register_script(RECORD)

    async def record(self, sender: str, number: int, batch: Mapping[UsageKey, UsageCounts]) -> None:
        """Adds a batch exactly once.

        A sender numbers its batches from 1, and retries each one until it is acknowledged.
        """
        await self._record([SENDERS + sender], [_encode_entries(batch), number])


class UsageSpool:
    """Holds the batches that Redis has not taken, so that they outlive their gateway."""

    def __init__(self, database: Database, store: BlobStore) -> None:
        self._database = database
        self._store = store

    async def put(self, sender: str, number: int, batch: Mapping[UsageKey, UsageCounts]) -> None:
        """Stores a batch. It must be its sender's last, or the ledger takes it for a repeat."""
        content = SPOOLED_BATCH.dump_json((sender, number, list(batch.items())))
        await self._store.write(f"{SPOOL}/{sender}-{number}.json", content)

    async def deliver(self) -> None:
        """Records every gateway's batches. The ledger counts each once, whoever sends it."""
        names = await self._store.sizes(SPOOL)
        if not names or not await ownership.is_owner(self._database, self._store):
            return
        ledger = UsageLedger(self._database)
        for name in names:
            if (content := await self._store.read(f"{SPOOL}/{name}")) is None:
                continue  # another gateway was quicker
            try:
                sender, number, rows = SPOOLED_BATCH.validate_json(content)
            except ValidationError:
                logger.error("%s/%s in the blob store is damaged, and is not billed.", SPOOL, name)
                continue
            await ledger.record(sender, number, dict(rows))
            await self._store.delete(SPOOL, [name])

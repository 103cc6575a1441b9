"""What files and jobs share: their ids, their listing and their expiry.

tenant:T:KIND       sorted set of ids, for paging. KIND is `files` or `batches`
tenant:T:KIND:ID    hash: `record`, and what `files.py` adds
KIND:expiries       sorted set: `TENANT ID` -> when it expires
"""

import re
import secrets
import time
from collections.abc import Callable
from datetime import datetime
from typing import Generic, Literal, TypeVar

from lorafleet_store.batches.records import Owned
from lorafleet_store.database import Database, Page, PageRequest, redis_key, tenant_key

T = TypeVar("T", bound=Owned)

ID = re.compile("[a-z]+[-_][0-9a-f]{28}")
DUE_AT_ONCE = 100


def new_id(prefix: str) -> str:
    """Returns an id that sorts after earlier ones."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(7)}"


class Index(Generic[T]):
    """The records of one kind. Each method takes a client, or a transaction's pipeline."""

    def __init__(self, kind: Literal["files", "batches"], record_type: type[T]) -> None:
        self._kind = kind
        self._record_type = record_type
        self._expiries = redis_key(kind, "expiries")

    def key(self, tenant: str, *parts: str) -> str:
        return tenant_key(tenant, self._kind, *parts)

    async def get(self, database: Database, tenant: str, record_id: str) -> T | None:
        """Returns a record. The id may be any text."""
        if not ID.fullmatch(record_id):
            return None
        stored = await database.hget(self.key(tenant, record_id), "record")
        return self._record_type.model_validate_json(stored) if stored else None

    async def ids(self, database: Database, tenant: str) -> list[str]:
        return list(await database.zrange(self.key(tenant), 0, -1))

    async def page(
        self,
        database: Database,
        tenant: str,
        wanted: PageRequest,
        is_shown: Callable[[T], bool],
        oldest_first: bool = False,
    ) -> Page[T]:
        """Returns a page of the records that `is_shown` accepts. A token is the last id seen."""
        found: list[T] = []
        first, last = ("-", "+") if oldest_first else ("+", "-")
        read = database.zrangebylex if oldest_first else database.zrevrangebylex
        after = f"({wanted.token}" if wanted.token else first
        while len(found) <= wanted.size:
            if not (ids := await read(self.key(tenant), after, last, 0, max(wanted.size + 1, 100))):
                break
            async with database.pipeline(transaction=False) as pipe:
                for each in ids:
                    pipe.hget(self.key(tenant, each), "record")
                stored = filter(None, await pipe.execute())
            found += filter(is_shown, map(self._record_type.model_validate_json, stored))
            after = f"({ids[-1]}"
        return Page(found[: wanted.size], wanted.next_token([each.id for each in found]))

    async def due(self, database: Database, now: datetime) -> list[tuple[str, str]]:
        """Returns the tenants and ids of some records that have expired."""
        due = await database.zrangebyscore(self._expiries, 0, now.timestamp(), 0, DUE_AT_ONCE)
        return [tuple(each.split()) for each in due]

    def write(self, pipe: Database, record: T, expires: datetime | None) -> None:
        """Queues a record's addition or replacement."""
        pipe.hset(self.key(record.tenant, record.id), "record", record.model_dump_json())
        pipe.zadd(self.key(record.tenant), {record.id: 0})
        entry = f"{record.tenant} {record.id}"
        if expires:
            pipe.zadd(self._expiries, {entry: expires.timestamp()})
        else:
            pipe.zrem(self._expiries, entry)

    def remove(self, pipe: Database, tenant: str, record_id: str) -> None:
        pipe.delete(self.key(tenant, record_id))
        pipe.zrem(self.key(tenant), record_id)
        pipe.zrem(self._expiries, f"{tenant} {record_id}")

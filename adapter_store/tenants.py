"""Tenants and their keys. Only a key's hash is ever stored."""

import hashlib
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from adapter_store.database import Database, key
from adapter_store.names import DEFAULT_TENANT
from adapter_store.records import Record

Scope = Literal["infer", "manage", "admin"]


class Tenant(Record):
    name: str
    weight: float = 1.0  # its share of a full fleet, against other tenants'
    sources: tuple[str, ...] = ()  # the buckets' prefixes under which it may push from
    max_mixes: int = 64  # live at once
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))


class Grant(Record):
    """What a key stands for."""

    tenant: str
    scopes: frozenset[Scope]


ADMIN = Grant(tenant=DEFAULT_TENANT, scopes=frozenset({"infer", "manage", "admin"}))


def new_key() -> str:
    return "lf-" + secrets.token_urlsafe(32)


def hash_key(api_key: str) -> str:
    return hashlib.sha256(api_key.encode()).hexdigest()


class Tenants:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def names(self) -> list[str]:
        return sorted(await self._database.hkeys(key("tenants")))

    async def get(self, name: str) -> Tenant | None:
        stored = await self._database.hget(key("tenants"), name)
        return Tenant.model_validate_json(stored) if stored else None

    async def update(self, name: str, changes: Mapping[str, Any]) -> Tenant | None:
        async def change(pipe: Any) -> Tenant | None:
            if not (stored := await pipe.hget(key("tenants"), name)):
                return None
            tenant = Tenant.model_validate_json(stored).model_copy(update=changes)
            pipe.multi()
            pipe.hset(key("tenants"), name, tenant.model_dump_json())
            return tenant

        changed: Tenant | None = await self._database.transaction(
            change, key("tenants"), value_from_callable=True
        )
        return changed

    async def admin_key_hash(self) -> str | None:
        key_hash: str | None = await self._database.hget(key("fleet"), "admin_key")
        return key_hash

    async def add_key(self, key_hash: str, grant: Grant) -> None:
        async with self._database.pipeline() as pipe:
            _add_key(pipe, key_hash, grant)
            await pipe.execute()

    async def set_admin_key(self, key_hash: str) -> None:
        """The key that was configured before this one stops working."""

        async def replace(pipe: Any) -> None:
            previous = await pipe.hget(key("fleet"), "admin_key")
            pipe.multi()
            if previous:
                pipe.hdel(key("keys"), previous)
            pipe.hset(key("fleet"), "admin_key", key_hash)
            _add_key(pipe, key_hash, ADMIN)

        await self._database.transaction(replace, key("fleet"))

    async def grant(self, key_hash: str) -> Grant | None:
        stored = await self._database.hget(key("keys"), key_hash)
        return Grant.model_validate_json(stored) if stored else None


def _add_key(pipe: Any, key_hash: str, grant: Grant) -> None:
    pipe.hsetnx(key("tenants"), grant.tenant, Tenant(name=grant.tenant).model_dump_json())
    pipe.hset(key("keys"), key_hash, grant.model_dump_json())

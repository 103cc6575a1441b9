"""Tenants, with their settings and quotas.

tenants                  sorted set of names, for paging
tenant:T                 Tenant. It stays after deletion, so that a bill never has two owners
tenant:T:stored_bytes    the size of the blobs that its versions, files and jobs refer to
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field, NonNegativeInt

from lorafleet.errors import AlreadyExistsError, InvalidRequestError, NotFoundError
from lorafleet_store import audit
from lorafleet_store.database import (
    Database,
    Page,
    PageRequest,
    page_of_names,
    redis_key,
    tenant_key,
    transaction,
)
from lorafleet_store.names import DEFAULT_TENANT
from lorafleet_store.records import Record

TenantState = Literal["active", "suspended", "deleting", "deleted"]


class Quotas(Record):
    """A tenant's limits. None is unlimited."""

    requests_per_minute: NonNegativeInt | None = None
    tokens_per_minute: NonNegativeInt | None = None
    concurrent_requests: NonNegativeInt | None = None
    adapters: NonNegativeInt | None = None
    stored_bytes: NonNegativeInt | None = None


class Tenant(Record):
    name: str
    state: TenantState = "active"
    weight: float = Field(1.0, ge=0.01, le=100)  # its share of a full fleet, against others'
    sources: tuple[str, ...] = ()  # the bucket prefixes that it may push from
    max_mixes: NonNegativeInt = 64  # distinct mixes in use at once
    quotas: Quotas = Quotas()
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def is_gone(self) -> bool:
        return self.state in ("deleting", "deleted")


@dataclass(frozen=True)
class StorageUsage:
    """How much of the quotas `adapters` and `stored_bytes` a tenant uses."""

    adapters: int
    stored_bytes: int


def tenant_not_found(name: str) -> NotFoundError:
    return NotFoundError(f"There is no tenant {name}. See `lorafleet tenants list`.")


class Tenants:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, name: str) -> Tenant | None:
        """Returns a tenant in any state, even a deleted one."""
        stored = await self._database.get(tenant_key(name))
        return Tenant.model_validate_json(stored) if stored else None

    async def require(self, name: str) -> Tenant:
        """Returns a tenant, or raises NotFoundError if it is unknown, deleted or being deleted."""
        tenant = await self.get(name)
        if tenant is None or tenant.is_gone:
            raise tenant_not_found(name)
        return tenant

    async def page(self, page_request: PageRequest) -> Page[Tenant]:
        names = await page_of_names(self._database, redis_key("tenants"), page_request)
        stored = await self._database.mget(map(tenant_key, names.items)) if names.items else []
        return Page([Tenant.model_validate_json(each) for each in stored], names.next_token)

    async def storage_usage(self, names: Sequence[str]) -> list[StorageUsage]:
        async with self._database.pipeline(transaction=False) as pipe:
            for name in names:
                pipe.zcard(tenant_key(name, "adapters"))
                pipe.get(tenant_key(name, "stored_bytes"))
            counts = [int(count or 0) for count in await pipe.execute()]
        return list(map(StorageUsage, counts[::2], counts[1::2]))

    async def create(self, tenant: Tenant, actor: str) -> None:
        """Creates a tenant. The name of a deleted one is never used again."""

        async def create(pipe: Database) -> None:
            if existing := await Tenants(pipe).get(tenant.name):
                raise AlreadyExistsError(
                    f"The usage of a deleted tenant is on record as {tenant.name}. Choose another "
                    "name."
                    if existing.is_gone
                    else f"There is already a tenant {tenant.name}. Update it, or choose another "
                    "name."
                )
            pipe.multi()
            add_tenant(pipe, tenant)
            settings = _describe_changes(Tenant(name=tenant.name), tenant)
            audit.append_event(pipe, tenant.name, actor, "tenant.create", tenant.name, settings)

        await transaction(self._database, create, tenant_key(tenant.name))

    async def update(self, name: str, change: Callable[[Tenant], Tenant], actor: str) -> Tenant:
        """Replaces a tenant with what `change` makes of it, in one transaction."""

        async def update(pipe: Database) -> Tenant:
            after = change(before := await Tenants(pipe).require(name))
            if name == DEFAULT_TENANT and after.state != "active":
                raise InvalidRequestError(
                    f"The tenant {name} has the operator's keys, so it cannot be suspended or "
                    "deleted."
                )
            pipe.multi()
            if after != before:
                pipe.set(tenant_key(name), after.model_dump_json())
                verbs = {"active": "resume", "suspended": "suspend", "deleting": "delete"}
                verb = "update" if after.state == before.state else verbs[after.state]
                audit.append_event(
                    pipe, name, actor, f"tenant.{verb}", name, _describe_changes(before, after)
                )
            return after

        return await transaction(self._database, update, tenant_key(name))


def add_tenant(pipe: Database, tenant: Tenant) -> None:
    """Queues a tenant's creation, unless it exists."""
    pipe.set(tenant_key(tenant.name), tenant.model_dump_json(), nx=True)
    pipe.zadd(redis_key("tenants"), {tenant.name: 0})


def _describe_changes(before: Tenant, after: Tenant) -> str:
    """Describes the settings that differ, for the audit log."""
    old, new = (
        tenant.model_dump(mode="json", exclude={"quotas", "created", "state"})
        | {name: "unlimited" if limit is None else limit for name, limit in tenant.quotas}
        for tenant in (before, after)
    )
    return ", ".join(f"{name} {old[name]} -> {new[name]}" for name in new if new[name] != old[name])

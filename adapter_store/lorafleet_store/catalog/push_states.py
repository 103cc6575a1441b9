"""The state of the latest push to each name: running, succeeded, or failed and why.

tenant:T:push:NAME    Push, expiring
"""

from lorafleet_store.database import Database, tenant_key, transaction
from lorafleet_store.records import Push
from lorafleet_store.tenants.tenants import Tenants

PUSH_TTL_S = 24 * 3600  # for which a push that has ended, well or not, is remembered


def push_key(tenant: str, name: str) -> str:
    return tenant_key(tenant, "push", name)


class PushStates:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def record(self, tenant: str, push: Push, ttl_s: int = PUSH_TTL_S) -> None:
        """Stores the state of the latest push to a name, for `ttl_s`."""

        async def write(pipe: Database) -> None:
            owner = await Tenants(pipe).get(tenant)
            pipe.multi()
            if not (owner and owner.is_gone):  # a push may end after its tenant has
                pipe.set(push_key(tenant, push.name), push.model_dump_json(), ex=ttl_s)

        await transaction(self._database, write, tenant_key(tenant))

    async def delete_all(self, tenant: str) -> None:
        """Deletes a tenant's push states. It scans all keys, as a failed push is in no index."""
        async for stored in self._database.scan_iter(push_key(tenant, "*"), count=1000):
            await self._database.delete(stored)

    async def extend(self, tenant: str, name: str, ttl_s: int) -> None:
        """Keeps a push's state for at least `ttl_s` more."""
        await self._database.expire(push_key(tenant, name), ttl_s, gt=True)

    async def last(self, tenant: str, name: str) -> Push | None:
        stored = await self._database.get(push_key(tenant, name))
        return Push.model_validate_json(stored) if stored else None

"""Deletes a tenant. Each step may be repeated, so deleting again ends what was interrupted."""

from lorafleet_store.activity import Activity
from lorafleet_store.catalog import Catalog
from lorafleet_store.database import Database, key
from lorafleet_store.keys import Keys
from lorafleet_store.tenants import Tenants, tenant_key
from lorafleet_store.versions import Versions
from lorafleet_store.warmth import Warmth


async def delete_tenant(database: Database, name: str, actor: str) -> None:
    tenants = Tenants(database)
    tenant = await tenants.get(name)
    if tenant is None or tenant.state != "deleting":  # from here on, nothing can be added to it
        tenant = await tenants.update(
            name, lambda tenant: tenant.model_copy(update={"state": "deleting"}), actor
        )
    await Keys(database).revoke_all(name, actor)
    await Warmth(database).forget(name)
    async for adapter in Catalog(database).adapters(name):
        await Versions(database).delete_adapter(name, adapter.name, actor)
    await Catalog(database).forget_pushes(name)
    await Activity(database).forget(name)

    deleted = tenant.model_copy(update={"state": "deleted", "sources": ()})
    async with database.pipeline() as pipe:
        pipe.set(tenant_key(name), deleted.model_dump_json())
        pipe.zrem(key("tenants"), name)
        pipe.delete(key("tenant", name, "last_numbers"), key("tenant", name, "stored_bytes"))
        await pipe.execute()

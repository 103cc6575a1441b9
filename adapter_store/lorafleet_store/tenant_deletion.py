"""Deletes a tenant and everything that it owns."""

from lorafleet_store.batches.files import Files
from lorafleet_store.batches.jobs import Batches
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.database import Database, redis_key, tenant_key
from lorafleet_store.fleet.activity import Activity
from lorafleet_store.fleet.warm_adapters import WarmAdapters
from lorafleet_store.tenants.api_keys import ApiKeys
from lorafleet_store.tenants.tenants import Tenants


async def delete_tenant(database: Database, name: str, actor: str) -> None:
    """Deletes a tenant's keys, adapters, jobs, files and activity, and leaves a tombstone.

    Each step is idempotent, so deleting again finishes a deletion that was interrupted.
    """
    tenants = Tenants(database)
    tenant = await tenants.get(name)
    if tenant is None or tenant.state != "deleting":  # from here on, nothing can be added to it
        tenant = await tenants.update(
            name, lambda tenant: tenant.model_copy(update={"state": "deleting"}), actor
        )
    await ApiKeys(database).revoke_all(name, actor)
    await Batches(database).delete_all(name)  # before the files, which a job adds to as it ends
    await Files(database).delete_all(name)
    await WarmAdapters(database).forget(name)
    async for adapter in Catalog(database).adapters(name):
        await Versions(database).delete_adapter(name, adapter.name, actor)
    await Catalog(database).pushes.delete_all(name)
    await Activity(database).forget(name)

    deleted = tenant.model_copy(update={"state": "deleted", "sources": ()})
    async with database.pipeline() as pipe:
        pipe.set(tenant_key(name), deleted.model_dump_json())
        pipe.zrem(redis_key("tenants"), name)
        pipe.delete(tenant_key(name, "last_numbers"), tenant_key(name, "stored_bytes"))
        await pipe.execute()

"""Compares a configuration with the catalog, before anything is started or stopped."""

from collections.abc import Callable

import redis

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_cluster.config import MIN_REDIS_VERSION, FleetConfig
from lorafleet_cluster.serve import spec
from lorafleet_cluster.serve.spec import FleetSpec
from lorafleet_deployments import pinning
from lorafleet_deployments.config import BaseSource, Pool, Storage
from lorafleet_deployments.pinning import check_tokenizer
from lorafleet_store import database
from lorafleet_store.blobs import ownership
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import Database, iter_pages
from lorafleet_store.fleet.capabilities import why_no_pool_serves
from lorafleet_store.names import DEFAULT_TENANT
from lorafleet_store.records import Version
from lorafleet_store.tenants.api_keys import ADMIN_KEY_ID, ApiKeys
from lorafleet_store.tenants.tenants import Tenants


async def check_for_cluster(plan: FleetSpec, say: Callable[[str], None]) -> None:
    """Stricter than for a local fleet, since others may depend on what is running there."""
    async with await connect(plan.storage.redis_url) as store:
        await check_durability(store, say)
        await check_blob_ownership(store, plan.storage, say)
        current = await ApiKeys(store).hash_of(DEFAULT_TENANT, ADMIN_KEY_ID)
        if not spec.admin_key_from_env() and current not in (None, plan.admin_key_hash):
            raise ConfigurationError(
                "This fleet already has an admin key, which deploying would replace. Set "
                "LORAFLEET_ADMIN_KEY to it, or to a new one."
            )
        if missing := await check_catalog(plan.config, store, say) - set(plan.config.retired_bases):
            raise ConfigurationError(
                "Nothing was changed. To stop serving the adapters above, add "
                f"`retired_bases: [{', '.join(sorted(missing))}]` to the configuration."
            )


async def check_catalog(
    config: FleetConfig, store: Database, say: Callable[[str], None]
) -> set[str]:
    """Lists the adapters that will not be served. Returns the bases that those are missing."""
    catalog = Catalog(store)
    for source in config.bases:
        base = await catalog.base(source.id)
        if base:
            check_tokenizer(source, base)
        for pool in source.pools:
            if base:  # else its first replica checks
                pinning.check_tensor_parallel(pool, base)
            await _check_fixed_set(source, pool, catalog)

    sources = {source.id: source for source in config.bases}
    stranded = [
        (version, reason)
        async for tenant in iter_pages(Tenants(store).page)
        async for adapter in catalog.adapters(tenant.name)
        for version in adapter.versions.values()
        if (reason := _why_stranded(version, sources.get(version.content.base)))
    ]
    if stranded:
        say("These adapters stay stored, but this configuration does not serve them:")
        say("\n".join(f"  {version.full_name}  {reason}" for version, reason in stranded))
    return {version.content.base for version, _ in stranded} - set(sources)


async def check_durability(store: Database, say: Callable[[str], None]) -> None:
    """Through INFO, since hosted services refuse CONFIG."""
    info = await store.info()
    if not info.get("aof_enabled"):
        say("Redis has no append-only file, so a crash may lose pushes. Set `appendonly yes`.")
    if info.get("maxmemory_policy", "").startswith("allkeys"):
        say("Redis will drop adapters and keys when it is full. Set `maxmemory-policy noeviction`.")


async def check_blob_ownership(
    store: Database, storage: Storage, say: Callable[[str], None]
) -> None:
    """Marks a new blob store as this fleet's. A fleet can serve while its deletions are paused."""
    try:
        await ownership.confirm_ownership(store, storage.open_blobs())
    except (ownership.OwnershipError, UnavailableError) as error:
        say(str(error))


async def connect(url: str) -> Database:
    """As `database.connect`, with messages for an operator, who may see Redis's address."""
    try:
        async with database.open_unchecked(url) as store:
            info = await store.info()
    except redis.AuthenticationError:
        raise ConfigurationError("Redis refuses the user or password in its URL.") from None
    except redis.RedisError as error:
        raise UnavailableError(
            f"Cannot use Redis: {str(error)[:200].rstrip('.')}. Check that it is running, and "
            "`redis_url` or LORAFLEET_REDIS_URL."
        ) from None
    if info.get("cluster_enabled"):
        raise ConfigurationError("This Redis is in cluster mode. Use one that is a single server.")
    version = str(info["redis_version"])
    if int(version.partition(".")[0]) < MIN_REDIS_VERSION:
        raise ConfigurationError(
            f"lorafleet needs Redis {MIN_REDIS_VERSION}.0 or newer, and this one is {version}. Upgrade it."
        )
    return await database.connect(url)


def _why_stranded(version: Version, source: BaseSource | None) -> str | None:
    if source is None:
        return f"Its base is {version.content.base}."
    return why_no_pool_serves(source.capabilities, version.content, version.full_name)


async def _check_fixed_set(source: BaseSource, pool: Pool, catalog: Catalog) -> None:
    capabilities, total_bytes = pool.capabilities, 0
    for name in capabilities.fixed_set or ():
        version = await catalog.find(name)
        if version is None or version.content.base != source.id:
            raise ConfigurationError(
                f"Pool {pool.name} names {name}, and {source.id} has no such adapter. Push it "
                "first, while the base has a pool without `adapters`, or take it off the list."
            )
        if reason := capabilities.why_not(version.content, name):
            raise ConfigurationError(f"Pool {pool.name} cannot serve {name}: {reason}.")
        total_bytes += version.content.size_bytes
    if total_bytes > capabilities.max_adapter_bytes:
        raise ConfigurationError(
            f"Pool {pool.name} must hold its whole fixed set. Set `host_cache` and `disk_cache` "
            f"to {total_bytes} or more."
        )

"""Checks a configuration against Redis and the catalog, before anything is started or stopped."""

from collections.abc import Callable

import redis

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_cluster.config import MIN_REDIS_VERSION, FleetConfig
from lorafleet_cluster.serve.spec import FleetSpec, admin_key_from_env
from lorafleet_deployments.config import BaseSource, Pool, Storage
from lorafleet_deployments.pinning import check_tensor_parallel, check_tokenizer
from lorafleet_store import database
from lorafleet_store.blobs import ownership
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import Database, iter_pages
from lorafleet_store.fleet.capabilities import why_no_pool_serves
from lorafleet_store.names import DEFAULT_TENANT
from lorafleet_store.records import Version
from lorafleet_store.tenants.api_keys import ADMIN_KEY_ID, ApiKeys
from lorafleet_store.tenants.tenants import Tenants


async def check_for_cluster(spec: FleetSpec, echo: Callable[[str], None]) -> None:
    """Run every check before a deploy on a cluster.

    This is stricter than for a local fleet, since others may depend on what is running there.
    """
    async with await connect(spec.storage.redis_url) as store:
        await check_durability(store, echo)
        await check_blob_ownership(store, spec.storage, echo)
        current = await ApiKeys(store).hash_of(DEFAULT_TENANT, ADMIN_KEY_ID)
        if not admin_key_from_env() and current not in (None, spec.admin_key_hash):
            raise ConfigurationError(
                "This fleet already has an admin key, which deploying would replace. Set "
                "LORAFLEET_ADMIN_KEY to it, or to a new one."
            )
        if missing := await check_catalog(spec.config, store, echo) - set(
            spec.config.retired_bases
        ):
            raise ConfigurationError(
                "Nothing was changed. To stop serving the adapters above, add "
                f"`retired_bases: [{', '.join(sorted(missing))}]` to the configuration."
            )


async def check_catalog(
    config: FleetConfig, store: Database, echo: Callable[[str], None]
) -> set[str]:
    """Check the configuration against the stored bases, and list the adapters it cannot serve.

    Returns the ids of the bases that have adapters but are missing from the configuration.
    """
    catalog = Catalog(store)
    for source in config.bases:
        base = await catalog.base(source.id)
        if base:
            check_tokenizer(source, base)
        for pool in source.pools:
            if base:  # else its first replica checks
                check_tensor_parallel(pool, base)
            await _check_fixed_set(source, pool, catalog)

    sources = {source.id: source for source in config.bases}
    unserved = [
        (version, reason)
        async for tenant in iter_pages(Tenants(store).page)
        async for adapter in catalog.adapters(tenant.name)
        for version in adapter.versions.values()
        if (reason := _why_unserved(version, sources.get(version.content.base)))
    ]
    if unserved:
        echo("These adapters stay stored, but this configuration does not serve them:")
        echo("\n".join(f"  {version.full_name}  {reason}" for version, reason in unserved))
    return {version.content.base for version, _ in unserved} - set(sources)


async def check_durability(store: Database, echo: Callable[[str], None]) -> None:
    """Warn if Redis could lose data. This reads INFO, since hosted services refuse CONFIG."""
    info = await store.info()
    if not info.get("aof_enabled"):
        echo("Redis has no append-only file, so a crash may lose pushes. Set `appendonly yes`.")
    if info.get("maxmemory_policy", "").startswith("allkeys"):
        echo(
            "Redis will drop adapters and keys when it is full. Set `maxmemory-policy noeviction`."
        )


async def check_blob_ownership(
    store: Database, storage: Storage, echo: Callable[[str], None]
) -> None:
    """Mark a new blob store as this fleet's, or warn if its ownership is in doubt.

    It is only a warning, because a fleet can serve while garbage collection is paused.
    """
    try:
        await ownership.confirm_ownership(store, storage.open_blobs())
    except (ownership.OwnershipError, UnavailableError) as error:
        echo(str(error))


async def connect(url: str) -> Database:
    """Connect to Redis, with error messages for an operator, who may see Redis's address."""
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
            f"lorafleet needs Redis {MIN_REDIS_VERSION}.0 or newer, and this one is {version}. "
            "Upgrade it."
        )
    return await database.connect(url)


def _why_unserved(version: Version, source: BaseSource | None) -> str | None:
    if source is None:
        return f"Its base is {version.content.base}."
    return why_no_pool_serves(source.capabilities, version.content, version.full_name)


async def _check_fixed_set(source: BaseSource, pool: Pool, catalog: Catalog) -> None:
    """Reject a pool whose `adapters` are missing, unsupported or too large for its caches."""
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

"""Compares a configuration with the catalog, before anything is started or stopped."""

from collections.abc import Callable

from adapter_store import custody
from adapter_store.capabilities import why_none
from adapter_store.catalog import Catalog
from adapter_store.database import Database
from adapter_store.paging import every
from adapter_store.records import Version
from adapter_store.tenants import Tenants
from cluster.config import FleetConfig
from deployments import tensor_parallel
from deployments.settings import BaseSource, Pool, Storage
from lorafleet.errors import ConfigurationError, UnavailableError


async def check(config: FleetConfig, store: Database, say: Callable[[str], None]) -> set[str]:
    """Lists the adapters that will not be served. Returns the bases that those are missing."""
    catalog = Catalog(store)
    for source in config.bases:
        base = await catalog.base(source.id)
        for pool in source.pools:
            if base:  # else its first replica checks
                tensor_parallel.check_size(pool, base)
            await _check_fixed_set(source, pool, catalog)

    sources = {source.id: source for source in config.bases}
    stranded = [
        (version, reason)
        async for tenant in every(Tenants(store).page)
        async for adapter in catalog.adapters(tenant.name)
        for version in adapter.versions.values()
        if (reason := _why_stranded(version, sources.get(version.content.base)))
    ]
    if stranded:
        say("These adapters stay stored, but this configuration does not serve them:")
        say("\n".join(f"  {version.full_name}  {reason}" for version, reason in stranded))
    return {version.content.base for version, _ in stranded} - set(sources)


async def check_custody(store: Database, storage: Storage, say: Callable[[str], None]) -> None:
    """Marks a new blob store as this fleet's. A fleet can serve while its deletions are paused."""
    try:
        await custody.confirm(store, storage.open_blobs())
    except (custody.PausedError, UnavailableError) as error:
        say(str(error))


def _why_stranded(version: Version, source: BaseSource | None) -> str | None:
    if source is None:
        return f"Its base is {version.content.base}."
    return why_none(source.capabilities, version.content, version.full_name)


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

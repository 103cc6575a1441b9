"""Fills a catalog without pushing files."""

from contextlib import suppress

from lorafleet.errors import AlreadyExistsError
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import StagedVersion, Versions
from lorafleet_store.names import Reference
from lorafleet_store.records import Content, Origin
from lorafleet_store.tenants.tenants import Tenant, Tenants

ACTOR = "default/admin"
A = Reference("a")


async def add_tenant(store, name, **settings):
    with suppress(AlreadyExistsError):
        await Tenants(store).create(Tenant(name=name, **settings), ACTOR)


def staged(digest, blobs=None, **fields):
    plain = {"tenant": "t", "base": "b", "digest": digest, "size_bytes": 1, "rank": 1}
    return StagedVersion(Content(**plain | fields), Origin(files={}, intake_version=1), blobs or {})


async def add_version(store, name, digest, promote=True, **fields):
    version = staged(digest, **fields)
    await add_tenant(store, version.content.tenant)
    return await Versions(store).add(name, version, ACTOR, promote)


async def shares(store, reference=A, tenant="t"):
    return {v.number: share for v, share in await Catalog(store).resolve(tenant, reference)}


async def add_versions(store, count, promote=True):
    for number in range(count):
        await add_version(store, "a", f"digest-{number + 1}", promote)

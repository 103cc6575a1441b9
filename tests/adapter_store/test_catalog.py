import asyncio

import pytest

from adapter_store import database
from adapter_store.catalog import Catalog
from adapter_store.names import Reference
from adapter_store.records import Content, Origin
from adapter_store.tenants import ADMIN, Tenants
from lorafleet.errors import ConfigurationError, UnavailableError


@pytest.fixture
def catalog(store):
    return Catalog(store)


def add(catalog, name, digest, tenant="t", base="b"):
    content = Content(tenant=tenant, base=base, digest=digest, size_bytes=1, rank=1)
    return catalog.add_version(name, content, Origin(files={}, intake_version=1))


async def test_simultaneous_pushes_get_a_number_for_each_digest(catalog):
    versions = await asyncio.gather(*(add(catalog, "a", str(n % 10)) for n in range(20)))
    assert {version.number for version in versions} == set(range(1, 11))
    assert {version.number: version for version in versions} == dict(
        enumerate(await catalog.versions("t", "a"), start=1)
    )


async def test_the_same_bytes_for_another_base_id_are_a_new_version(catalog):
    await add(catalog, "a", "same")
    version = await add(catalog, "a", "same", base="renamed")
    assert (version.number, version.content.base) == (2, "renamed")


async def test_names_belong_to_their_tenant(catalog):
    await add(catalog, "a", "mine")
    await add(catalog, "a", "theirs", tenant="other")
    assert await catalog.delete("other", "a")
    assert (await catalog.resolve("t", Reference("a"))).content.digest == "mine"
    assert await catalog.resolve("other", Reference("a", 1)) is None


async def test_pages_cover_every_name_once(catalog):
    for name in "fedcba":
        await add(catalog, name, name)
    first, after = await catalog.page("t", "", 3)
    second, end = await catalog.page("t", after, 3)
    assert ("".join(version.name for version in first + second), end) == ("abcdef", "")


async def test_a_new_admin_key_ends_the_old_one(store):
    tenants = Tenants(store)
    for key_hash in ("old", "new", "new"):
        await tenants.set_admin_key(key_hash)
    assert [await tenants.grant("old"), await tenants.grant("new")] == [None, ADMIN]


async def test_a_newer_format_is_refused_and_left_alone(store, redis_url):
    await store.hset("lorafleet:fleet", "format_version", 99)
    with pytest.raises(ConfigurationError, match="format 99"):
        await database.connect(redis_url)
    assert await store.hget("lorafleet:fleet", "format_version") == "99"


async def test_an_absent_redis_is_unavailable(tmp_path):
    with pytest.raises(UnavailableError):
        await database.connect(f"unix://{tmp_path}/none")

import asyncio

from lorafleet.errors import QuotaExceededError
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.database import PageRequest
from lorafleet_store.names import Reference
from tests.catalog import ACTOR, add_tenant, add_version, add_versions, shares


async def test_simultaneous_pushes_get_a_number_for_each_digest(store):
    versions = await asyncio.gather(*(add_version(store, "a", str(n % 10)) for n in range(20)))
    assert {version.number for version in versions} == set(range(1, 11))
    stored = (await Catalog(store).adapter("t", "a")).versions
    assert {version.number: version for version in versions} == stored


async def test_the_same_bytes_for_another_base_id_are_a_new_version(store):
    await add_version(store, "a", "same")
    version = await add_version(store, "a", "same", base="renamed")
    assert (version.number, version.content.base) == (2, "renamed")
    assert (await add_version(store, "a", "same")).number == 1


async def test_names_belong_to_their_tenant(store):
    await add_version(store, "a", "mine")
    await add_version(store, "a", "theirs", tenant="other")
    assert await Versions(store).delete_adapter("other", "a", ACTOR)
    assert await shares(store) == {1: 1}
    assert await shares(store, Reference("a", 1), "other") == {}


async def test_pages_cover_every_name_once(store):
    for name in "fedcba":
        await add_version(store, name, name, promote=name != "b")
    first = await Catalog(store).page("t", PageRequest(3))
    second = await Catalog(store).page("t", PageRequest(3, first.next_token))
    assert [adapter.name for adapter in first.items + second.items] == list("abcdef")
    assert second.next_token == ""
    assert [bool(adapter.current) for adapter in first.items] == [True, False, True]


async def test_a_version_that_is_not_promoted_answers_only_to_its_number(store):
    await add_versions(store, 1, promote=False)
    assert (await shares(store), await shares(store, Reference("a", 1))) == ({}, {1: 1})


async def test_the_quota_of_adapters_holds_against_simultaneous_pushes(store):
    await add_tenant(store, "t", quotas={"adapters": 3})
    pushes = (add_version(store, f"name-{n}", "digest") for n in range(10))
    results = await asyncio.gather(*pushes, return_exceptions=True)
    refusals = [each for each in results if isinstance(each, QuotaExceededError)]
    assert [refusal.quota for refusal in refusals] == ["adapters"] * 7
    name = next(each.name for each in results if each not in refusals)
    assert (await add_version(store, name, "another")).number == 2

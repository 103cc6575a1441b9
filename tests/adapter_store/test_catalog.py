import asyncio
from datetime import timedelta

import pytest

from adapter_store import database
from adapter_store.aliases import MAX_ALIASES, Aliases
from adapter_store.audit import AuditLog
from adapter_store.catalog import Catalog
from adapter_store.names import Reference
from adapter_store.paging import PageRequest
from adapter_store.pruning import Rule
from adapter_store.versions import Versions
from lorafleet.errors import (
    ConfigurationError,
    InvalidRequestError,
    NotFoundError,
    QuotaExceededError,
    UnavailableError,
)
from tests.catalog import ACTOR, add_tenant, add_version

A, CANARY = Reference("a"), Reference("a", "canary")


async def shares(store, reference=A, tenant="t"):
    return {v.number: share for v, share in await Catalog(store).resolve(tenant, reference)}


async def add_versions(store, count, promote=True):
    for number in range(count):
        await add_version(store, "a", f"digest-{number + 1}", promote)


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


@pytest.mark.parametrize(
    ("moves", "rollbacks"),
    [
        ([{1: 1}, {2: 1}, {3: 1}], [2, 1]),
        ([{1: 1}, {1: 0.9, 2: 0.1}, {1: 0.5, 2: 0.5}], [1]),
        ([{1: 1}, {1: 0.9, 2: 0.1}, {2: 1}], [1]),
        ([{1: 1}, {2: 1}, {2: 0.9, 3: 0.1}, {2: 1}], [1]),
        ([{1: 1}, {2: 1}, {2: 1}], [1]),
        ([{1: 0.5, 2: 0.5}], []),
        ([{1: 1}, {1: 0.1, 2: 0.9}], [1]),
        ([{1: 1}, {2: 1}, {1: 0.9, 2: 0.1}], [1]),
        ([{1: 1}, {2: 1}, {3: 1}, {2: 0.5, 3: 0.5}, {2: 0.1, 3: 0.9}], [2, 1]),
        ([{1: 1}, {2: 1}, {1: 0.9, 2: 0.1}, {2: 1}], [1]),
        ([{3: 1}, {1: 0.1, 3: 0.9}, {1: 0.9, 3: 0.1}], [3]),
    ],
)
async def test_a_rollback_ends_a_canary_or_undoes_a_promotion(store, moves, rollbacks):
    await add_versions(store, 3, promote=False)
    for weights in moves:
        await Aliases(store).set("t", A, weights, ACTOR)
        assert await shares(store) == weights
    for number in rollbacks:
        await Aliases(store).roll_back("t", A, ACTOR)
        assert await shares(store) == {number: 1}
    with pytest.raises(InvalidRequestError, match="no earlier version"):
        await Aliases(store).roll_back("t", A, ACTOR)


async def test_aliases_point_only_at_versions_and_are_bounded(store):
    aliases = Aliases(store)
    await add_versions(store, 1)
    with pytest.raises(NotFoundError, match="no version a@2"):
        await aliases.set("t", CANARY, {1: 0.5, 2: 0.5}, ACTOR)
    with pytest.raises(InvalidRequestError, match="own name"):
        await aliases.delete("t", A, ACTOR)
    for number in range(MAX_ALIASES):
        await aliases.set("t", Reference("a", f"x{number}"), {1: 1}, ACTOR)
    with pytest.raises(InvalidRequestError, match="Delete one"):
        await aliases.set("t", CANARY, {1: 1}, ACTOR)
    await aliases.delete("t", Reference("a", "x0"), ACTOR)
    await aliases.set("t", CANARY, {1: 1}, ACTOR)
    assert await shares(store, Reference("a", "x0")) == {}


@pytest.mark.parametrize(
    ("rule", "pruned"),
    [
        (Rule(keep_last=0), [1, 4, 7]),
        (Rule(keep_last=2), [1, 4]),
        (Rule(keep_last=99), []),
        (Rule(older_than=timedelta()), [1, 4, 7]),
        (Rule(keep_last=0, older_than=timedelta(days=1)), []),
    ],
)
async def test_pruning_spares_what_is_in_use(store, rule, pruned):
    """6 is current, 5 is its rollback, 3 is the canary, 2 is pinned, and 8 is the newest."""
    await add_versions(store, 6)
    for digest in "xy":
        await add_version(store, "a", digest, promote=False)
    await Aliases(store).set("t", CANARY, {3: 1}, ACTOR)
    gone = await Versions(store).prune("t", "a", lambda adapter: rule.choose(adapter, {2}), ACTOR)
    assert [version.number for version in gone] == pruned

    adapter = await Catalog(store).adapter("t", "a")
    assert set(adapter.versions) == set(range(1, 9)) - set(pruned)
    assert set(adapter.aliases["default"].history) <= set(adapter.versions)
    assert (await add_version(store, "a", "digest-1")).number == (9 if pruned else 1)


async def test_the_quota_of_adapters_holds_against_simultaneous_pushes(store):
    await add_tenant(store, "t", quotas={"adapters": 3})
    pushes = (add_version(store, f"name-{n}", "digest") for n in range(10))
    results = await asyncio.gather(*pushes, return_exceptions=True)
    refusals = [each for each in results if isinstance(each, QuotaExceededError)]
    assert [refusal.quota for refusal in refusals] == ["adapters"] * 7
    name = next(each.name for each in results if each not in refusals)
    assert (await add_version(store, name, "another")).number == 2


async def test_the_audit_log_has_each_change_and_nothing_else(store):
    await add_versions(store, 2)
    await add_version(store, "a", "digest-2")
    await add_version(store, "a", "theirs", tenant="other")
    await Aliases(store).set("t", A, {1: 0.75, 2: 0.25}, "t/key")
    await Aliases(store).roll_back("t", A, "t/key")

    first = await AuditLog(store).page("t", PageRequest(2))
    rest = await AuditLog(store).page("t", PageRequest(5, first.next_token))
    assert [(e.actor, e.action, e.target, e.detail) for e in first.items + rest.items] == [
        ("t/key", "alias.rollback", "a", "1 (75%) + 2 (25%) -> 1"),
        ("t/key", "alias.set", "a", "2 -> 1 (75%) + 2 (25%)"),
        (ACTOR, "alias.set", "a", "1 -> 2"),
        (ACTOR, "version.push", "a@2", "digest-2 from an upload"),
        (ACTOR, "alias.set", "a", "none -> 1"),
        (ACTOR, "version.push", "a@1", "digest-1 from an upload"),
        (ACTOR, "tenant.create", "t", ""),
    ]
    assert rest.next_token == ""
    everybodys = await AuditLog(store).page(None, PageRequest())
    assert {event.tenant for event in everybodys.items} == {"t", "other"}
    with pytest.raises(InvalidRequestError, match="page_token"):
        await AuditLog(store).page("t", PageRequest(token="0-0"))


@pytest.mark.parametrize(("found", "remedy"), [(99, "Upgrade"), (1, "push the adapters again")])
async def test_another_format_is_refused_and_left_alone(store, redis_url, found, remedy):
    await store.delete("lorafleet:fleet")
    await store.hset("lorafleet:fleet", "format_version", found)
    with pytest.raises(ConfigurationError, match=f"format {found}.*{remedy}"):
        await database.connect(redis_url)
    assert await store.keys() == ["lorafleet:fleet"]
    assert await store.hgetall("lorafleet:fleet") == {"format_version": str(found)}


async def test_an_absent_redis_is_unavailable(tmp_path):
    with pytest.raises(UnavailableError):
        await database.connect(f"unix://{tmp_path}/none")

"""Labels, rules that prune with each push, and the deletion of one version."""

import asyncio
import random
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import pytest

from lorafleet.errors import NotFoundError, VersionInUseError
from lorafleet_store.blobs.garbage_collection import GRACE_S
from lorafleet_store.catalog import versions as versions_module
from lorafleet_store.catalog.aliases import Aliases
from lorafleet_store.catalog.reads import Catalog, adapter_key
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.names import FullName, Reference
from lorafleet_store.records import Retention
from tests.catalog import ACTOR, add_versions, shares
from tests.stored import World


class Run(World):
    async def step(self, weights, labels=None, **options):
        staged = replace(await self.stage(weights), labels=labels or {})
        return (await Versions(self.store).add("a", staged, ACTOR, **options)).number

    async def numbers(self):
        return sorted(await Catalog(self.store).numbers("t", "a"))

    async def delete_version(self, number):
        return await Versions(self.store).delete(FullName("t", "a", number), ACTOR)


@pytest.fixture
async def run(store, tmp_path):
    return await Run.new(store, tmp_path)


async def test_other_labels_make_a_version_that_shares_its_blobs(run):
    assert await run.step("same", {"run": "r", "step": "1"}) == 1
    assert await run.step("same", {"run": "r", "step": "2"}) == 2
    assert await run.step("same") == 3
    assert await run.step("same", {"step": "2", "run": "r"}) == 2
    assert await run.stored_bytes() == len("same")
    for number in (1, 3):
        assert await run.delete_version(number)
    assert await run.left_after(100) == {"same"}
    assert await run.step("same", {"run": "r", "step": "2"}) == 2
    assert await run.step("same", {"run": "r", "step": "1"}) == 4


async def test_a_long_run_stays_bounded(run, store):
    await run.step("1", retention=Retention(keep_last=3, keep_every=100))
    await Aliases(store).set("t", Reference("a", "best"), {1: 1}, ACTOR)
    for step in range(2, 251):
        await run.step(str(step), {"step": str(step)}, pinned={7})
    kept = [1, 7, 100, 200, 248, 249, 250]
    assert await run.numbers() == kept
    assert await store.hlen(adapter_key("t", "a")) == 2 * len(kept) + 2
    assert await store.hlen("lorafleet:blobs") == len(kept)
    assert await run.stored_bytes() == len("".join(map(str, kept)))
    await run.pass_time(GRACE_S + 1)
    while await run.collector.collect():
        pass
    assert run.left() == set(map(str, kept))


async def test_a_push_spares_the_old_version_that_it_returns(run):
    for weights in "xyz":
        await run.step(weights, promote=False)
    assert await run.step("x", promote=False, retention=Retention(keep_last=1)) == 1
    assert await run.numbers() == [1, 3]


async def test_versions_go_as_they_come_of_age(run, store, monkeypatch):
    monkeypatch.setattr(versions_module, "READ_AT_ONCE", 2)
    await add_versions(store, 9, promote=False)
    for version in (await Catalog(store).versions("t", "a", range(1, 6))).values():
        aged = version.model_copy(update={"created": version.created - timedelta(hours=2)})
        await store.hset(adapter_key("t", "a"), f"version:{version.number}", aged.model_dump_json())
    await run.step("x", retention=Retention(keep_for=timedelta(hours=1)))
    assert await run.numbers() == [6, 7, 8, 9, 10]


async def test_a_rule_waits_for_a_push_and_goes_with_its_adapter(run, store):
    versions = Versions(store)
    assert not await versions.set_retention("t", "a", Retention(keep_last=1), ACTOR)
    await add_versions(store, 3, promote=False)
    assert await versions.set_retention("t", "a", Retention(keep_last=1), ACTOR)
    assert await run.numbers() == [1, 2, 3]
    await run.step("x", promote=False)
    assert await run.numbers() == [4]

    assert await run.delete_version(4)
    assert not await run.delete_version(4)
    assert [each async for each in Catalog(store).adapters("t")] == []
    await add_versions(store, 2, promote=False)
    assert await run.numbers() == [5, 6]


async def test_a_version_that_serves_is_not_deleted(run, store):
    await add_versions(store, 3)
    await Aliases(store).set("t", Reference("a", "canary"), {1: 0.5, 3: 0.5}, ACTOR)
    with pytest.raises(VersionInUseError, match="a@3 answers for a@canary and a,"):
        await run.delete_version(3)
    assert await run.delete_version(2)
    await Aliases(store).roll_back("t", Reference("a"), ACTOR)
    assert await shares(store) == {1: 1}


@pytest.mark.parametrize("seed", range(3))
async def test_races_leave_no_alias_dangling_and_every_byte_counted(run, store, seed):
    rng, weights_of = random.Random(seed), {}

    async def act():
        number, weights = rng.randint(1, len(weights_of) + 1), rng.choice(["a", "bb", "cccc"])
        match rng.randrange(4):
            case 0:
                await run.delete_version(max(weights_of, default=1) - rng.randrange(3))
            case 1:
                await Aliases(store).set("t", Reference("a", "canary"), {number: 1}, ACTOR)
            case _:
                labels, rule = (
                    {"step": str(rng.randrange(9))},
                    Retention(keep_last=rng.randint(1, 4)),
                )
                step = replace(staged[weights], labels=labels)
                added = await Versions(store).add("a", step, ACTOR, rng.random() < 0.5, None, rule)
                assert weights_of.setdefault(added.number, weights) == weights

    async def act_or_be_refused():
        with suppress(VersionInUseError, NotFoundError):
            await act()

    staged = {weights: await run.stage(weights) for weights in ("a", "bb", "cccc")}
    for _ in range(25):
        await asyncio.gather(*(act_or_be_refused() for _ in range(4)))
        adapter = await Catalog(store).adapter("t", "a")
        versions, aliases = (adapter.versions, adapter.aliases) if adapter else ({}, {})
        assert all({*each.weights, *each.history} <= versions.keys() for each in aliases.values())
        assert await run.stored_bytes() == sum(map(len, {weights_of[n] for n in versions}))

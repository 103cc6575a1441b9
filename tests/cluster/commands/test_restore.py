"""A whole backup, and a restore that revives nothing, through the commands."""

import asyncio
import re
import shutil
from collections import Counter
from contextlib import chdir
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
import yaml

from lorafleet.errors import AlreadyExistsError
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.backup import repository
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.aliases import Aliases
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.database import iter_pages, open_unchecked
from lorafleet_store.inventory import all_versions
from lorafleet_store.names import FullName, Reference
from lorafleet_store.records import Retention
from lorafleet_store.tenant_deletion import delete_tenant
from lorafleet_store.tenants.api_keys import ApiKeys, Grant, hash_key
from lorafleet_store.tenants.tenants import Tenant, Tenants
from lorafleet_store.tenants.usage import UsageKey, UsageLedger, UsageSpool, hour_of
from tests.catalog import ACTOR, add_tenant, shares
from tests.s3 import BUCKET
from tests.stored import World

pytestmark = pytest.mark.slow

LATER = datetime.now(UTC) + timedelta(days=3)


class Site(World):
    """A database of Redis, a blob store, and the commands that are given both."""

    def __init__(self, store, url, folder, cli):
        folder.mkdir()
        super().__init__(store, folder)
        self.settings = {"redis_url": url, "blob_store": str(self.root)}
        self._cli = cli

    async def run(self, *arguments, status=0):
        (config := self.folder / "fleet.yaml").write_text(yaml.safe_dump(self.settings))
        return await asyncio.to_thread(self._cli, *arguments, "--config", config, status=status)

    async def acknowledge(self):
        await AuditJournal(self.store, self.blobs).write()

    async def new_key(self):
        grant = Grant(tenant="t", scopes={"infer"})
        return grant.id, hash_key(await ApiKeys(self.store).create(grant, ACTOR))

    async def set_state(self, name, state):
        await Tenants(self.store).update(
            name, partial(Tenant.model_copy, update={"state": state}), ACTOR
        )

    async def prune(self, name, *numbers):
        await Versions(self.store).prune(
            "t", name, lambda a: [a.versions[n] for n in numbers], ACTOR
        )

    async def labels(self):
        return {version.label async for version in all_versions(self.store)}

    async def bill(self):
        rows = iter_pages(partial(Archiver(self.store, self.blobs).usage.page, None, None, None))
        return sum([counts["requests"] async for _, counts in rows])

    async def events(self):
        events = iter_pages(partial(Archiver(self.store, self.blobs).audit.page, None))
        return [event async for event in events][::-1]


def requests(count, days_ago=0):
    hour = hour_of(datetime.now(UTC) - timedelta(days=days_ago))
    return {UsageKey(hour, "t", "b", "a", 1): Counter(requests=count)}


@pytest.fixture
async def old(store, redis_url, tmp_path, cli):
    site = Site(store, redis_url, tmp_path / "old", cli)
    await ApiKeys(store).set_admin_key("first")
    await add_tenant(store, "t")
    await ownership.confirm_ownership(store, site.blobs)
    await site.push("a", "a1", "shared")
    return site


@pytest.fixture
async def new(store, redis_url, tmp_path, cli):
    async with open_unchecked(url := f"{redis_url}?db=1") as other:
        yield Site(other, url, tmp_path / "new", cli)


@pytest.fixture
def backups(tmp_path):
    return tmp_path / "fleet.backups"


@pytest.mark.parametrize("is_archived", [False, True], ids=["journal", "archive"])
@pytest.mark.parametrize("way", ["new store", "same store", "file", "earlier backup"])
async def test_a_restore_revives_nothing(old, new, backups, way, is_archived):
    store = old.store
    for name in ("suspended", "resumed", "deleted"):
        await add_tenant(store, name)
    await old.set_state("resumed", "suspended")
    (revoked_id, revoked), (_, kept) = await old.new_key(), await old.new_key()
    for name, text in [
        ("a", "a2"),
        ("a", "a3"),
        ("gone", "g1"),
        ("pruned", "p1"),
        ("pruned", "p2"),
    ]:
        await old.push(name, text)
    await old.push("replaced", "r1")
    await Aliases(store).set("t", Reference("a"), {1: 0.25, 2: 0.75}, ACTOR)
    await Aliases(store).set("t", Reference("a", "canary"), {3: 1}, ACTOR)
    source = backups.with_suffix(".jsonl") if way == "file" else backups
    await old.run("backup", source)

    await ApiKeys(store).revoke("t", revoked_id, ACTOR)
    await ApiKeys(store).set_admin_key("second")
    await old.set_state("suspended", "suspended")
    await old.set_state("resumed", "active")
    for name in ("brief", "late"):
        await add_tenant(store, name)
    await old.push("replaced", "r2")
    await old.prune("replaced", 1)
    for name in ("deleted", "brief"):
        await delete_tenant(store, name, ACTOR)
    for name, text in [("a", "a4"), ("later", "l1"), ("pruned", "p3")]:
        await old.push(name, text)
    await old.delete("gone")
    await old.push("gone", "g2")
    await Aliases(store).delete("t", Reference("a", "canary"), ACTOR)
    await old.prune("a", 1)
    await old.prune("pruned", 2)
    await old.acknowledge()
    if is_archived:
        await Archiver(store, old.blobs).archive(LATER)
    history = await old.events()
    if way == "same store":
        new.settings["blob_store"], new.root, new.blobs = str(old.root), old.root, old.blobs
    if way == "earlier backup":
        await old.run("backup", backups)
        source = min(backups.glob("catalogs/*"))
        shutil.rmtree(old.root)

    said = await new.run("restore", source)
    assert re.findall(r"^  (.+)", said, re.MULTILINE) == ["t/pruned", "t/replaced", "late"]
    assert "3 of 3 versions have all their blobs" in said
    assert f"known up to {history[-1].time:%Y-%m-%d %H:%M:%S} UTC" in said
    assert ("--resume" in said) == (way in ("same store", "file"))

    keys = ApiKeys(new.store)
    assert [bool(await keys.grant(each)) for each in (revoked, "first", kept)] == [
        False,
        False,
        True,
    ]
    names = ("suspended", "resumed", "deleted", "late")
    states = [(await Tenants(new.store).get(name)).state for name in names]
    assert states == ["suspended", "active", "deleted", "suspended"]
    with pytest.raises(AlreadyExistsError):
        await Tenants(new.store).create(Tenant(name="brief"), ACTOR)
    assert await new.labels() == {"a@2", "a@3", "pruned@1"}
    assert await shares(new.store) == {2: 1}
    assert set(await Catalog(new.store).aliases("t", "a")) == {"default"}
    assert await new.stored_bytes() == len("a2a3p1")
    assert way == "same store" or new.left() == {"a2", "a3", "p1"}
    assert (await new.events())[: len(history)] == history
    numbers = [(await new.push(name, "fresh")).number for name in ("a", "gone", "later")]
    assert numbers == [5, 3, 2]


async def test_labels_and_the_latest_rule_stay_and_what_was_deleted_stays_so(old, new, backups):
    versions = Versions(old.store)

    async def step(name, number, **options):
        staged = replace(await old.stage(f"{name}{number}"), labels={"step": str(number)})
        await versions.add(name, staged, ACTOR, **options)

    for number in range(1, 6):
        await step("run", number, retention=Retention(keep_last=5))
    await step("freed", 1, retention=Retention(keep_last=1))
    await old.run("backup", backups)
    await versions.delete(FullName("t", "run", 3), ACTOR)
    await step("run", 6, retention=(rule := Retention(keep_last=4, keep_for=timedelta())))
    await versions.set_retention("t", "freed", Retention(keep_last=2), ACTOR)
    await versions.set_retention("t", "freed", Retention(), ACTOR)
    await old.acknowledge()

    await new.run("restore", backups)
    run, freed = [await Catalog(new.store).adapter("t", name) for name in ("run", "freed")]
    assert {n: v.labels["step"] for n, v in run.versions.items()} == {
        n: str(n) for n in (1, 2, 4, 5)
    }
    assert (run.retention, freed.retention) == (rule, Retention())
    assert (await new.push("run", "fresh")).number == 7


async def test_what_a_rule_pruned_comes_back_unless_its_adapter_was_deleted(old, new, backups):
    versions, rule = Versions(old.store), Retention(keep_last=2)

    async def train(*steps):
        for step in steps:
            for name in ("run", "deleted", "emptied"):
                staged = await old.stage(f"{name}{step}")
                await versions.add(name, staged, ACTOR, promote=name != "emptied", retention=rule)

    await train(1, 2, 3)
    await old.run("backup", backups)
    await train(4, 5, 6)
    await old.delete("deleted")
    for number in (5, 6):
        await versions.delete(FullName("t", "emptied", number), ACTOR)
    await old.acknowledge()
    assert "run3" not in await old.left_after(60)

    assert "These names are gone" not in await new.run("restore", backups)
    assert await new.labels() == {"a@1", "run@2", "run@3"}
    assert new.left() == {"a1", "shared", "run2", "run3"}
    assert (await Catalog(new.store).adapter("t", "run")).current.number == 3
    await new.push("run", "next")
    assert await new.labels() == {"a@1", "run@3", "run@7"}


async def test_a_second_restore_knows_what_the_first_restored_fleet_did(old, new, backups):
    key_id, key_hash = await old.new_key()
    await old.run("backup", backups)
    new.settings["blob_store"], new.blobs = str(old.root), old.blobs
    await new.run("restore", backups)
    await new.run("blobs", "--resume")
    await ApiKeys(new.store).revoke("t", key_id, ACTOR)
    await new.acknowledge()
    await new.run("backup", backups)  # it is still the same fleet's folder
    max(backups.glob("catalogs/*")).unlink()

    await new.store.flushdb()
    await new.run("restore", backups)
    assert not await ApiKeys(new.store).grant(key_hash)


@pytest.mark.parametrize("is_backed_up_again", [False, True])
async def test_a_second_restore_finds_the_first_ones_new_store(
    old, new, backups, tmp_path, is_backed_up_again
):
    key_id, key_hash = await old.new_key()
    await old.run("backup", backups)
    await new.run("restore", backups)
    if is_backed_up_again:
        await new.run("backup", backups)
        shutil.rmtree(old.root)
        shutil.rmtree(backups / "blobs/successors")
    await ApiKeys(new.store).revoke("t", key_id, ACTOR)
    await new.push("a", "a2")
    await new.acknowledge()

    await new.store.flushdb()
    new.settings["blob_store"] = str(tmp_path / "third")
    catalog = min(backups.glob("catalogs/*")).relative_to(backups)
    with chdir(backups):
        said = await new.run("restore", catalog)
    assert f"No later change is recorded in {new.root}" in said
    assert not await ApiKeys(new.store).grant(key_hash)
    assert (await new.push("a", "fresh")).number == 3


async def test_a_rehearsal_changes_nothing_for_the_real_fleet(old, new, backups, tmp_path):
    await old.run("backup", backups)
    await new.run("restore", backups, "--rehearsal")
    await new.delete("a")
    await new.acknowledge()
    assert "another fleet" in await new.run("backup", backups, "--keep", 1, status=1)
    await new.store.flushdb()
    new.settings["blob_store"] = str(old.root)
    assert "another fleet" in await new.run("restore", backups, "--rehearsal", status=1)
    await new.run("restore", backups)
    assert await new.labels() == {"a@1"}


async def test_a_deleted_adapter_can_be_had_back_and_a_revoked_key_cannot(old, new, backups):
    key_id, key_hash = await old.new_key()
    await old.run("backup", backups)
    await old.delete("a")
    await ApiKeys(old.store).revoke("t", key_id, ACTOR)
    await old.acknowledge()
    await new.run("restore", backups, "--rehearsal", "--undelete")
    assert (await shares(new.store), new.left()) == ({1: 1}, {"a1", "shared"})
    assert not await ApiKeys(new.store).grant(key_hash)


async def test_two_copies_of_a_fleet_cannot_share_a_destination(old, new, backups):
    await old.run("backup", backups)
    await new.run("restore", backups)
    await old.push("b", "b1")
    await old.run("backup", backups)
    assert "changes that this fleet lacks" in await new.run(
        "backup", backups, "--keep", 1, status=1
    )


async def test_a_spooled_batch_that_the_backup_has_is_not_billed_again(old, new, backups):
    await UsageLedger(old.store).record("gateway", 1, requests(7))
    await UsageSpool(old.store, old.blobs).put("gateway", 1, requests(7))
    await old.run("backup", backups)
    await new.run("restore", backups)
    await UsageSpool(new.store, new.blobs).deliver()
    assert await new.bill() == 7
    assert await new.store.ttl("lorafleet:usage:sender:gateway") > 0


async def test_a_damaged_archive_is_named_and_does_not_stop_a_restore(old, new, backups):
    await Archiver(old.store, old.blobs).archive(LATER)
    await old.run("backup", backups)
    shutil.rmtree(old.root)
    (file := next(backups.glob("blobs/audit/*/*"))).write_bytes(b"damaged")
    assert file.name in await new.run("restore", backups)
    assert file.name in await new.run("blobs", status=1)
    assert await new.labels() == {"a@1"}


async def test_it_says_when_it_cannot_know_and_where_to_look(old, new, backups, tmp_path):
    key_id, key_hash = await old.new_key()
    await old.run("backup", backups)
    await ApiKeys(old.store).revoke("t", key_id, ACTOR)
    await old.acknowledge()
    old.root.rename(moved := tmp_path / "moved")

    assert "repeat those changes" in await new.run("restore", backups)
    assert not old.root.exists()
    assert new.left() == {"a1", "shared"}
    await new.store.flushdb()
    assert "no fleet's blob store" in await new.run(
        "restore", backups, "--old-store", tmp_path, status=1
    )
    assert "Changes after the backup: 1." in await new.run("restore", backups, "--old-store", moved)
    assert not await ApiKeys(new.store).grant(key_hash)


async def test_an_old_store_that_fails_stops_the_restore(old, new, backups):
    await old.run("backup", backups)
    (old.root / "fleet").unlink()
    (old.root / "fleet").symlink_to("fleet")
    assert "--old-store none" in await new.run("restore", backups, status=1)
    assert not await new.store.dbsize()
    await new.run("restore", backups, "--old-store", "none")


async def test_usage_that_reached_the_blob_store_is_billed_once(old, new, backups):
    ledger, archiver = UsageLedger(old.store), Archiver(old.store, old.blobs)
    await ledger.record("gateway", 1, requests(1, days_ago=9) | requests(10, days_ago=3))
    await archiver.archive(datetime.now(UTC) - timedelta(days=5))
    await old.run("backup", backups)
    await ledger.record("gateway", 2, requests(100, days_ago=3) | requests(1000, days_ago=2))
    await archiver.archive(datetime.now(UTC))
    await UsageSpool(old.store, old.blobs).put("gateway", 3, requests(10_000))

    await new.run("restore", backups, "--old-store", "none")
    assert await new.bill() == 11
    shutil.rmtree(new.root)
    await new.store.flushdb()
    await new.run("restore", backups)
    await UsageSpool(new.store, new.blobs).deliver()
    assert await new.bill() == 11_111


async def test_backups_are_incremental_and_old_ones_can_go(old, new, backups):
    assert "New files: 2, of 8 bytes" in await old.run("backup", backups)
    await old.delete("a")
    await old.push("b", "b1", "shared")
    assert "New files: 1, of 2 bytes" in await old.run("backup", backups)
    assert len(list(backups.glob("blobs/tenants/t/*"))) == 3
    assert "deleted: 2" in await old.run("backup", backups, "--keep", 1)
    assert {file.read_text() for file in backups.glob("blobs/tenants/t/*")} == {"b1", "shared"}
    assert backups.stat().st_mode & 0o077 == 0

    shutil.rmtree(old.root)
    await new.run("restore", backups)
    assert (await new.labels(), new.left()) == ({"b@1"}, {"b1", "shared"})
    assert "is on" in await new.run("blobs")


async def test_a_bucket_holds_backups(old, new, s3_options):
    old.settings["blob_options"] = new.settings["blob_options"] = s3_options
    await UsageLedger(old.store).record("gateway", 1, requests(7))
    await Archiver(old.store, old.blobs).archive(LATER)
    bucket = f"s3://{BUCKET}/whole backups"
    await old.run("backup", bucket)
    assert "New files: 0" in await old.run("backup", bucket)
    shutil.rmtree(old.root)
    new.settings["blob_store"] = f"s3://{BUCKET}/restored"
    new.blobs = BlobStore(new.settings["blob_store"], s3_options)
    assert "1 of 1 versions have all" in await new.run("restore", bucket)
    assert await new.bill() == 7


async def test_a_version_deleted_during_a_backup_is_no_loss(old, new, backups, monkeypatch):
    async def snapshot_and_delete(database, location):
        monkeypatch.undo()
        backup = await repository.take_snapshot(database, location)
        await Versions(database).delete_adapter("t", "a", ACTOR)
        shutil.rmtree(old.root / "tenants")
        return backup

    monkeypatch.setattr(repository, "take_snapshot", snapshot_and_delete)
    await old.run("backup", backups)
    assert "0 of 0 versions" in await new.run("restore", backups, "--old-store", "none")


async def test_a_damaged_blob_fails_the_backup_and_deletes_no_older_one(old, backups):
    await old.run("backup", backups)
    version = await old.push("b", "b1")
    old.file_of(version.content.digest).write_text("b?")
    assert version.content.digest in await old.run("backup", backups, "--keep", 1, status=1)
    assert len(list(backups.glob("catalogs/*"))) == 2


async def test_places_that_are_somebody_elses_are_refused(old, new, backups, tmp_path):
    for place in (old.root, old.folder):
        assert "Back up somewhere else" in await old.run("backup", place, status=1)
    assert "Give s3://" in await old.run("backup", "ftp://host/x", status=1)
    assert "no finished backup" in await new.run("restore", tmp_path, status=1)
    await old.run("backup", backups)
    await new.blobs.write("fleet", ownership.OwnerMarker(id="another").model_dump_json().encode())
    assert "belongs to another fleet" in await new.run("restore", backups, status=1)
    assert not await new.store.dbsize()
    await old.store.hset("lorafleet:fleet", "id", "emptied")
    assert "another fleet" in await old.run("backup", backups, "--keep", 1, status=1)

"""From one real Redis to an empty one, through a file."""

import ast
import asyncio
import itertools
import stat
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import redis

from lorafleet.errors import ConfigurationError, CorruptDataError, LorafleetError, UnavailableError
from lorafleet_store import database
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.audit import AuditLog
from lorafleet_store.backup import restore as restoring
from lorafleet_store.backup import snapshot
from lorafleet_store.backup.restore import RestoreSources
from lorafleet_store.backup.snapshot import read_snapshot, write_snapshot
from lorafleet_store.blobs import ownership
from lorafleet_store.database import PageRequest
from lorafleet_store.inventory import all_versions
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from lorafleet_store.tenants.usage import UsageKey, UsageLedger
from tests.catalog import ACTOR, add_tenant
from tests.disk import ROOM_BYTES, full_disk
from tests.stored import World

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ("adapter_store", "cluster", "deployments")


async def restore(database, backup):
    await restoring.restore(database, RestoreSources(backup, None, None, {}, []), None)


async def back_up(store, file):
    write_snapshot(await snapshot.take_snapshot(store), file)


@pytest.fixture
async def world(store, tmp_path):
    world = await World.new(store, tmp_path)
    await world.push("a", "aaa", "shared")
    await world.push("b", "bbb", "shared")
    await add_tenant(store, "usage")  # a name that is also a part of other keys
    await ApiKeys(store).create(Grant(tenant="usage", scopes={"infer"}, label="ü\u2028\n"), ACTOR)
    usage = {UsageKey("2026-01-02T03", "t", "b", "a", 1): Counter(requests=2**60)}
    await UsageLedger(store).record("gateway", 1, usage)
    return world


@pytest.fixture
async def file(world, store, tmp_path):
    await back_up(store, tmp_path / "backup")
    return tmp_path / "backup"


@pytest.fixture
async def empty(redis_url):
    async with database.open_unchecked(f"{redis_url}?db=1") as other:
        yield other


async def contents(store):
    """By name, without the prefix."""
    readers = {
        "string": store.get,
        "hash": store.hgetall,
        "zset": lambda name: store.zrange(name, 0, -1, withscores=True),
        "stream": store.xrange,
    }
    return {
        name.removeprefix("lorafleet:"): await readers[await store.type(name)](name)
        for name in await store.keys()
    }


async def assert_restored(store, copy):
    before, after = await contents(store), await contents(copy)
    assert after.pop("fleet")["id"] != before.pop("fleet")["id"]
    assert after["audit"].pop()[1]["action"] == "fleet.restore"
    for name in ("garbage", "renewing"):
        before.pop(name, None)
    assert after == before


async def test_everything_durable_is_carried(world, store, empty, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "PAGE", 2)
    monkeypatch.setattr(restoring, "BATCH", 3)
    await back_up(store, file := tmp_path / "backup")
    await restore(empty, read_snapshot(file))
    await assert_restored(store, empty)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def keys_in_the_source():
    """Every key that `redis_key` or `tenant_key` builds, with x for what varies."""
    prefixes = {"redis_key": [], "tenant_key": ["tenant"]}
    sources = (file.read_text() for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    return {
        ":".join(prefix + [p.value if isinstance(p, ast.Constant) else "x" for p in node.args])
        for source in sources
        if any(function in source for function in prefixes)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call)
        and (prefix := prefixes.get(getattr(node.func, "id", None))) is not None
    }


async def test_no_key_is_left_out_unless_it_is_named_here(store, empty, tmp_path):
    names = keys_in_the_source() - {"", "*", "x", "fleet", "tenant:*:audit", "usage:sender:"}
    names |= {"tenant:x:usage:x", "tenant:x:usage:x:x"}  # which only scripts name
    for name in names - {"audit", "blobs"}:
        await store.hset(f"lorafleet:{name}", "field", "value")
    await AuditLog(store).record("t", ACTOR, "action", "target")
    await back_up(store, tmp_path / "backup")
    await restore(empty, read_snapshot(tmp_path / "backup"))
    assert {"keys", "usage:sealed", "tenant:x:last_numbers"} < names
    hints = {"hot:x", "activity:x", "tenant:x:activity:x"}
    assert names - set(await contents(empty)) == {
        "garbage",
        "collecting",
        "collected",
        *hints,
        "blobs",
        "tenant:x:stored_bytes",  # which follows from the versions, as `blobs` does
        "batches:open",
    }


async def test_a_type_that_it_cannot_hold_is_not_dropped_silently(store, tmp_path):
    await store.sadd("lorafleet:new", "member")
    with pytest.raises(LorafleetError, match="lorafleet:new is a set"):
        await back_up(store, tmp_path / "backup")


async def test_a_busy_fleets_backup_is_of_one_moment(world, store, empty, tmp_path, monkeypatch):
    async def churn():
        for number in itertools.count():
            await world.push(f"n{number}", f"own {number}", "shared")
            await world.delete(f"n{number - 2}")
            if done.is_set():  # on Python 3.11, Redis's client can swallow a cancellation
                return

    for limit in ("PAGE", "ITEMS_AT_ONCE"):
        monkeypatch.setattr(snapshot, limit, 1)
    monkeypatch.setattr(snapshot, "CHANGES_AT_ONCE", 3)
    done, churning = asyncio.Event(), asyncio.create_task(churn())
    for _ in range(5):
        await back_up(store, tmp_path / "backup")
        await empty.flushdb()
        await restore(empty, read_snapshot(tmp_path / "backup"))
        versions = [version async for version in all_versions(empty)]
        counts = Counter(f"t/{digest}" for version in versions for digest in version.blobs)
        assert await empty.hgetall("lorafleet:blobs") == {b: str(n) for b, n in counts.items()}
        actions = Counter(event["action"] for _, event in await empty.xrange("lorafleet:audit"))
        assert actions["version.push"] - actions["adapter.delete"] == len(versions)
    done.set()
    await churning
    assert actions["version.push"] > 2


async def test_no_script_of_a_backup_reads_much(world, store, tmp_path, monkeypatch):
    async def counted(*arguments):
        sizes.append(len(str(reply := await run(*arguments))))
        return reply

    hours = [
        UsageKey(f"2026-01-01T{n:02}", f"t{t}", "b", "a", 1) for n in range(24) for t in range(50)
    ]
    await UsageLedger(store).record("other", 1, {hour: Counter(requests=1) for hour in hours})
    sizes, run = [], store.eval_ro
    monkeypatch.setattr(store, "eval_ro", counted)
    monkeypatch.setattr(snapshot, "ITEMS_AT_ONCE", 100)
    await back_up(store, tmp_path / "backup")
    assert max(sizes) < sum(sizes) / 10


@pytest.mark.parametrize("is_read_first", [False, True])
async def test_a_backup_during_a_move_has_each_row_once(
    world, store, empty, monkeypatch, is_read_first
):
    async def move_meanwhile(*arguments, **options):
        monkeypatch.undo()
        early = await store.xrange(*arguments, **options)
        await Archiver(store, world.blobs).archive(datetime.now(UTC) + timedelta(days=3))
        return early if is_read_first else await store.xrange(*arguments, **options)

    async def records(database):
        archiver = Archiver(database, world.blobs)
        usage = await archiver.usage.page(None, None, None, PageRequest())
        return usage.items, (await archiver.audit.page("t", PageRequest())).items

    expected = await records(store)
    monkeypatch.setattr(store, "xrange", move_meanwhile)
    await restore(empty, await snapshot.take_snapshot(store))
    assert await records(empty) == expected
    await ownership.take_ownership(empty, world.blobs)
    await Archiver(empty, world.blobs).archive(datetime.now(UTC) + timedelta(days=3))
    assert await records(empty) == expected


async def test_a_backup_that_fails_leaves_the_last_one(store, file, monkeypatch):
    async def lose_everything(*arguments, **options):
        await store.flushall()
        return []

    before = file.read_bytes(), set(file.parent.iterdir())
    await store.set("lorafleet:large", "x" * ROOM_BYTES)
    with full_disk(), pytest.raises(ConfigurationError, match="File too large"):
        await back_up(store, file)
    with pytest.raises(ConfigurationError, match="not a plain file"):
        await back_up(store, file.parent)
    monkeypatch.setattr(store, "xrange", lose_everything)
    with pytest.raises(UnavailableError, match="lost data"):
        await back_up(store, file)
    with pytest.raises(ConfigurationError, match="holds no fleet"):
        await back_up(store, file)
    assert (file.read_bytes(), set(file.parent.iterdir())) == before


def test_any_truncation_or_damage_is_refused(file):
    whole = file.read_bytes()
    line_ends = [place + 1 for place, byte in enumerate(whole[:-1]) if byte == ord("\n")]
    for place in (*range(0, len(whole) - 1, 37), *line_ends):
        flipped = whole[:place] + bytes([whole[place] ^ 0x80]) + whole[place + 1 :]
        for spoilt in (whole[:place], flipped):
            file.write_bytes(spoilt)
            with pytest.raises(CorruptDataError):
                read_snapshot(file)


def test_a_copy_with_other_line_endings_is_the_same_backup(file):
    before = read_snapshot(file)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert read_snapshot(file) == before


def test_a_newer_backup_is_refused_whatever_follows_its_first_field(tmp_path):
    (tmp_path / "backup").write_bytes(b'{"lorafleet_backup": 99}\n\xff\x00')
    with pytest.raises(ConfigurationError, match=r"format 99.*Upgrade"):
        read_snapshot(tmp_path / "backup")


async def test_a_redis_that_is_not_empty_is_left_alone(store, empty, file):
    await empty.set("somebodys", "data")
    await store.delete("lorafleet:renewing")
    for target in (store, empty):
        before = await contents(target)
        with pytest.raises(ConfigurationError, match="not empty"):
            await restore(target, read_snapshot(file))
        assert await contents(target) == before


async def test_an_interrupted_restore_is_not_served(store, empty, file, redis_url, monkeypatch):
    async def cut_off(*_):
        await empty.set("lorafleet:from-another-backup", 1)
        raise redis.ConnectionError

    with monkeypatch.context() as patch:
        patch.setattr(restoring, "_finish", cut_off)
        with pytest.raises(redis.ConnectionError):
            await restore(empty, read_snapshot(file))
    for use in (database.connect(f"{redis_url}?db=1"), back_up(empty, file)):
        with pytest.raises(ConfigurationError, match="has not finished"):
            await use
    await restore(empty, read_snapshot(file))
    await assert_restored(store, empty)


async def test_of_two_restores_at_once_one_stops(store, empty, file, monkeypatch):
    monkeypatch.setattr(restoring, "BATCH", 1)
    both = [restore(empty, read_snapshot(file)) for _ in range(2)]
    outcomes = await asyncio.gather(*both, return_exceptions=True)
    (error,) = (each for each in outcomes if isinstance(each, Exception))
    assert "another restore" in str(error)
    await assert_restored(store, empty)


async def test_a_restored_catalog_deletes_nothing_until_it_is_resumed(world, empty, file, tmp_path):
    await restore(empty, read_snapshot(file))
    restored = World(empty, tmp_path)
    await restored.delete("a")
    with pytest.raises(ownership.OwnershipError, match="restored from a backup"):
        await restored.left_after(999)
    assert await world.left_after(999) == {"aaa", "bbb", "shared"}

    await ownership.take_ownership(empty, restored.blobs)
    assert await restored.left_after(999) == {"bbb", "shared"}

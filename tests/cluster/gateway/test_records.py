"""What a gateway keeps in the blob store: the journal, the archive and spooled usage."""

import asyncio
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from lorafleet_store.archive import journal
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.audit import StreamId
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.tenants.usage import UsageKey, UsageLedger, UsageSpool, hour_of
from tests.catalog import add_version
from tests.cluster.gateway.scripted import running_gateway, until

pytestmark = pytest.mark.slow


@pytest.fixture
def blobs(tmp_path):
    return BlobStore(str(tmp_path / "blobs"))


def used(days_ago):
    hour = hour_of(datetime.now(UTC) - timedelta(days=days_ago))
    return {UsageKey(hour, "default", "b", "a", 1): Counter(requests=1, output_tokens=days_ago + 1)}


async def test_a_change_is_in_the_journal_when_it_is_acknowledged(
    store, blobs, tmp_path, monkeypatch
):
    async def last_action():
        entries = await journal.entries_after(blobs, StreamId(0, 0))
        return entries[max(entries)]["action"]

    monkeypatch.setattr(AuditJournal, "write_forever", lambda _: asyncio.Event().wait())
    async with running_gateway(store, tmp_path) as gateway, gateway.client() as client:
        for digest in "01234":
            await add_version(store, "a", digest, tenant="default")
        await client.model("a@canary").promote(3)
        await (acme := client.tenant("acme")).create()
        key = await acme.create_key()
        for change, action in [
            (lambda: acme.revoke_key(key.key.id), "key.revoke"),
            (acme.suspend, "tenant.suspend"),
            (acme.delete, "tenant.delete"),
            (client.model("a@canary").delete, "alias.delete"),
            (lambda: client.model("a").retain(5), "retention.set"),
            (client.model("a@1").delete, "version.delete"),
            (lambda: client.model("a").prune(keep_last=1), "version.prune"),
            (client.model("a").delete, "adapter.delete"),
        ]:
            await change()
            assert await last_action() == action


async def test_a_failing_store_holds_up_no_revocation_and_shows(store, blobs, tmp_path):
    async def is_behind():
        return (await gateway.scrape_after(0)).total("journal_behind")

    async with running_gateway(store, tmp_path) as gateway, gateway.client() as client:
        (obstacle := tmp_path / "blobs/journal").touch()
        key = await client.tenant("default").create_key()
        await client.tenant("default").revoke_key(key.key.id)
        assert await is_behind()
        obstacle.unlink()
        while await is_behind():
            pass
    assert len(await journal.entries_after(blobs, StreamId(0, 0))) == 2


async def test_every_interface_reads_the_same_after_a_move(store, blobs, tmp_path):
    async def answers():
        console = (await http.get("/console/api/usage?period=week")).json()
        return console["rows"], [r async for r in client.usage()], [e async for e in client.audit()]

    async with (
        running_gateway(store, tmp_path) as gateway,
        gateway.client() as client,
        gateway.http() as http,
    ):
        await UsageLedger(store).record("another", 1, used(3) | used(2) | used(0))
        await client.tenant("acme").create()
        before = await answers()
        while await store.exists("lorafleet:usage") or await store.xlen("lorafleet:audit"):
            await Archiver(store, blobs).archive(datetime.now(UTC) + timedelta(days=3))
        assert await answers() == before
    assert (before[0][0]["output_tokens"], len(before[1]), len(before[2])) == (8, 3, 1)


async def test_a_gateway_archives_and_delivers_by_itself(store, blobs, tmp_path):
    await UsageLedger(store).record("another", 1, used(3))
    await UsageSpool(store, blobs).put("a dead gateway", 1, used(0))
    (spooled,) = (tmp_path / "blobs/spool").iterdir()
    async with running_gateway(store, tmp_path) as gateway, gateway.client() as client:
        await until(lambda: (tmp_path / "blobs/usage").exists() and not spooled.exists())
        assert [row.output_tokens async for row in client.usage()] == [4, 1]

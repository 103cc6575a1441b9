"""What earlier releases wrote is still whole. `make.py` tells what was done to each fleet."""

import asyncio
import json
import re
import shutil
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from lorafleet_cluster.commands import backup
from lorafleet_cluster.config import load_config
from lorafleet_cluster.local.data_folder import DataFolder
from lorafleet_cluster.serve import preflight
from lorafleet_deployments.pinning import open_base
from lorafleet_store import database
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.store import BASES, tenant_area
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import PageRequest
from lorafleet_store.fleet.warm_adapters import KeepWarmRule, WarmAdapters
from lorafleet_store.inventory import all_versions, take_inventory
from lorafleet_store.tenants.api_keys import ApiKeys, hash_key
from lorafleet_store.tenants.tenants import Quotas, Tenants
from lorafleet_store.tenants.usage import start_of
from lorafleet_store.tensors.canonical import CanonicalAdapter
from tests.catalog import add_version
from tests.deployments.engines.harness import read_updates

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
ALL = PageRequest(1000)
CURRENT = str(database.FORMAT_VERSION)
# By the source: those that a restore adds.
NEW_EVENTS = {"data folder": 0, "backup": 1, "whole backup": 2}
ROLLBACKS = {"format-2": (1, 2), "format-3": (1,)}  # as each stored them for the same split
SOURCES = [
    pytest.param(kept, source, id=f"{kept.name} {source}")
    for kept in FORMATS
    for source in NEW_EVENTS
    if (kept.name, source) != ("format-2", "whole backup")
]


def test_the_current_format_is_kept():
    assert f"format-{database.FORMAT_VERSION}" in [kept.name for kept in FORMATS]


@pytest.mark.parametrize(("kept", "source"), SOURCES)
def test_it_is_whole(kept, source, tmp_path):
    config = load_config(None, str(kept / "tiny"), {}, {"data_dir": tmp_path / "data"})
    if source == "backup":
        shutil.copytree(kept / "data/blobs", config.data_dir / "blobs")
        backup.restore(config, str(kept / "backup.jsonl"), print)
    elif source == "whole backup":
        backup.restore(config, str(shutil.copytree(kept / "backups", tmp_path / "backups")), print)
    else:
        shutil.copytree(kept / "data", config.data_dir)
    expected = json.loads((kept / "expected.json").read_text())

    async def check(storage):
        async with await database.connect(storage.redis_url) as store:
            blobs = storage.open_blobs()
            assert await preflight.check_catalog(config, store, pytest.fail) == set()
            await check_tenants(store, expected)
            archiver, num_new_events = Archiver(store, blobs), NEW_EVENTS[source]
            await check_records(archiver, expected, num_new_events)
            await check_blobs(store, blobs, config.bases[0], tmp_path)
            if source != "backup":
                await archiver.archive(datetime(2999, 1, 1, tzinfo=UTC))
                assert await store.hget("lorafleet:fleet", "format_version") == CURRENT
                assert not [
                    k for k in await store.keys() if re.search("tenant:.*:(audit|usage)", k)
                ]
                await check_records(archiver, expected, num_new_events)
                await ownership.confirm_ownership(store, blobs)
            await check_catalog(store, expected, ROLLBACKS[kept.name])

    with DataFolder(config).attached() as storage:
        asyncio.run(check(storage))


async def check_tenants(store, expected):
    tenants = Tenants(store)
    states = {tenant.name: tenant.state for tenant in (await tenants.page(ALL)).items}
    assert states == {"acme": "active", "default": "active", "suspended": "suspended"}
    assert (await tenants.get("gone")).state == "deleted"
    acme, (holdings,) = await tenants.get("acme"), await tenants.storage_usage(["acme"])
    assert (acme.weight, acme.sources) == (2, ("s3://acme/trained",))
    assert acme.quotas == Quotas(adapters=10, stored_bytes=10**9)
    assert (holdings.adapters, holdings.stored_bytes) == (2, expected["stored_bytes"])

    for secret, key_id in expected["keys"].items():
        grant = await ApiKeys(store).grant(hash_key(secret))
        assert (grant and grant.id) == key_id
    assert {
        (grant.adapter, grant.scopes, grant.expires and grant.expires.year)
        for grant in (await ApiKeys(store).page("acme", ALL)).items
    } == {(None, frozenset({"infer", "manage"}), None), ("support", frozenset({"infer"}), 2999)}


async def check_records(archiver, expected, num_new_events):
    for tenant in (None, "acme"):
        rows = (await archiver.usage.page(tenant, None, None, ALL)).items
        usage = [a._asdict() | counts | {"hour": str(start_of(a.hour))} for a, counts in rows]
        assert usage == [{"is_batch": False} | row for row in expected["usage"]] != []

    async def events(tenant):
        page = await archiver.audit.page(tenant, ALL)
        return [asdict(event) | {"time": str(event.time)} for event in page.items]

    assert (await events(None))[num_new_events:] == expected["audit"] != []
    own = [event for event in await events(None) if event["tenant"] == "acme"]
    assert [e | {"time": 0} for e in await events("acme")] == [e | {"time": 0} for e in own]


async def check_blobs(store, blobs, source, scratch):
    inventory = await take_inventory(store, blobs)
    assert (inventory.broken, inventory.unreferenced) == ([], {})
    await blobs.fetch(BASES, (await Catalog(store).base("tiny")).text.tokenizer, scratch / "file")
    base, _ = await open_base(source, None, Catalog(store), blobs)

    async for version in all_versions(store):
        (folder := scratch / version.label).mkdir()
        for path, digest in (version.origin.files | {"canonical": version.content.digest}).items():
            await blobs.fetch(tenant_area("acme"), digest, folder / path)
        adapter = CanonicalAdapter(folder / "canonical")
        assert (adapter.header.base_fingerprint, len(adapter)) == (base.fingerprint, 7)
        for module, pushed in (read_updates(folder) if version.origin.files else {}).items():
            stored = adapter[module]
            np.testing.assert_allclose(stored.b @ stored.a, pushed.b @ pushed.a, atol=1e-6)


async def check_catalog(store, expected, rollbacks):
    versions = [version async for version in all_versions(store)]
    assert {version.label: version.content.digest for version in versions} == expected["versions"]
    aliases = await Catalog(store).aliases("acme", "support")
    assert {name: (alias.weights, alias.history) for name, alias in aliases.items()} == {
        "default": ({1: 0.9, 2: 0.1}, rollbacks),
        "canary": ({2: 1}, ()),
    }
    assert await WarmAdapters(store).kept() == [KeepWarmRule("acme", "support", 1)]
    names = [f"acme/{digest}" for version in versions for digest in version.blobs]
    assert await store.hgetall("lorafleet:blobs") == {n: str(names.count(n)) for n in names}
    for name, next_number in [("support", 3), ("deleted", 2)]:
        assert (await add_version(store, name, "new", tenant="acme")).number == next_number

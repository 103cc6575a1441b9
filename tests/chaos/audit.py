"""Lets a fleet settle, and reads what it has stored and what it still holds."""

import asyncio
from collections import Counter
from functools import partial
from time import monotonic, sleep

from lorafleet import AsyncClient, CorruptDataError, UnavailableError
from lorafleet_store import database
from lorafleet_store.archive.usage import UsageArchive
from lorafleet_store.blobs.store import BlobStore, tenant_area
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import iter_pages
from lorafleet_store.names import DEFAULT_ALIAS
from lorafleet_store.tenants.usage import UsageSpool
from tests.chaos.history import Audit
from tests.chaos.tenants import EVERYONE
from tests.chaos.waiting import until
from tests.fleet import wait_until

SETTLING_S = 90
DELIVERY_S = 30
GAUGES = ("running_requests", "waiting_requests", "kv_pages_used")


async def audit(fleet, tenants, deleted=()):
    """`deleted` are versions, as pairs of tenant and digest, of which no copy should be left."""
    leftovers = await asyncio.to_thread(_settle, fleet, deleted)
    await asyncio.to_thread(_flush_usage, fleet)
    await until(lambda: not fleet.spooled(), DELIVERY_S, period_s=0.1)
    leftovers["usage in the blob store"] = fleet.spooled()
    found = await _read_store(fleet, tenants, leftovers)
    async with fleet.client(AsyncClient) as operator:
        found.log = [[str(e.time), e.tenant, e.action, e.target] async for e in operator.audit()]
    return found


async def audit_stopped(fleet, tenants):
    """Usage that waits in the blob store counts, since the next gateway would deliver it."""
    async with await database.connect(fleet.redis.url) as store:
        await UsageSpool(store, BlobStore(str(fleet.blob_folder))).deliver()
    return await _read_store(fleet, tenants, {})


async def _read_store(fleet, tenants, leftovers):
    """Needs only Redis and the blobs."""
    blobs = BlobStore(str(fleet.blob_folder))
    versions, aliases, damaged, ledger = [], [], [], Counter()
    async with await database.connect(fleet.redis.url) as store:
        for tenant in tenants:
            async for summary in Catalog(store).adapters(tenant):
                adapter = await Catalog(store).adapter(tenant, summary.name)
                named = adapter.aliases.keys() - {DEFAULT_ALIAS}
                aliases += [[tenant, f"{adapter.name}@{alias}"] for alias in named]
                for version in adapter.versions.values():
                    row = [tenant, version.name, version.number, version.content.digest]
                    versions.append([*row, version == adapter.current])
                    damaged += [b for b in version.blobs if not await _is_whole(blobs, tenant, b)]
            usage = partial(UsageArchive(store, blobs).page, tenant, None, None)
            async for account, counts in iter_pages(usage):
                for counter, amount in counts.items():
                    ledger[tenant, account.adapter, account.version, counter] += amount
    rows = [[*row, amount] for row, amount in ledger.items()]
    return Audit(monotonic(), versions, rows, damaged, leftovers, aliases)


async def _is_whole(blobs, tenant, digest):
    try:
        async for _ in blobs.stream(tenant_area(tenant), digest):
            pass
    except CorruptDataError:
        return False
    return True


def _settle(fleet, deleted):
    deadline = monotonic() + SETTLING_S
    while any((leftovers := _leftovers(fleet, deleted)).values()) and monotonic() < deadline:
        sleep(0.25)
    return leftovers


def _leftovers(fleet, deleted):
    try:
        replicas = fleet.replicas()
    except UnavailableError:
        replicas = []
    with fleet.redis.client() as store:
        now, _ = store.time()
        claims = [
            store.zcount(database.redis_key("tenant", t, "running"), now, "+inf") for t in EVERYONE
        ]
    held = [adapter for replica in replicas for adapter in replica.adapters]
    digests = {digest for _, digest in deleted}
    blobs = [fleet.blob_folder / tenant_area(tenant) / digest for tenant, digest in deleted]
    return {gauge: sum(replica.counters[gauge] for replica in replicas) for gauge in GAUGES} | {
        "silent pools": int(not replicas),  # or it would all be zero for want of reports
        "requests": sum(replica.requests for replica in replicas),
        "adapters in use": sum(adapter.requests for adapter in held),
        "quota claims": sum(claims),
        # A reference that was never given back keeps these from going.
        "deleted adapters on replicas": sum(adapter.digest in digests for adapter in held),
        "deleted adapters in the store": sum(blob.exists() for blob in blobs),
    }


def _flush_usage(fleet):
    """A gateway stores its usage in order, so the operator's own comes after all the rest."""

    def billed():
        return sum(row.requests for row in operator.usage("default"))

    def has_met_all():
        with fleet.client() as client:
            answer = client.model("tiny").complete("a", max_tokens=1, explain=True)
        met.append(answer.served.route.gateway)
        return gateways <= set(met)

    with fleet.client(max_retries=6) as operator:
        gateways, met, before = fleet.listening_gateways(), [], billed()
        wait_until(has_met_all)
        wait_until(lambda: billed() >= before + len(met))

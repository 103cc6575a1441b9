import asyncio
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from functools import partial
from unittest.mock import AsyncMock, Mock

import pytest
import redis

from lorafleet.errors import InvalidRequestError, UnavailableError
from lorafleet_cluster.gateway.access.metering import UsageMeter
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.inference.admission import Admission
from lorafleet_store.archive.usage import UsageArchive
from lorafleet_store.blobs import ownership
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.database import PageRequest, iter_pages
from lorafleet_store.records import Base
from lorafleet_store.tenants.tenants import Tenant
from lorafleet_store.tenants.usage import UsageKey, UsageLedger, UsageSpool

ACCOUNT = UsageKey("2026-01-02T03", "t", "base", "a", 1)
BASE = ResolvedModel("base", Base.model_construct(id="base"), None, ())


async def rows(store):
    archive = UsageArchive(store, None)
    return [row async for row in iter_pages(partial(archive.page, None, None, None))]


@pytest.fixture
def spool(store, tmp_path):
    return UsageSpool(store, BlobStore(str(tmp_path)))


@pytest.mark.parametrize("is_store_down", [True, False])
@pytest.mark.parametrize("is_recorded", [True, False])
async def test_a_batch_counts_once_whether_it_or_its_answer_was_lost(
    store, spool, is_recorded, is_store_down
):
    class Unreliable(UsageLedger):
        failures = 2

        async def record(self, *batch):
            if is_recorded or not self.failures:
                await super().record(*batch)
            if self.failures:
                self.failures -= 1
                raise redis.ConnectionError

    async def put_and_fail(*batch):
        await UsageSpool.put(spool, *batch)
        raise UnavailableError

    if is_store_down:
        spool.put = put_and_fail
    meter, other = UsageMeter(Unreliable(store), spool), UsageMeter(UsageLedger(store), spool)
    for tokens in (1, 10, 100):
        meter.add(ACCOUNT, {"output_tokens": tokens})
        await meter.flush()
    other.add(ACCOUNT, {"output_tokens": 1000})
    await other.flush()
    await spool.deliver()
    assert await rows(store) == [(ACCOUNT, {"output_tokens": 1111})]


async def hang(*_):
    await asyncio.Future()


@pytest.mark.parametrize("fault", [redis.ConnectionError, redis.OutOfMemoryError, hang])
async def test_usage_held_in_an_outage_outlives_its_gateway(store, spool, monkeypatch, fault):
    monkeypatch.setattr("lorafleet_cluster.gateway.access.metering.REDIS_TIMEOUT_S", 0.01)
    doomed = UsageMeter(Mock(record=AsyncMock(side_effect=fault)), spool)
    for tokens in (1, 10):
        doomed.add(ACCOUNT, {"output_tokens": tokens})
        await doomed.close()
    assert await rows(store) == []
    await asyncio.gather(spool.deliver(), spool.deliver())  # by two other gateways
    await store.delete(*await store.keys("lorafleet:usage:sender:*"))
    await spool.deliver()
    assert await rows(store) == [(ACCOUNT, {"output_tokens": 11})]


async def test_a_redis_that_was_emptied_takes_no_spooled_usage(store, spool, tmp_path):
    await ownership.confirm_ownership(store, BlobStore(str(tmp_path)))
    await spool.put("gateway", 1, {ACCOUNT: Counter(requests=1)})
    await store.flushall()
    await spool.deliver()
    assert (await rows(store), len(list(tmp_path.glob("spool/*")))) == ([], 1)


@pytest.mark.parametrize(("num_failures", "patience_s"), [(1, 4), (1000, 0.1)])
async def test_a_stopping_meter_tries_again_and_logs_what_is_lost(
    monkeypatch, caplog, num_failures, patience_s
):
    record = AsyncMock(side_effect=[redis.ConnectionError] * num_failures + [None])
    monkeypatch.setattr("lorafleet_cluster.gateway.access.metering.CLOSE_TIMEOUT_S", patience_s)
    meter = UsageMeter(Mock(record=record), Mock(put=AsyncMock(side_effect=UnavailableError)))
    meter.add(ACCOUNT, {"output_tokens": 123})
    await meter.close()
    assert ("'output_tokens': 123" in caplog.text) == (num_failures > 1)


async def test_mixes_make_only_so_many_rows_and_are_all_billed(store, spool):
    meter = UsageMeter(UsageLedger(store), spool)
    for scale in [*range(2, 302), 2]:
        meter.add(ACCOUNT._replace(adapter=f"a@1*{scale}", version=0), {"requests": 1})
        meter.add(ACCOUNT._replace(version=scale), {"requests": 1})
    meter.add(ACCOUNT._replace(tenant="other", adapter="a@1*301", version=0), {"requests": 1})
    await meter.flush()
    mixes = {(a.tenant, a.adapter): n["requests"] for a, n in await rows(store) if not a.version}
    assert (len(mixes), len(await rows(store))) == (102, 402)
    assert (mixes["t", "a@1*2"], mixes["t", "(other mixes)"], mixes["other", "a@1*301"]) == (
        2,
        200,
        1,
    )


async def test_pages_and_ranges(store):
    hours = [f"2026-01-{day:02}T{hour:02}" for day in (1, 2) for hour in range(24)]
    accounts = [
        UsageKey(hour, tenant, "org/base", adapter, version)
        for hour in hours
        for tenant in ("t", "t.2")
        for adapter, version in [("", 0), ("a", 2), ("a", 10), ("a@1*0.5+b@2*1", 0)]
    ]
    await UsageLedger(store).record("gateway", 1, {a: Counter(requests=1) for a in accounts})

    archive, paged, token = UsageArchive(store, None), [], ""
    while token or not paged:
        page = await archive.page(None, None, None, PageRequest(3, token))
        paged, token = paged + [account for account, _ in page.items], page.next_token
    assert paged == accounts

    start = datetime(2026, 1, 2, 5, 30, tzinfo=timezone(timedelta(hours=2)))
    found = await archive.page("t", start, datetime(2026, 1, 2, 5, tzinfo=UTC), PageRequest())
    assert [account for account, _ in found.items] == [
        each for each in accounts if each.tenant == "t" and each.hour in hours[27:29]
    ]
    with pytest.raises(InvalidRequestError, match="page_token"):
        await archive.page(None, None, None, PageRequest(token="é"))


@pytest.mark.parametrize(
    ("is_streamed", "ending", "while_open", "at_the_end"),
    [
        (True, None, True, True),
        (True, asyncio.CancelledError, True, True),
        (True, UnavailableError, True, True),
        (False, None, False, True),
        (False, asyncio.CancelledError, False, True),
        (False, UnavailableError, False, False),
    ],
)
async def test_what_is_billed(
    store, spool, new_limiter, is_streamed, ending, while_open, at_the_end
):
    async def bill():
        await meter.flush()
        return sum((counts for _, counts in await rows(store)), Counter())

    meter = UsageMeter(UsageLedger(store), spool)
    admission = Admission(new_limiter(), meter, BlobLeases(store))
    whole = Counter(requests=1, prompt_tokens=7, output_tokens=3)
    with suppress(UnavailableError, asyncio.CancelledError):
        async with admission.admit(Tenant(name="t"), BASE, 7, is_streamed) as tab:
            tab.count(7, 1)
            tab.count(0, 2)
            assert await bill() == (whole if while_open else {})
            if ending:
                raise ending
    assert await bill() == (whole if at_the_end else {})

"""What the console works out. `tests/end_to_end/test_console.py` has the page."""

import asyncio
import time
from collections import Counter
from datetime import timedelta

import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet.types import UsageRow
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.api.console import reports
from lorafleet_cluster.gateway.api.console.activity import ActivityRecorder, load_chart
from lorafleet_cluster.gateway.api.console.reports import ADAPTERS_SHOWN, PlacementMap
from lorafleet_cluster.gateway.telemetry.request_metrics import RequestSummary
from lorafleet_cluster.scheduling.view import PoolView
from lorafleet_store.archive.usage import UsageArchive
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.database import Page, open_unchecked
from lorafleet_store.fleet.activity import Activity
from lorafleet_store.fleet.load import ReplicaLimits, ReplicaLoad
from lorafleet_store.fleet.placement import ReplicaReport, ReplicaStats, Tier
from lorafleet_store.tenants.tenants import Tenants
from tests.catalog import ACTOR, add_tenant, add_version, staged
from tests.cluster.gateway.scripted import running_gateway, until


def summary(number, **fields):
    return RequestSummary(str(number), time.time(), **{"tenant": "default"} | fields)


async def test_two_gateways_requests_make_one_chart(store):
    await add_tenant(store, "default")
    recorders = [ActivityRecorder(Activity(store)) for _ in range(2)]
    for n in range(1, 101):
        recorders[n % 2].note_tokens("default", "prompt", 2)
        recorders[n % 2].note_tokens("default", "output", 3)
        recorders[n % 2].note(summary(n, first_token_s=n / 100, total_s=n, outcome="ok"))
    recorders[0].note(summary(101, outcome="quota_exceeded", prompt_tokens=900))
    recorders[0].note(summary(102, outcome="cancelled"))
    recorders[0].note(summary(103, outcome="invalid_api_key", tenant=""))
    for recorder in recorders:
        await recorder.flush()

    _, steps = await Activity(store).steps(None, 5)
    chart = load_chart(max(steps) + 5, steps, 5)
    counts = {"requests": 102, "failures": 1, "prompt_tokens": 200, "output_tokens": 300}
    latencies = {"first_token_p50": 0.5, "first_token_p95": 0.95, "total_p50": 50, "total_p95": 95}
    assert {name: 300 * chart["overall"][name] for name in counts} == pytest.approx(counts)
    assert {name: chart["overall"][name] for name in latencies} == pytest.approx(latencies, 0.09)
    assert chart["points"][0]["total_p50"] is None


@pytest.mark.slow
async def test_tokens_are_charted_before_their_request_ends(store, tmp_path):
    async with running_gateway(store, tmp_path) as gateway, gateway.client() as client:
        gateway.replicas.faults = ["hangs"]
        answering = asyncio.ensure_future(client.model("b").complete("Hi"))
        async with asyncio.timeout(30):
            while True:
                counts = sum((await Activity(store).steps("default", 5))[1].values(), Counter())
                if counts["output_tokens"] == 3:
                    break
        assert (counts["prompt_tokens"], counts["requests"]) == (2, 0)
        answering.cancel()


def test_a_step_that_is_not_over_is_neither_a_dip_nor_a_spike():
    def rate(now, requests):
        return load_chart(now, {0: Counter(requests=requests)}, 60)["points"][0]["requests"]

    assert rate(40, 80) == 2
    assert rate(0.001, 3) == 0.1


async def test_while_redis_is_away_nothing_piles_up(tmp_path, caplog):
    recorder = ActivityRecorder(Activity(open_unchecked(f"unix://{tmp_path}/none")))
    recorder.note(summary(1))
    await recorder.flush()
    await recorder.flush()
    assert caplog.text.count("will miss some requests") == 1


@pytest.mark.slow
async def test_the_map_of_2000_adapters_is_small_and_can_be_searched(store):
    await add_tenant(store, "big")
    for n in range(2000):
        await Versions(store).add(f"a{n:04}", staged(f"d{n}", tenant="big"), ACTOR, promote=True)
    for digest in ("old", "new"):
        await add_version(store, "mine", digest, tenant="small")
    tiers = {f"d{n}": Tier.DISK for n in range(2000)} | {"old": Tier.HOST, "a-mix": Tier.SLOT}
    status = ReplicaStats(
        ReplicaLimits(4, 8, 100), {"g": ReplicaLoad(requests=3, adapters={"d1999": 3})}
    )
    bases = FleetConfig(bases=[{"model": "b", "pools": [{}]}]).bases
    view = PoolView(bases[0].pools[0].name, 8)
    view.observe(
        "g", {"r1": ReplicaReport(status, tiers), "r2": ReplicaReport(status, {"d0": Tier.SLOT})}
    )
    placement = PlacementMap(bases, {view.name: view}, Catalog(store), Tenants(store))

    def names(replica, tier):
        return [adapter["name"] for adapter in replica["tiers"][tier]["adapters"]]

    first, _ = (await placement.pools(None, ""))[0]["replicas"]
    assert (first["tiers"]["disk"]["held"], len(names(first, "disk"))) == (
        2000,
        ADAPTERS_SHOWN[Tier.DISK],
    )
    assert names(first, "disk")[:2] == ["big/a1999@1", "big/a0000@1"]  # the busy one leads
    assert (names(first, "host"), names(first, "slot")) == (["small/mine@1"], ["a-mix"])
    first, _ = (await placement.pools("big", "A1234"))[0]["replicas"]
    assert names(first, "disk") == ["a1234@1"]

    nothing = {"held": 0, "found": 0, "adapters": []}
    own = {"held": 1, "found": 1, "adapters": [{"name": "mine@1", "requests": 0}]}
    replica = {"id": "r1", "tiers": {"slot": nothing, "host": own, "disk": nothing}}
    assert await placement.pools("small", "") == [
        {"name": view.name, "base": "b", "replicas": [replica]}
    ]
    assert await placement.pools("nobody", "") == []


def ledger(num_pages):
    """Each page has the same row in the first hour, and a new one in the last."""

    async def read(start, end, wanted):
        page = int(wanted.token or 0) + 1
        hours = {"a": start, f"b{page}": end - timedelta(hours=1)}
        rows = [UsageRow(hour, "", "", name, page, 0, 0, page) for name, hour in hours.items()]
        return Page(rows, str(page) if page < num_pages else "")

    return read


@pytest.mark.parametrize("period", reports.PERIODS)
async def test_usage_adds_up_every_page(period):
    added = await reports.usage_report(ledger(3), period)
    rows = [(row["adapter"], row["output_tokens"]) for row in added["rows"]]
    assert rows == [("a", 6), ("b3", 3), ("b2", 2), ("b1", 1)]
    first, *between, last = (point["output_tokens"] for point in added["points"])
    assert (first, set(between), last) == (6, {0}, 6)


async def test_usage_lists_what_batch_jobs_used_apart():
    async def read(start, end, wanted):
        return Page([UsageRow(start, "", "", "a", 1, 0, 0, n, n > 1) for n in (1, 2, 3)], "")

    rows = (await reports.usage_report(read, "day"))["rows"]
    assert [(row["is_batch"], row["output_tokens"]) for row in rows] == [(True, 5), (False, 1)]


async def test_usage_takes_any_number_of_pages():
    added = await reports.usage_report(ledger(500), "month")
    assert (added["num_rows"], len(added["rows"])) == (501, reports.ROWS_SHOWN)


@pytest.mark.slow
async def test_usage_is_not_added_up_for_a_page_that_has_left(store, tmp_path, monkeypatch):
    readers = []

    async def endless(*_):
        readers.append(asyncio.current_task())
        await asyncio.sleep(0)
        return Page([], "more")

    monkeypatch.setattr(UsageArchive, "page", endless)
    async with running_gateway(store, tmp_path) as gateway, gateway.http() as http:
        asking = asyncio.create_task(http.get("/console/api/usage"))
        await until(lambda: readers)
        asking.cancel()
        await until(readers[0].done)
    assert not readers[0].cancelled()


async def test_usage_names_its_periods():
    with pytest.raises(InvalidRequestError, match="periods are hours, day, week, month"):
        await reports.usage_report(ledger(1), "year")

import asyncio

import httpx
import pytest

from lorafleet.errors import CorruptDataError, LorafleetError, QuotaExceededError
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from lorafleet_store.tenants.tenants import Tenant, Tenants
from tests.cluster.gateway.scripted import running_gateway, until

pytestmark = pytest.mark.slow

BODY = {"model": "b", "prompt": "Hi", "max_tokens": 10}


@pytest.fixture
async def gateway(store, tmp_path):
    async with running_gateway(store, tmp_path, gateway={"max_queued": 8}, places=1) as gateway:
        yield gateway


async def test_tokens_and_times_are_counted_once_for_both_protocols(gateway):
    async with gateway.client() as client, gateway.http() as http:
        await client.model("b").complete_many(["Hi", "Hey"], max_tokens=10, n=2)
        await http.post("/v1/completions", json=BODY | {"stream": True})
    scrape = await gateway.scrape_after(2)
    assert scrape.total("requests_total", base="b", outcome="ok") == 2
    assert scrape.total("request_seconds_count") == 2
    bill = await gateway.bill()
    assert scrape.total("tokens_total", kind="prompt") == bill["prompt_tokens"] == 7
    assert scrape.total("tokens_total", kind="output") == bill["output_tokens"] == 50
    assert scrape.total("first_token_seconds_count", pool="p") == 5
    assert scrape.total("between_tokens_seconds_count", pool="p") == 45
    assert scrape.total("stage_seconds_sum", stage="fetch") == 5 * 4


async def test_a_resume_is_counted_and_so_is_a_stream_that_fails_late(gateway):
    gateway.replicas.faults = ["dies", None, "dies", "dies"]
    async with gateway.http() as http:
        for _ in range(2):
            reply = await http.post("/v1/completions", json=BODY | {"stream": True})
            assert reply.status_code == 200
            gateway.replicas.unwell.clear()
    scrape = await gateway.scrape_after(2)
    assert scrape.total("resumes_total") == 2
    assert [scrape.total("requests_total", outcome=o) for o in ("ok", "unavailable")] == [1, 1]


async def test_a_second_attempt_counts_even_if_it_gives_nothing(gateway, caplog):
    gateway.replicas.faults = ["dies at once", "dies at once"]
    async with gateway.http() as http:
        await http.post("/v1/completions", json=BODY)
    assert (await gateway.scrape_after(1)).total("resumes_total", pool="p") == 1
    assert all(f"The replica {name} of p failed" in caplog.text for name in ("r1", "r2"))


async def test_a_resumed_answer_is_logged_as_it_is_billed(gateway, caplog):
    caplog.set_level("INFO", "lorafleet_cluster")
    gateway.replicas.faults = ["dies"]
    async with gateway.http() as http:
        await http.post("/v1/completions", json=BODY)
    assert (await gateway.scrape_after(1)).total("tokens_total", kind="output") == 10
    (line,) = [record for record in caplog.records if record.message == "request"]
    assert line.output_tokens == (await gateway.bill())["output_tokens"] == 10


async def test_the_fleets_own_failures_are_logged_but_not_in_an_engines_words(gateway, caplog):
    gateway.replicas.faults = [CorruptDataError("The blob x is damaged"), LorafleetError("Hi")]
    async with gateway.http() as http:
        for _ in range(2):
            await http.post("/v1/completions", json=BODY)
    await gateway.scrape_after(2)
    assert caplog.messages == [
        "A request failed: The blob x is damaged",
        "A request failed: internal",
    ]


async def test_a_full_queue_shows_and_so_do_callers_who_leave(gateway):
    gateway.replicas.go.clear()
    async with gateway.client() as client:
        calls = [client.model("b").complete("Hi", max_tokens=2) for _ in range(15)]
        tasks = list(map(asyncio.ensure_future, calls))
        scrape = await gateway.scrape_after(3)
        assert scrape.total("refusals_total", base="b", cause="overloaded") == 3
        assert (scrape.total("queued_answers"), scrape.total("replica_requests")) == (4, 8)
        assert scrape.total("replica_kv_usage") > 0
        await until(lambda: sum(task.done() for task in tasks) == 3)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        scrape = await gateway.scrape_after(15)
    assert scrape.total("requests_total", outcome="cancelled") == 12
    assert scrape.total("queued_answers") == 0


async def test_a_refusal_names_its_quota(gateway):
    async with gateway.client() as operator:
        await operator.tenant("t").create(quotas={"requests_per_minute": 0})
        async with gateway.client((await operator.tenant("t").create_key()).secret) as client:
            with pytest.raises(QuotaExceededError):
                await client.model("b").complete("Hi")
    scrape = await gateway.scrape_after(1)
    assert scrape.total("refusals_total", cause="requests_per_minute") == 1
    assert scrape.total("refusals_total") == 1


async def test_two_thousand_tenants_add_no_series(gateway):
    before = await gateway.scrape_after(0)

    async def visit(name):
        await Tenants(gateway.store).create(Tenant(name=name), "test")
        secret = await ApiKeys(gateway.store).create(Grant(tenant=name, scopes={"infer"}), "test")
        model = name if name.endswith("0") else "b"  # some ask for what does not exist
        body = BODY | {"model": model, "max_tokens": 1}
        headers = {"authorization": f"Bearer {secret}"}
        await http.post("/v1/completions", json=body, headers=headers)

    in_process = httpx.ASGITransport(gateway.parts.app)  # cheaper than sockets
    async with httpx.AsyncClient(transport=in_process, base_url="http://gateway") as http:
        for first in range(0, 2000, 8):  # together, so that they share Redis's writes to disk
            await asyncio.gather(*(visit(f"tenant-{first + n}") for n in range(8)))
    after = await gateway.scrape_after(2000)
    assert after.total("requests_total", outcome="ok") == 1800
    assert after.series() == before.series()

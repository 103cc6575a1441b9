"""A tenant that is past its token quota runs one answer at a time, and loses nothing by it."""

import asyncio
from contextlib import aclosing
from string import ascii_lowercase
from unittest.mock import AsyncMock

import pytest
import redis

from lorafleet.errors import TenantSuspendedError
from lorafleet_store.tenants.rate_limits import RedisRateLimiter
from tests.cluster.gateway.scripted import running_gateway, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_polls")]

N, LENGTH, BEFORE_DEBT = 6, 20, 10  # answers, and tokens of each
QUOTA, BUCKET = 30, "lorafleet:tenant:t:rate:tokens_per_minute"
BILL = {"requests": 1, "prompt_tokens": 2, "output_tokens": N * LENGTH}


@pytest.fixture
async def gateway(store, tmp_path, monkeypatch, request):
    """Its replicas go no further than BEFORE_DEBT tokens until `rest` is set."""

    async def halting(request, *others):
        async with aclosing(generate(request, *others)) as replies:
            num_tokens = len(request.generated)
            async for reply in replies:
                if reply and num_tokens == BEFORE_DEBT:
                    await gateway.rest.wait()
                num_tokens += bool(reply)
                gateway.most_running = max(gateway.most_running, gateway.replicas.num_running)
                yield reply

    monkeypatch.setattr("lorafleet_cluster.gateway.access.rate_limits.SETTLE_PERIOD_S", 0.02)
    places = getattr(request, "param", 64)
    async with running_gateway(store, tmp_path, places=places) as gateway, gateway.client() as op:
        generate, gateway.replicas.generate = gateway.replicas.generate, halting
        gateway.rest, gateway.most_running = asyncio.Event(), 0
        gateway.tenant = op.tenant("t")
        await gateway.tenant.create(quotas={"tokens_per_minute": QUOTA})
        gateway.key = await gateway.tenant.create_key()
        async with gateway.client(gateway.key.secret) as client:
            gateway.model = client.model("b")
            yield gateway


async def in_debt(gateway):
    """A request of which all answers but one have been paused."""
    replicas = gateway.replicas
    call = asyncio.create_task(gateway.model.complete_many(["Hi"], max_tokens=LENGTH, n=N))
    await until(lambda: len(replicas.attempts) >= N and replicas.num_running == 1)
    gateway.most_running = 0
    return call


async def assert_whole(gateway, call):
    gateway.rest.set()
    answers = await call
    assert [answer.text for answer in answers] == [ascii_lowercase[:LENGTH]] * N
    assert await gateway.bill() == BILL
    return answers


@pytest.mark.parametrize("has_redis", [True, False])
async def test_paused_answers_go_on_one_by_one(gateway, monkeypatch, has_redis):
    if not has_redis:
        for method in ("admit", "settle"):
            monkeypatch.setattr(
                RedisRateLimiter, method, AsyncMock(side_effect=redis.ConnectionError)
            )
    answers = await assert_whole(gateway, await in_debt(gateway))
    requests = [request for _, request in gateway.replicas.attempts]
    assert gateway.most_running == 1
    assert len({request.id for request in requests}) == len(requests) == 2 * N - 1
    assert all(request.generated for request in requests[N:])
    assert [answer.served.timings.fetch_seconds for answer in answers] == [4] + [8] * (N - 1)
    assert (await gateway.scrape_after(1)).total("resumes_total") == 0


@pytest.mark.parametrize("gateway", [1], indirect=True)
async def test_queued_answers_are_not_started(gateway):
    replicas = gateway.replicas
    replicas.go.clear()
    call = asyncio.create_task(gateway.model.complete_many(["Hi"], max_tokens=2, n=50))
    await until(lambda: replicas.num_running > 1)
    num_started = len(replicas.attempts)
    await gateway.store.hset(BUCKET, "amount", 100 * QUOTA)
    await until(lambda: replicas.num_running == 1)
    assert len(replicas.attempts) == num_started < 50
    gateway.most_running = 0
    replicas.go.set()
    assert [answer.text for answer in await call] == ["ab"] * 50
    assert gateway.most_running == 1


@pytest.mark.parametrize("cause", ["paid", "no quota", "stopping"])
async def test_they_all_go_on_when_the_debt_is_paid(gateway, cause):
    call = await in_debt(gateway)
    if cause == "paid":
        await gateway.store.delete(BUCKET)
    elif cause == "no quota":
        await gateway.tenant.update(quotas={"tokens_per_minute": None})
    else:
        gateway.parts.stop_throttling()
    await until(lambda: gateway.replicas.num_running == N)
    await assert_whole(gateway, call)


async def test_a_pause_does_not_use_up_the_second_attempt(gateway):
    call = await in_debt(gateway)
    gateway.replicas.faults = ["dies"]
    await assert_whole(gateway, call)
    assert (await gateway.scrape_after(1)).total("resumes_total") == 1


async def test_paused_answers_outlive_their_key(gateway):
    call = await in_debt(gateway)
    await gateway.tenant.revoke_key(gateway.key.key.id)
    await assert_whole(gateway, call)


@pytest.mark.parametrize("is_suspended", [True, False])
async def test_paused_answers_end_with_their_request(gateway, is_suspended):
    call = await in_debt(gateway)
    if is_suspended:
        await gateway.tenant.suspend()
        with pytest.raises(TenantSuspendedError):
            await call
    else:
        call.cancel()
    await gateway.scrape_after(1)
    assert gateway.replicas.num_running == 0
    assert bool(await gateway.bill()) != is_suspended

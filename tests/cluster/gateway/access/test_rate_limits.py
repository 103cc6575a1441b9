"""Each limiter is another gateway's. Time passes by moving Redis's records back."""

import asyncio
from contextlib import AsyncExitStack
from unittest.mock import AsyncMock

import pytest
import redis

from lorafleet.errors import QuotaExceededError
from lorafleet_cluster.gateway.access.rate_limits import LocalQuotas
from lorafleet_store.tenants.rate_limits import CONCURRENCY_LEASE_S, RedisRateLimiter
from lorafleet_store.tenants.tenants import Tenant, Tenants
from tests.catalog import ACTOR, add_tenant


@pytest.fixture
def gateways(new_limiter):
    return [new_limiter(), new_limiter()]


def tenant(name="t", **quotas):
    return Tenant(name=name, quotas=quotas)


async def stored(store, **quotas):
    await add_tenant(store, "t")
    return await Tenants(store).update("t", lambda _: tenant(**quotas), ACTOR)


async def refusal(gateway, tenant, prompt_tokens=1):
    try:
        async with gateway.claim(tenant, prompt_tokens):
            return None
    except QuotaExceededError as error:
        return error


async def let_pass(store, seconds):
    for bucket in await store.keys("lorafleet:tenant:t:rate:*"):
        await store.hincrbyfloat(bucket, "since", -seconds)
    for request in await store.zrange("lorafleet:tenant:t:running", 0, -1):
        await store.zincrby("lorafleet:tenant:t:running", -seconds, request)


async def test_requests_a_minute(store, gateways):
    limited = tenant(requests_per_minute=3)
    outcomes = await asyncio.gather(*(refusal(gateway, limited) for gateway in gateways * 5))
    refusals = list(filter(None, outcomes))
    assert [each.quota for each in refusals] == ["requests_per_minute"] * 7
    assert await refusal(gateways[0], tenant("other", requests_per_minute=3)) is None

    wait = refusals[0].retry_after
    assert 10 < wait <= 20
    await let_pass(store, wait)
    assert [bool(await refusal(gateway, limited)) for gateway in gateways] == [False, True]


async def test_an_open_streams_tokens_count_and_become_a_debt(store, gateways):
    limited = await stored(store, tokens_per_minute=60)
    async with gateways[0].claim(limited, 50) as claim:
        assert (await refusal(gateways[1], limited, 40)).quota == "tokens_per_minute"
        claim.unsettled_tokens += 100
        await gateways[0].settle()
        assert 80 < (await refusal(gateways[1], limited)).retry_after <= 91
        claim.unsettled_tokens += 100
    wait = (await refusal(gateways[1], limited)).retry_after
    assert 180 < wait <= 191
    await let_pass(store, wait)
    assert await refusal(gateways[1], limited) is None


async def test_concurrent_requests(store, gateways):
    limited = tenant(concurrent_requests=2, requests_per_minute=4)
    async with AsyncExitStack() as running:
        for gateway in gateways:
            await running.enter_async_context(gateway.claim(limited, 1))
        for _ in range(5):  # and a refusal costs none of the other quota
            assert (await refusal(gateways[0], limited)).quota == "concurrent_requests"
    assert await refusal(gateways[0], limited) is None


async def test_only_a_dead_gateways_claims_lapse(store, gateways):
    (alive, dead), limited = gateways, await stored(store, concurrent_requests=2)
    async with alive.claim(limited, 1), dead.claim(limited, 1):
        for _ in range(3):
            await let_pass(store, CONCURRENCY_LEASE_S / 2)
            await alive.settle()
        async with alive.claim(limited, 1):
            assert await refusal(alive, limited)


@pytest.mark.parametrize("quotas", [{"tokens_per_minute": 9}, {"requests_per_minute": 0}])
async def test_a_request_that_can_never_fit_is_not_told_to_wait(gateways, quotas):
    error = await refusal(gateways[0], tenant(**quotas), prompt_tokens=10)
    assert (error.quota, error.retry_after) == (*quotas, None)


async def test_a_new_quota_holds_for_running_requests(store, gateways):
    async with gateways[0].claim(await stored(store), 1) as claim:
        limited = await stored(store, concurrent_requests=1, tokens_per_minute=60)
        await gateways[0].settle()
        assert (await refusal(gateways[1], limited)).quota == "concurrent_requests"
        claim.unsettled_tokens += 100
    assert (await refusal(gateways[1], limited)).quota == "tokens_per_minute"


async def test_a_claim_that_has_lapsed_is_made_again(store, gateways):
    limited = await stored(store, concurrent_requests=1)
    async with gateways[0].claim(limited, 1):
        await let_pass(store, 2 * CONCURRENCY_LEASE_S)
        await gateways[0].settle()
        assert await refusal(gateways[1], limited)


async def test_a_check_takes_nothing(gateways):
    limited = tenant(requests_per_minute=1, concurrent_requests=1)
    await gateways[0].check(limited)
    assert await refusal(gateways[0], limited) is None
    with pytest.raises(QuotaExceededError):
        await gateways[1].check(limited)


async def test_a_busy_tenant_is_checked_only_once_it_has_been_refused(gateways):
    limited, gateway = tenant(concurrent_requests=1), gateways[0]
    async with gateway.claim(limited, 1):
        await gateway.check(limited)  # which Redis would have refused
        assert await refusal(gateway, limited)
        with pytest.raises(QuotaExceededError):
            await gateway.check(limited)


async def test_an_ending_that_redis_missed_is_told_later(store, gateways, monkeypatch):
    limited = await stored(store, concurrent_requests=1)
    async with gateways[0].claim(limited, 1):
        monkeypatch.setattr(
            RedisRateLimiter, "settle", AsyncMock(side_effect=redis.ConnectionError)
        )
    monkeypatch.undo()
    assert await refusal(gateways[1], limited)
    await gateways[0].settle()
    assert await refusal(gateways[1], limited) is None


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("lorafleet_cluster.gateway.access.rate_limits.monotonic", lambda: now[0])
    return now


def wait_for(local, tenant, prompt_tokens=1):
    try:
        local.admit(tenant, prompt_tokens, num_running=0, charge=True)
    except QuotaExceededError as error:
        return error.retry_after
    return 0


def test_each_of_three_gateways_grants_a_third(clock):
    local, tenant = LocalQuotas(3), Tenant(name="t", quotas={"requests_per_minute": 12})
    assert [wait_for(local, tenant) for _ in range(6)] == [0, 0, 0, 0, 15, 15]
    clock[0] += 15
    assert [wait_for(local, tenant) for _ in range(2)] == [0, 15]


def test_a_prompt_above_the_share_passes_alone_and_answers_are_a_debt(clock):
    local, tenant = LocalQuotas(2), Tenant(name="t", quotas={"tokens_per_minute": 120})
    assert [wait_for(local, tenant, 100) for _ in range(2)] == [0, 100]
    local.settle(tenant, 50)
    assert wait_for(local, tenant, 100) == 150

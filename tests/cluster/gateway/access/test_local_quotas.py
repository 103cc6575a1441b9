import pytest

from lorafleet.errors import QuotaExceededError
from lorafleet_cluster.gateway.access.rate_limits import LocalQuotas
from lorafleet_store.tenants.tenants import Tenant


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr("lorafleet_cluster.gateway.access.rate_limits.monotonic", lambda: now[0])
    return now


def wait_for(shares, tenant, prompt_tokens=1):
    try:
        shares.admit(tenant, prompt_tokens, num_running=0, counts=True)
    except QuotaExceededError as error:
        return error.retry_after
    return 0


def test_each_of_three_gateways_grants_a_third(clock):
    shares, tenant = LocalQuotas(3), Tenant(name="t", quotas={"requests_per_minute": 12})
    assert [wait_for(shares, tenant) for _ in range(6)] == [0, 0, 0, 0, 15, 15]
    clock[0] += 15
    assert [wait_for(shares, tenant) for _ in range(2)] == [0, 15]


def test_a_prompt_above_the_share_passes_alone_and_answers_are_a_debt(clock):
    shares, tenant = LocalQuotas(2), Tenant(name="t", quotas={"tokens_per_minute": 120})
    assert [wait_for(shares, tenant, 100) for _ in range(2)] == [0, 100]
    shares.settle(tenant, 50)
    assert wait_for(shares, tenant, 100) == 150

import pytest

from lorafleet_cluster.gateway.access.cache import RedisMonitor
from lorafleet_cluster.gateway.access.rate_limits import LocalQuotas, RateLimiter
from lorafleet_store.audit import AuditLog
from lorafleet_store.tenants.rate_limits import RedisRateLimiter
from lorafleet_store.tenants.tenants import Tenants


@pytest.fixture
async def monitor(store):
    """It never listens, so it takes Redis to be there until a call fails."""
    return RedisMonitor(AuditLog(store), outage_s=300)


@pytest.fixture
def new_limiter(store, monitor):
    """Each is another gateway's."""
    return lambda: RateLimiter(
        RedisRateLimiter(store), LocalQuotas(2), monitor, Tenants(store).require
    )

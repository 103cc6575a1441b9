import pytest

from lorafleet_cluster.gateway.lookup.contact import Contact
from lorafleet_cluster.gateway.quotas.limiter import Limiter
from lorafleet_cluster.gateway.quotas.shares import Shares
from lorafleet_store.audit import AuditLog
from lorafleet_store.rates import Rates
from lorafleet_store.tenants import Tenants


@pytest.fixture
async def contact(store):
    """It never listens, so it takes Redis to be there until a call fails."""
    return Contact(AuditLog(store), outage_s=300)


@pytest.fixture
def new_limiter(store, contact):
    """Each is another gateway's."""
    return lambda: Limiter(Rates(store), Shares(2), contact, Tenants(store).living)

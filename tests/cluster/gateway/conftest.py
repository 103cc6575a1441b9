import pytest

from adapter_store.audit import AuditLog
from adapter_store.rates import Rates
from adapter_store.tenants import Tenants
from cluster.gateway.lookup.contact import Contact
from cluster.gateway.quotas.limiter import Limiter
from cluster.gateway.quotas.shares import Shares


@pytest.fixture
async def contact(store):
    """It never listens, so it takes Redis to be there until a call fails."""
    return Contact(AuditLog(store), outage_s=300)


@pytest.fixture
def new_limiter(store, contact):
    """Each is another gateway's."""
    return lambda: Limiter(Rates(store), Shares(2), contact, Tenants(store).living)

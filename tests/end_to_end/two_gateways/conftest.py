"""Two gateways, in front of a pool of two replicas and a pool that scales."""

import pytest

from tests.end_to_end.two_gateways.calling import PLACES, SLOTS
from tests.fleet import Fleet


@pytest.fixture(scope="package")
def fleet(base, tmp_path_factory):
    steady = {"name": "steady", "replicas": 2, "slots": SLOTS, "max_requests": PLACES}
    elastic = {"name": "elastic", "min_replicas": 0, "max_replicas": 2, "max_requests": 4}
    elastic |= {"scale_down_after_s": 5}
    bases = [{"model": str(base), "id": p["name"], "pools": [p]} for p in (steady, elastic)]
    config = {"bases": bases, "gateway": {"replicas": 2}}
    with Fleet(tmp_path_factory.mktemp("two-gateways"), config).serving() as fleet:
        yield fleet

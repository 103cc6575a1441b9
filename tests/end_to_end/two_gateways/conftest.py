"""Two gateways, in front of a pool of two replicas and a pool that scales."""

import pytest

from tests.end_to_end.two_gateways.calling import PLACES, SLOTS
from tests.fleet import Fleet
from tests.startup import metronome


@pytest.fixture(scope="package")
def fleet(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-gateways")
    steady = {"name": "steady", "replicas": 2, "slots": SLOTS, "max_requests": PLACES}
    elastic = {"name": "elastic", "min_replicas": 0, "max_replicas": 2, "max_requests": 4}
    # Its streams never end, and at full speed they would starve the replica that is starting.
    elastic |= {"env": metronome.environment(folder / "steps", 0.004), "scale_down_after_s": 5}
    for pool in (steady, elastic):  # so that steps measure how long a request waited
        pool["speculative_tokens"] = 0
    bases = [{"model": str(base), "id": p["name"], "pools": [p]} for p in (steady, elastic)]
    config = {"bases": bases, "gateway": {"replicas": 2}}
    with Fleet(folder, config).serving() as fleet:
        yield fleet

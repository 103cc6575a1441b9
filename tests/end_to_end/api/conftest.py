"""The shared fleet's twin, in one process and with no Ray.

Protocols, permissions, formats and the console are tested here. What depends on Ray, processes or
deadlines is tested in the folder above.
"""

import sys
from pathlib import Path

import pytest

from tests.fleet import Fleet


@pytest.fixture(scope="package")
def fleet(config, adapter, hub, tmp_path_factory):
    program = [sys.executable, "-P", Path(__file__).with_name("without_ray.py")]
    fleet = Fleet(tmp_path_factory.mktemp("without-ray"), config, {"HF_ENDPOINT": hub}, program)
    with fleet.serving():
        with fleet.client() as client:
            client.model("support").push(adapter)
        yield fleet

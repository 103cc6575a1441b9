import os
from unittest import mock

import pytest

from cluster.telemetry import NO_TELEMETRY
from tests.deployments.engines.harness import TARGET


@pytest.fixture(scope="module")
def vllm_environment():
    """An engine sets variables for vLLM's processes, which later tests must not inherit."""
    plugin = {"LORAFLEET_VLLM_CPU": "1"} if TARGET["device"] == "cpu" else {}
    with mock.patch.dict(os.environ, NO_TELEMETRY | plugin):
        yield

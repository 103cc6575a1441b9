"""Starts that fail, and deaths."""

import subprocess
import sys

import psutil
import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.vllm.core_client import kill
from lorafleet_deployments.engines.vllm.engine import VllmEngine
from tests.deployments.engines.harness import engine_settings
from tests.deployments.engines.vllm.processes import alive, vllm_processes
from tests.fleet import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("vllm_environment")]

OWNER = """
import sys
from pathlib import Path
from lorafleet_deployments.protocol import EngineSettings
from lorafleet_deployments.engines.vllm.engine import VllmEngine

settings = EngineSettings(Path(sys.argv[1]), "cpu", "float32", 1, 8, 64, 2, tensor_parallel=2)
engine = VllmEngine(settings)
print("Started.", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"options": {"max_num_seq": 4}}, r"no option max_num_seq\. Did you mean max_num_seqs\?"),
        ({"options": {"max_loras": 4}}, "Remove the vLLM option max_loras"),
        ({"options": {"gpu_memory_utilization": 7}}, "gpu_memory_utilization"),
        ({"device": "cuda", "dtype": "bfloat16"}, "is for cuda, and vLLM found cpu"),
        ({"kv_cache_bytes": 2**16}, "KV cache is needed"),  # only the core finds this out
    ],
    ids=["unknown option", "reserved option", "bad value", "no such device", "too little memory"],
)
def test_a_failed_start_says_why(base, changes, message):
    with pytest.raises(ConfigurationError, match=message):
        VllmEngine(engine_settings(base, **changes))
    wait_until(lambda: not vllm_processes())


def test_nothing_outlives_an_owner_that_is_killed(base):
    command = [sys.executable, "-c", OWNER, base]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        assert b"Started.\n" in owner.stdout
        family = psutil.Process(owner.pid).children(recursive=True)
        try:
            assert len(vllm_processes(owner.pid)) == 3
            owner.kill()
            wait_until(lambda: not alive(family))
        finally:
            kill(family)

"""Kernels in fresh processes: the disk cache, and vector widths other than the host's."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

USE_KERNELS = """
import torch
from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels
kernels, weight = CpuKernels(1), torch.arange(6.0).view(2, 3)
assert torch.equal(kernels.linear(torch.eye(3), kernels.pack_weight(weight)), weight.T)
"""
RUN_KERNEL_TESTS = """
import sys, pytest
from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import LANES
assert LANES == int(sys.argv[2])
sys.exit(pytest.main(["-q", "--noconftest", "-p", "no:cacheprovider", sys.argv[1]]))
"""


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_processes_that_start_together_leave_a_cache_that_the_next_one_uses(tmp_path):
    def start(_=None):
        return run_python(USE_KERNELS, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")

    with ThreadPoolExecutor() as pool:
        assert "data saved" in "".join(pool.map(start, range(2)))
    log = start()
    assert "data loaded" in log
    assert "data saved" not in log


@pytest.mark.parametrize(
    ("lanes", "cpu", "features"), [(8, "haswell", "+avx,+avx2,+fma"), (4, "generic", "")]
)
def test_narrower_vectors(lanes, cpu, features):
    from llvmlite.binding import get_host_cpu_features

    if not set(features.split(",")) <= {"", *get_host_cpu_features().flatten().split(",")}:
        pytest.skip(f"This processor cannot run {cpu}'s code.")
    tests = Path(__file__).with_name("test_backend.py")
    run_python(RUN_KERNEL_TESTS, tests, lanes, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features)

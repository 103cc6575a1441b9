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
sys.exit(pytest.main(["-qs", "--noconftest", "-p", "no:cacheprovider", sys.argv[1]]))
"""


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment["OMP_NUM_THREADS"] = "1"  # torch's threads would spin, waiting for busy cores
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_kernel_tests(lanes, **environment):
    tests = Path(__file__).with_name("test_backend.py")
    return run_python(RUN_KERNEL_TESTS, tests, lanes, **environment)


def test_vectors_of_8_floats():
    from llvmlite.binding import get_host_cpu_features

    features = "+avx,+avx2,+fma"
    if not set(features.split(",")) <= set(get_host_cpu_features().flatten().split(",")):
        pytest.skip("This processor cannot run Haswell's code.")
    run_kernel_tests(8, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features)


def test_vectors_of_4_floats_from_a_cache_that_two_processes_wrote_at_once(tmp_path):
    """One test has both subjects, since each would compile every kernel."""
    environment = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CPU_FEATURES": "",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NUMBA_DEBUG_CACHE": "1",
    }
    with ThreadPoolExecutor() as pool:
        logs = pool.map(lambda _: run_python(USE_KERNELS, **environment), range(2))
        assert "data saved" in "".join(logs)
    log = run_kernel_tests(4, **environment)
    assert "data loaded" in log
    assert "data saved" not in log


def test_two_closures_may_not_share_a_name():
    from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import native

    def adder(amount, variant=""):
        return native(lambda x: x + amount, variant)

    assert len({adder(n, str(n)).py_func.__qualname__ for n in (1, 2)}) == 2
    adder(3)
    with pytest.raises(ValueError, match="Two kernels"):
        adder(4)

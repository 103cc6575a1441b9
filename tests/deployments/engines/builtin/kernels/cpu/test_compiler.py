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
assert LANES == int(sys.argv[1])
sys.exit(pytest.main(["-qs", "--noconftest", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""
ASSEMBLE = """
import sys
from llvmlite import binding, ir
from lorafleet_deployments.engines.builtin.kernels.cpu import simd
from lorafleet_deployments.engines.builtin.kernels.cpu.simd import BYTES, FLOATS, WORDS
function = ir.Function(ir.Module(), ir.FunctionType(FLOATS, [WORDS, BYTES, BYTES]), "kernel")
builder, (sums, codes, inputs) = ir.IRBuilder(function.append_basic_block()), function.args
weights = simd.look_up_bytes(builder, range(1, 17), codes)
for is_narrow in (False, True):
    sums = simd.add_dots(builder, sums, weights, inputs, is_narrow)
builder.ret(simd.look_up_floats(builder, [n / 3 for n in range(16)], sums))
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.initialize_native_asmparser()
machine = binding.Target.from_triple(sys.argv[1]).create_target_machine(features=sys.argv[2])
print(machine.emit_assembly(binding.parse_assembly(str(function.module))))
"""


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    environment["OMP_NUM_THREADS"] = "1"  # torch's threads would spin, waiting for busy cores
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_kernel_tests(lanes, **environment):
    """Return the log of the tests for plain weights, whose kernels an import has compiled."""
    plain, quantized = (Path(__file__).with_name(f"test_{n}.py") for n in ("backend", "quantized"))
    log = run_python(RUN_KERNEL_TESTS, lanes, plain, **environment)
    formats = "not checkpoints_format and not stay_small or NF4 or Q5_K"  # each takes a second
    run_python(RUN_KERNEL_TESTS, lanes, quantized, "-k", formats, **environment)
    return log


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


@pytest.mark.parametrize(
    ("triple", "features", "instructions"),
    [
        ("aarch64-linux-gnu", "+neon,+dotprod", {"sdot", "tbl"}),
        ("x86_64-linux-gnu", "+avx,+avx2,+avxvnni", {"vpdpbusd", "vpshufb"}),
        ("x86_64-linux-gnu", "+avx,+avx2,+avx512f,+avx512bw", {"vpmaddubsw", "vpshufb"}),
    ],
    ids=["NEON", "AVX-VNNI", "AVX-512 without VNNI"],
)
def test_other_processors_get_their_own_dot_products_and_lookups(triple, features, instructions):
    code = run_python(ASSEMBLE, triple, features, NUMBA_CPU_FEATURES=features)
    assert instructions <= set(code.split())


def test_two_closures_may_not_share_a_name():
    from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import native

    def adder(amount, variant=""):
        return native(lambda x: x + amount, variant)

    assert len({adder(n, str(n)).py_func.__qualname__ for n in (1, 2)}) == 2
    adder(3)
    with pytest.raises(ValueError, match="Two kernels"):
        adder(4)

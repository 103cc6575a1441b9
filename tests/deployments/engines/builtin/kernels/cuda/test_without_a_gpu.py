"""What can be shown of a GPU's code in processes of its own."""

import json
import os
import subprocess
import sys

import pytest

from tests.deployments.engines.harness import vllm_variables

pytestmark = pytest.mark.slow

H100_SHARED_BYTES = 227 * 1024
PRODUCTS = {
    "_shrink",
    "_expand",
    "_attend",
    "_grouped_product",
    "_quantized_product",
    "_rotate_groups",
}
OTHERS = {
    "_store",
    "_merge",
    "_normalise",
    "_rotate",
    "_gate",
    "_sample",
    "_route",
    "_convolve",
    "_recur",
    "_add_splits",
    "_look_up",
}
# Runs the command as if only four packages, and what they require, were installed.
WITH_FOUR_PACKAGES = """
import importlib.metadata as metadata, runpy, sys
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

allowed, waiting = {"lorafleet"}, ["torch", "triton", "transformers", "peft"]
while waiting:
    if (name := canonicalize_name(waiting.pop())) not in allowed:
        allowed.add(name)
        needs = map(Requirement, metadata.requires(name) or ())
        waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
kept, others = {"benchmarks"}, set()
for package in metadata.distributions():
    modules = {line.partition("/")[0] for line in package.read_text("RECORD").splitlines()}
    (kept if canonicalize_name(package.name) in allowed else others).update(modules)
for module in others - kept | {"pydantic"}:  # which only some versions of them bring
    sys.modules.setdefault(module, None)
assert all(sys.modules[name] is None for name in ("grpc", "numba", "pydantic", "ray", "redis"))
runpy.run_module("benchmarks.gpu", run_name="__main__", alter_sys=True)
"""
BESIDE_VLLM = """
import torch, triton, vllm.triton_utils as theirs
theirs.triton, theirs.tl = triton, triton.language  # without a GPU, vLLM puts stubs there
from benchmarks.gpu import lora_kernels, models
lora_kernels.time_lora_kernels(models.make_config("tiny"), torch.float16, 2, bandwidth=1)
"""


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_kernels_compile_for_an_h100(tmp_path):
    script = "tests.deployments.engines.builtin.kernels.cuda.for_an_h100"
    done = python("-m", script, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {each["name"] for each in kernels} == PRODUCTS | OTHERS
    for each in kernels:
        assert each["machine_code"] > 0
        assert each["shared_bytes"] <= H100_SHARED_BYTES
        assert each["has_tensor_cores"] == (each["name"] in PRODUCTS)
        if each["name"] in PRODUCTS:
            assert each["narrow_loads"] == 0, each  # two bytes at a time would waste the bandwidth
        if each["name"] in ("_grouped_product", "_quantized_product"):
            assert each["shared_stores"] <= 32, each  # for the results: weights stay in registers


def test_the_gpus_command_needs_only_four_packages():
    sizes = "--requests 2 --kernel-adapters 2 --prompt-tokens 2 --new-tokens 2 --runs 1"
    flags = ["--shape", "tiny", "--dtype", "float16", *sizes.split()]
    done = python("-c", WITH_FOUR_PACKAGES, *flags, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in (
        "Sampling: agrees",
        "Q6_K weights: agrees",
        "| NF4 |",
        "has captured 34 graphs",
        "times PEFT's own",
        "distinct, cold",
        "cannot be imported",
    ):
        assert expected in done.stdout


def test_the_gpus_command_gives_vllms_kernels_the_same_work():
    """It fails if their outputs differ from ours."""
    with vllm_variables():
        done = python("-c", BESIDE_VLLM, TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "times vLLM's speed" in done.stdout

"""Quantized weights in the Triton kernels: interpreted, unless a GPU is asked for."""

import tracemalloc

import pytest
import torch

from benchmarks.gpu import computations
from benchmarks.gpu.block_formats import unrotated
from benchmarks.gpu.kernel_checks import assert_agrees
from lorafleet_deployments.engines.builtin.kernels.cuda import quantized
from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels
from lorafleet_deployments.engines.builtin.kernels.interface import ExpertLinearOp
from lorafleet_deployments.models import quantized as models
from tests.deployments.engines.builtin.kernels.cases import random_lora, random_matrix
from tests.deployments.engines.builtin.kernels.quantized_cases import FORMATS, random_weight

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FILE_BITS = {  # for each weight. bitsandbytes' are without nested scales
    "NF4": 4.5,
    "MXFP4": 4.25,
    "Q8_0": 8.5,
    "Q4_0": 4.5,
    "Q4_1": 5,
    "Q5_0": 5.5,
    "Q4_K": 4.5,
    "Q5_K": 5.5,
    "Q6_K": 6.5625,
    "IQ4_XS": 4.25,
}


def odd_depth(name):
    """Three blocks, which end inside a tile unless a block is whole tiles."""
    return 3 * FORMATS[name].block


@pytest.mark.parametrize("name", FORMATS)
def test_rows_are_widened_to_float32s_precision(name, monkeypatch):
    monkeypatch.setattr(models, "CHUNK_VALUES", 1)  # a panel at a time
    kernels, weight = CudaKernels(F32, threads=2), random_weight(name, 261, odd_depth(name))
    ids = [260, 0, 127, 128, 0, *range(3, 261, 9)]
    found = kernels.embed(kernels.upload(ids), kernels.to_device(kernels.pack_weight(weight)))
    expected = torch.from_numpy(weight.dequantize()[ids])
    # A GPU rounds a product and its offset once, and NumPy twice.
    tolerance = 2**-22 * float(expected.abs().max()) * weight.format.has_offsets
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", FORMATS)
def test_linear_layers_with_lora(name):
    widths, depth = [131, 7], odd_depth(name)
    adapters = [[random_lora(rank, width, depth)[2] for width in widths] for rank in (3, 17)]
    product = computations.linear_group(depth, widths, adapters, [0, None, 1], FORMATS[name])
    assert_agrees(BF16, product)


@pytest.mark.parametrize(
    ("rows", "min_programs", "dtype"),
    [(1, 1, F16), (16, 6, F32), (17, 256, F16), (65, 6, BF16), (256, 1, F32), (257, 1, BF16)],
    ids=str,
)
def test_every_route_and_split(rows, min_programs, dtype, monkeypatch):
    monkeypatch.setattr(quantized, "MIN_PROGRAMS", min_programs)  # 6 leaves the last split short
    monkeypatch.setattr(quantized, "SLAB_VALUES", 1)
    assert_agrees(dtype, computations.linear_group(544, [150], [], [None] * rows, FORMATS["Q5_0"]))


def test_a_deep_layer_has_no_more_splits_than_are_added():
    depth = 128 * (quantized.MAX_SPLITS.value + 1)
    assert_agrees(F32, computations.linear_group(depth, [3], [], [None], FORMATS["Q8_0"]))


@pytest.mark.parametrize(
    ("name", "shape", "num_choices", "owners", "dtype"),
    [
        ("MXFP4", (3, 130, 160), 2, [None, 0, 1], BF16),
        ("Q4_K", (2, 70, 256), 1, [None] * 140 + [0], F16),  # large tiles, in two lanes
    ],
    ids=lambda value: str(value)[:14],
)
def test_experts(name, shape, num_choices, owners, dtype, monkeypatch):
    monkeypatch.setattr(models, "CHUNK_VALUES", 1)
    assert_agrees(dtype, computations.experts(shape, num_choices, owners, FORMATS[name]))


def test_a_tied_head():
    assert_agrees(F16, computations.tied_head(FORMATS["Q6_K"], 301, 256, rows=3))


def test_a_row_that_overflows_spoils_no_neighbour():
    kernels, x = CudaKernels(F16), torch.ones(3, 32)
    weight = kernels.to_device(kernels.pack_weight(random_weight("Q4_1", 5, 32)))
    x[1] = torch.nan  # where the first row's tile goes on, past its inputs
    y = kernels.linear(x.to(kernels.device, F16), weight)
    assert y.isfinite().all(1).tolist() == [True, False, True]


@pytest.mark.parametrize(("name", "bits"), FILE_BITS.items())
def test_a_weight_is_about_as_small_as_in_its_file(name, bits):
    packed = CudaKernels(BF16).pack_weight(random_weight(name, 128, 512))
    assert 8 * packed.words.nbytes / (128 * 512) <= 1.06 * bits


def test_packing_holds_a_few_chunks_beside_its_result(monkeypatch):
    monkeypatch.setattr(models, "CHUNK_VALUES", chunk := 128 * 512)
    kernels, weight = CudaKernels(BF16), random_weight("Q5_K", 64 * 128, 512)
    tracemalloc.start()
    try:
        packed = kernels.pack_weight(weight)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < peak - packed.words.nbytes < 8 * chunk


@pytest.mark.parametrize(("bits", "depth", "dtype"), [(8, 7, F16), (4, 64, BF16), (4, 200, F32)])
def test_weights_that_are_quantized_at_load_are_the_quantizers(bits, depth, dtype):
    from lorafleet_deployments.engines.builtin.kernels.cpu.quantizer import quantize

    kernels, scales = CudaKernels(dtype), 2 * torch.rand(depth) + 0.5
    weights, x = random_matrix(2, 75, depth), torch.randn(35, 2, depth).to(dtype).float()
    rounded = unrotated(quantize(weights, bits, scales))[..., :depth] / scales
    ids = torch.rand(35, 2).argsort()
    expected = rounded[0, [74, 0]], x @ rounded[0].T, (rounded[ids] @ x[..., None])[..., 0]

    table, experts = (
        kernels.to_device(kernels.quantize(w, bits, scales)) for w in (weights[0], weights)
    )
    x, y = (each.to(kernels.device, dtype) for each in (x, torch.zeros(35, 2, 75)))
    op = ExpertLinearOp(x, kernels.upload(ids), y, experts, 0)
    kernels.compile([op]).run(range(1), 35, kernels.segment([None] * 35), None)
    found = kernels.embed(kernels.upload([74, 0]), table), kernels.linear(x, table), y
    tolerance = max(6 * torch.finfo(dtype).eps, 2e-5)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.float().cpu(), theirs, atol=tolerance, rtol=0)

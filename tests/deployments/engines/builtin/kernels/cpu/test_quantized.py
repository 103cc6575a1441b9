"""The CPU's kernels on quantized weights: checkpoints' exactly, and those quantized at load."""

import numpy as np
import pytest
import torch

from lorafleet_deployments.engines.builtin.kernels.interface import ExpertLinearOp
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from tests.deployments.engines.builtin.kernels.cases import random_lora, random_matrix
from tests.deployments.engines.builtin.kernels.quantized_cases import FORMATS, random_weight

pytestmark = pytest.mark.slow

ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 83)  # each size of tile, and more than a block
HADAMARD = torch.tensor(0.125 - 0.25 * (np.bitwise_count(np.c_[:64] & np.r_[:64]) % 2))


@pytest.fixture(scope="module")
def kernels():
    from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels

    kernels = CpuKernels(2)
    yield kernels
    kernels.close()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected.float(), atol=2e-5, rtol=1e-5)


def with_lora(kernels, packed, x, lora):
    adapter = kernels.pack_adapter(lora)
    return kernels.lora_linear(x, packed, 2, kernels.segment([adapter] * len(x)))


def through_experts(kernels, packed, x, ids, width):
    y = torch.zeros(*ids.shape, width)
    program = kernels.compile([ExpertLinearOp(x, ids, y, packed, 0)])
    program.run(range(1), len(x), kernels.segment([None] * len(x)), None)
    return y


@pytest.mark.parametrize("name", FORMATS)
def test_a_checkpoints_format_gives_its_exact_weights(kernels, name):
    weight, oracle = random_weight(name, 75, 500), ReferenceKernels()
    packed, values = kernels.pack_weight(weight), oracle.pack_weight(weight)
    x, lora = torch.randn(max(ROWS), weight.shape[1]), random_lora(8, *weight.shape)
    together = with_lora(kernels, packed, x, lora)
    assert_close(together, with_lora(oracle, values, x, lora))
    for rows in ROWS:
        assert torch.equal(with_lora(kernels, packed, x[:rows], lora), together[:rows])
    ids = torch.randperm(75)
    torch.testing.assert_close(kernels.embed(ids, packed), values[ids], atol=1e-8, rtol=1e-6)

    experts, ids = random_weight(name, 3, 45, 500), torch.randint(3, (len(x), 2))
    inputs = x[:, None].expand(-1, 2, -1)
    found, expected = (
        through_experts(each, each.pack_experts(experts), inputs, ids, 45)
        for each in (kernels, oracle)
    )
    assert_close(found, expected)


@pytest.mark.parametrize(("name", "bits"), [("NF4", 4.5), ("MXFP4", 4.5), ("Q4_K", 4.75)])
def test_weights_stay_small(kernels, name, bits):
    assert kernels.pack_weight(random_weight(name, 64, 512)).panels.nbytes <= bits / 8 * 64 * 512


def test_a_weight_is_packed_a_chunk_at_a_time(kernels, monkeypatch):
    monkeypatch.setattr("lorafleet_deployments.models.quantized.CHUNK_VALUES", 2**12)
    weight = random_weight("NF4", 301, 64)
    found = kernels.embed(torch.arange(301), kernels.pack_weight(weight))
    assert torch.equal(found, torch.from_numpy(weight.dequantize()))


def rounded(x, scales):
    """Return a row's rotated groups, rounded to 8 bits as the kernels should."""
    padded = torch.nn.functional.pad(x.double() / scales, (0, -x.shape[-1] % 64))
    groups = padded.unflatten(-1, (-1, 64)) @ HADAMARD
    step = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / step).round() * step).flatten(-2)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("depth", [7, 64, 200])
def test_integer_products_are_those_of_the_rounded_values(kernels, bits, depth):
    from lorafleet_deployments.engines.builtin.kernels.cpu.quantizer import quantize

    weights, scales = random_matrix(3, 75, depth), torch.rand(depth) + 0.5
    values = torch.from_numpy(quantize(weights, bits, scales).dequantize()).double()
    x, ids = torch.randn(max(ROWS), depth), torch.randint(3, (max(ROWS), 1))
    packed = kernels.quantize(weights[0], bits, scales)
    together = kernels.linear(x, packed)
    assert_close(together, rounded(x, scales) @ values[0].T)
    for rows in ROWS:
        assert torch.equal(kernels.linear(x[:rows], packed), together[:rows])
    found = through_experts(kernels, kernels.quantize(weights, bits, scales), x[:, None], ids, 75)
    assert_close(found[:, 0], (values[ids[:, 0]] @ rounded(x, scales)[..., None])[..., 0])


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_weights_and_inputs_overflow_nothing(kernels, bits):
    # A lone value rotates into 64 of the greatest magnitude.
    found = kernels.linear(torch.eye(64), kernels.quantize(-torch.eye(64), bits))
    torch.testing.assert_close(found, -torch.eye(64), atol=0.1 if bits == 4 else 0.005, rtol=0)


@pytest.mark.parametrize(("bits", "most"), [(4, 0.09), (8, 0.007)])
def test_quantized_weights_are_near_their_originals(kernels, bits, most):
    weight = random_matrix(100, 500) * torch.logspace(-20, 4, 100)[:, None]
    weight[:, 3] *= 30
    weight[0] = 0
    found = kernels.embed(torch.arange(100), kernels.quantize(weight, bits))
    assert not found[0].any()
    assert ((found - weight).double().norm(dim=1) / weight.double().norm(dim=1))[1:].mean() < most


@pytest.mark.parametrize("bits", [4, 8])
def test_an_adapter_sees_inputs_that_are_not_rounded(kernels, bits):
    zeros, x, lora = torch.zeros(50, 70), torch.randn(9, 70), random_lora(8, 50, 70)
    expected = with_lora(ReferenceKernels(), zeros, x, lora)
    assert_close(with_lora(kernels, kernels.quantize(zeros, bits), x, lora), expected)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rounding_hides_no_nan_and_spreads_it_to_no_other_row(kernels, bits, value):
    weight, x = random_matrix(40, 128), torch.randn(3, 128)
    x[0], x[1, 70], weight[5, 9] = 0, value, value
    is_finite = kernels.linear(x, kernels.quantize(weight, bits)).isfinite()
    assert is_finite.sum(1).tolist() == [39, 0, 39]
    assert not is_finite[:, 5].any()

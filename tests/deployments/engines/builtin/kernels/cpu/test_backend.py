"""The CPU's kernels against their plain torch versions."""

from pathlib import Path
from typing import get_args

import pytest
import torch

from benchmarks.gpu import computations
from lorafleet_deployments.engines.builtin.kernels.interface import (
    ElementwiseFunction,
    ElementwiseOp,
    LinearGroup,
    LinearOp,
    LoraWeights,
    NormOp,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from tests.deployments.engines.builtin.kernels.cases import (
    ATTENTION_PARAMS,
    RANKS,
    STEPS,
    TRAFFIC,
    attend_to,
    random_lora,
    random_matrix,
)

pytestmark = pytest.mark.slow

MAPPINGS = Path("/proc/self/maps")


@pytest.fixture(scope="module", params=[1, 3], ids="{} threads".format)
def kernels(request):
    from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels

    kernels = CpuKernels(request.param)
    yield kernels
    kernels.close()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_agrees(kernels, compute):
    torch.testing.assert_close(compute(kernels), compute(ReferenceKernels()), atol=2e-5, rtol=1e-5)


def assert_computes(kernels, computation):
    assert_agrees(kernels, lambda each: computation(each, lambda x: x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 1), (33, 7), (64, 128), (250, 101), (1536, 576)], ids=str)
@pytest.mark.parametrize("traffic", TRAFFIC)
def test_lora_linear(kernels, traffic, shape, dtype):
    weight = random_matrix(*shape).to(dtype)
    adapters = [random_lora(rank, *shape) for rank in RANKS]
    owners = [owner for rows, owner in TRAFFIC[traffic] for _ in range(rows)]
    x = torch.randn(1, len(owners), shape[1])

    def compute(kernels):
        packed = {i: kernels.pack_adapter(adapters[i]) for i in set(owners) - {None}}
        matrix, segments = kernels.pack_weight(weight), kernels.segment([*map(packed.get, owners)])
        with kernels.step([TokenSpan(0, len(owners), [range(5)])]):
            adapted = [kernels.lora_linear(x, matrix, module, segments) for module in range(3)]
            return [*adapted, kernels.linear(x, matrix)]

    assert_agrees(kernels, compute)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_embed(kernels, dtype):
    weight, ids = random_matrix(75, 13).to(dtype), torch.randperm(75)[None]
    assert_agrees(kernels, lambda kernels: kernels.embed(ids, kernels.pack_weight(weight)))


def test_weights_are_narrowed_only_when_that_loses_nothing(kernels):
    weight = random_matrix(64, 64).bfloat16().float()
    assert kernels.pack_weight(weight).panels.dtype == torch.bfloat16
    halves = random_matrix(64, 64).half().float()
    assert torch.equal(kernels.linear(torch.eye(64), kernels.pack_weight(halves)), halves.T)
    weight[63, 63] *= 1 + 2**-20
    assert torch.equal(kernels.linear(torch.eye(64), kernels.pack_weight(weight)), weight.T)


def test_an_adapter_takes_the_memory_of_its_true_ranks(kernels):
    factors = [LoraWeights(random_matrix(r, 576), random_matrix(192, r)) for r in (1, 3, 64)]
    size = sum(pair.a.nbytes + pair.b.nbytes for pair in factors)
    assert kernels.pack_adapter(factors).storage.nbytes < 1.01 * size


@pytest.mark.skipif(not MAPPINGS.exists(), reason="Only Linux lists a process's mappings.")
def test_small_adapters_do_not_use_up_the_mappings_that_a_process_may_have(kernels):
    factors = [LoraWeights(random_matrix(1, 64), random_matrix(64, 1))]
    before = MAPPINGS.read_text().count("\n")
    adapters = [kernels.pack_adapter(factors) for _ in range(2000)]
    assert MAPPINGS.read_text().count("\n") - before < len(adapters) / 2


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("narrow", ["a", "b", "ab"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_factors_are_kept_in_16_bits_where_that_loses_nothing(kernels, dtype, narrow, rank):
    from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import HAS_FLOAT16

    factors = {"a": random_matrix(rank, 1030), "b": random_matrix(1024, rank)}
    factors = {name: factor.to(dtype).float() for name, factor in factors.items()}
    for name in factors.keys() - set(narrow):
        factors[name][-1, -1] *= 1 + 2**-20
    adapter, x = kernels.pack_adapter([LoraWeights(**factors)]), torch.eye(1030)
    saved = len(narrow) / 4 if HAS_FLOAT16 or dtype == torch.bfloat16 else 0
    assert adapter.storage.nbytes == pytest.approx(4 * rank * 2054 * (1 - saved), rel=0.05)

    zeros = kernels.pack_weight(torch.zeros(1024, 1030))
    together = kernels.lora_linear(x, zeros, 0, kernels.segment([adapter] * len(x)))
    torch.testing.assert_close(together, (factors["b"] @ factors["a"]).T, atol=1e-7, rtol=1e-6)
    assert torch.equal(
        kernels.lora_linear(x[-1], zeros, 0, kernels.segment([adapter])), together[-1]
    )


@pytest.mark.parametrize("scoring", ATTENTION_PARAMS, ids=str)
@pytest.mark.parametrize("shape", [(9, 3, 64), (4, 4, 32), (5, 1, 10), (2, 2, 80)], ids=str)
def test_attention(kernels, shape, scoring):
    steps = [(1, 70, 31), (1, 65, 1), (1, 1, 1), (8, 3, 7), (29, 1, 9)]  # rows, by sequence
    assert_computes(kernels, computations.attention(shape, scoring, steps))


@pytest.mark.parametrize("scoring", ATTENTION_PARAMS, ids=str)
@pytest.mark.parametrize("shape", [(4, 2, 10), (3, 1, 72, 50), (2, 2, 8, 40)], ids=str)
def test_attention_with_sinks_and_values_of_another_size(kernels, shape, scoring):
    steps = [(70, 3), (1, 1)]
    assert_computes(kernels, computations.attention(shape, scoring, steps, has_sinks=True))


@pytest.mark.parametrize("scoring", ATTENTION_PARAMS, ids=str)
@pytest.mark.parametrize("shape", [(9, 3, 64), (4, 2, 10), (3, 1, 72, 50)], ids=str)
def test_attention_with_a_cache_of_16_bits(kernels, shape, scoring):
    steps = [(70, 3), (1, 40), (1, 1)]
    assert_computes(kernels, computations.attention(shape, scoring, steps, True, torch.bfloat16))


@pytest.mark.parametrize(
    ("shape", "num_choices", "owners"),
    [
        ((4, 70, 130), 2, [None, 0, 0, 40]),
        ((12, 1, 1), 12, [1, None]),
        ((2, 1100, 70), 1, [None] * 200 + [0]),  # several tasks across, and several blocks of rows
    ],
    ids=lambda value: str(value)[:14],
)
def test_experts(kernels, shape, num_choices, owners):
    assert_computes(kernels, computations.experts(shape, num_choices, owners))


@pytest.mark.parametrize(("taps", "channels"), [(2, 5), (3, 256), (4, 700)])
def test_convolution(kernels, taps, channels):
    assert_computes(kernels, computations.convolution(taps, channels, STEPS))


@pytest.mark.parametrize("is_delta_rule", [False, True])
@pytest.mark.parametrize("heads", [(1, 1, 1, 1), (6, 2, 7, 41), (2, 2, 128, 128)], ids=str)
def test_recurrence(kernels, heads, is_delta_rule):
    assert_computes(kernels, computations.recurrence(heads, is_delta_rule, STEPS))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [([-9e3, 9e3, 0], 1), ([-9e3, -8e3, -7e3], 2), ([0, torch.nan, 0], torch.nan)],
)
def test_attention_survives_large_scores_and_hides_no_nan(kernels, keys, expected):
    assert attend_to(kernels, keys) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize("width", [1, 37, 576])
def test_norms(kernels, width, is_centred):
    assert_computes(kernels, computations.norms(width, is_centred))


@pytest.mark.parametrize("function", get_args(ElementwiseFunction))
@pytest.mark.parametrize("step", [1, 2])
def test_maps_from_tiny_values_to_those_that_are_not_finite(kernels, function, step):
    a = torch.randn(9, 3, 37) * torch.logspace(-6, 6, 37)
    a[0, 0, :5] = torch.tensor([0, 1e30, -1e30, torch.nan, -torch.inf])
    a = a.repeat_interleave(step, 2)[..., ::step]
    b = torch.randn(9, 1, 37 if step == 1 else 1).expand_as(a)

    def compute(kernels):
        y = torch.zeros(9, 3, 80)
        kernels.compile([ElementwiseOp(function, a, b, y[..., 2::step][..., :37])]).run(
            range(1), 7, None, None
        )
        return y

    expected = compute(ReferenceKernels())
    torch.testing.assert_close(compute(kernels), expected, atol=1e-6, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize("pause", range(5))
@pytest.mark.parametrize("traffic", ["one row", "distinct", "skewed"])
def test_a_program_may_pause_between_any_two_operations(kernels, traffic, pause, is_centred):
    owners = [owner for rows, owner in TRAFFIC[traffic] for _ in range(rows)]
    adapters = [random_lora(rank, 50, 70) for rank in RANKS]
    x, (gain, shift), bias = torch.randn(len(owners), 1, 70), torch.randn(2, 70), torch.randn(50)
    weights = random_matrix(50, 70), random_matrix(50, 70).bfloat16()

    def compute(kernels):
        normal = torch.empty_like(x)
        gate, up, active, y = torch.zeros(4, len(x), 1, 50 + 32)[..., :50]
        first, second = map(kernels.pack_weight, weights)
        products = [LinearOp(gate[:, 0], first, 1, bias), LinearOp(up[:, 0], second, 2)]
        program = kernels.compile(
            [
                NormOp(x, normal, gain, shift, 0.1, is_centred),
                LinearGroup(normal[:, 0], products),
                ElementwiseOp("silu", gate, gate, active),
                ElementwiseOp("add", active, up, y),
            ]
        )
        packed = {i: kernels.pack_adapter(adapters[i]) for i in set(owners) - {None}}
        segments = kernels.segment([*map(packed.get, owners)])
        with kernels.step([TokenSpan(0, len(x), [range(5)])]) as plan:
            for part in (range(pause), range(pause, 4)):
                program.run(part, len(x), segments, plan)
        return y

    assert_agrees(kernels, compute)


@pytest.mark.parametrize("depth", [1, 3, 70, 576])
@pytest.mark.parametrize("rank", RANKS)
def test_a_row_gets_the_same_bits_alone_and_among_others(kernels, rank, depth):
    adapter = kernels.pack_adapter(random_lora(rank, 300, depth))
    weight, x = kernels.pack_weight(random_matrix(300, depth)), torch.randn(30, depth)
    together = kernels.lora_linear(x, weight, 2, kernels.segment([adapter] * 30))
    alone = [kernels.lora_linear(row, weight, 2, kernels.segment([adapter])) for row in x]
    assert torch.equal(torch.stack(alone), together)

"""The Triton kernels against their plain torch versions: interpreted, unless a GPU is asked for."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.gpu import computations
from benchmarks.gpu.kernel_checks import assert_agrees
from lorafleet_deployments.engines.builtin.kernels.cuda import attention, backend
from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels
from lorafleet_deployments.engines.builtin.kernels.interface import (
    AttentionParams,
    ExpertLinearOp,
    LoraWeights,
)
from tests.deployments.engines.builtin.kernels.cases import (
    ATTENTION_PARAMS,
    RANKS,
    STEPS,
    TRAFFIC,
    attend_to,
    random_lora,
    random_matrix,
)
from tests.stepping import repeatable

# The interpreter computes lanes that are masked out too, and NumPy warns of them.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("traffic", "shape", "dtype"),
    [
        *((traffic, (33, 101), F32) for traffic in TRAFFIC),
        ("ragged", (64, 128), BF16),
        ("skewed", (250, 7), F16),
        ("one row", (1, 1), F16),
        ("one row", (600, 1200), F32),  # several programs across, and each split has several turns
        ("identical", (257, 129), BF16),
    ],
    ids=str,
)
def test_lora_linear(traffic, shape, dtype):
    adapters, (width, depth) = [random_lora(rank, *shape) for rank in RANKS], shape
    owners = [owner for rows, owner in TRAFFIC[traffic] for _ in range(rows)]
    assert_agrees(dtype, computations.linear_group(depth, [width] * 3, adapters, owners))


def test_every_rank_in_one_batch():
    adapters = [random_lora(rank, 20, 24)[1:2] for rank in range(1, 129)]
    assert_agrees(F16, computations.linear_group(24, [20], adapters, range(128)))


def test_a_step_of_many_rows_has_fewer_splits():
    adapters = [random_lora(3, 20, 600)[1:2]]
    assert_agrees(F32, computations.linear_group(600, [20], adapters, [None] * 700 + [0]))


@pytest.mark.parametrize(
    ("shape", "num_choices", "owners", "dtype"),
    [
        ((4, 70, 130), 2, [None, 0, 0, 2], BF16),
        ((12, 8, 16), 10, [1, None], F32),  # more choices than one launch of LoRA takes
        ((2, 130, 70), 1, [None] * 140 + [0], F16),  # large tiles, in two lanes
    ],
    ids=lambda value: str(value)[:14],
)
def test_experts(shape, num_choices, owners, dtype):
    assert_agrees(dtype, computations.experts(shape, num_choices, owners))


def test_a_graphs_padding_goes_to_no_expert():
    kernels = CudaKernels(F16)
    x, y, weights = (
        torch.ones(shape).to(kernels.device, F16) for shape in [(4, 1, 2), (4, 1, 1), (3, 1, 2)]
    )
    op = ExpertLinearOp(x, kernels.upload([[2], [0], [1], [1]]), y, weights, 0)
    kernels.compile([op]).run(range(1), 4, kernels.segment([None] * 2), None)
    assert y.flatten().tolist() == [2, 2, 1, 1]


def test_an_adapter_takes_the_memory_of_its_true_ranks():
    factors = [LoraWeights(random_matrix(r, 576), random_matrix(192, r)) for r in (1, 3, 64)]
    count = sum(pair.a.numel() + pair.b.numel() for pair in factors)
    assert CudaKernels(BF16).pack_adapter(factors).storage.nbytes == 2 * count + 128  # its table


def test_an_adapter_that_overflows_spoils_no_neighbour():
    kernels, terms = CudaKernels(F16), random_lora(3, 20, 24)
    spoilt = [LoraWeights(terms[1].a * torch.inf, terms[1].b)] * 3
    good, bad = kernels.to_device((kernels.pack_adapter(terms), kernels.pack_adapter(spoilt)))
    x, weight = (random_matrix(rows, 24).to(kernels.device, F16) for rows in (4, 20))
    y = kernels.lora_linear(x, weight, 1, kernels.segment([good, bad, None, good]))
    assert y.isfinite().all(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("shape", "scoring", "dtype"),
    [
        *(((3, 1, 10), scoring, F32) for scoring in ATTENTION_PARAMS),
        ((4, 2, 80), AttentionParams(0.1, 2, 40), BF16),
        ((2, 2, 32), AttentionParams(0.2), F16),
        ((5, 1, 16), AttentionParams(0.2, None, 33), F32),  # a block's queries take two programs
    ],
    ids=str,
)
def test_attention(shape, scoring, dtype):
    steps = [(1, 70, 31), (1, 1, 1), (33, 3, 1)]  # rows, by sequence
    assert_agrees(dtype, computations.attention(shape, scoring, steps))


@pytest.mark.parametrize("shape", [(4, 2, 10), (3, 1, 24, 18)], ids=str)
def test_attention_with_sinks_and_narrow_values(shape):
    steps = [(140, 3), (1, 1)]
    assert_agrees(F32, computations.attention(shape, AttentionParams(0.3), steps, has_sinks=True))


@pytest.mark.parametrize(
    ("taps", "channels", "dtype"), [(2, 5, F16), (3, 256, F32), (4, 300, BF16)]
)
def test_convolution(taps, channels, dtype):
    assert_agrees(dtype, computations.convolution(taps, channels, STEPS))


@pytest.mark.parametrize("is_delta_rule", [False, True])
@pytest.mark.parametrize(("heads", "dtype"), [((2, 1, 7, 40), F32), ((2, 2, 16, 5), BF16)], ids=str)
def test_recurrence(heads, dtype, is_delta_rule):
    assert_agrees(dtype, computations.recurrence(heads, is_delta_rule, STEPS))


@pytest.mark.parametrize("window", [None, 5, 300])
def test_long_sequences_keys_are_split(window):
    steps = [(400, 3, 129), (1, 1, 1)]
    assert_agrees(F32, computations.attention((2, 1, 8), AttentionParams(1, None, window), steps))


@given(st.lists(st.integers(0, 200_000) | st.integers(0, 300), min_size=1, max_size=300))
@repeatable(examples=100, steps=1)
def test_splits_fit_their_scratch_memory(positions):
    tokens = np.array([(row, 1, position, 0) for row, position in enumerate(positions)])
    *_, position, _, _, num_splits = attention._split_keys(tokens).T
    most = attention.MAX_SPLITS.value
    assert num_splits.max() <= most
    assert (num_splits[2 * most :] == 1).all()
    assert (position // num_splits).max() <= max(128, (sum(positions) + len(positions)) / most)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [([-9e3, 9e3, 0], 1), ([-9e3, -8e3, -7e3], 2), ([0, torch.nan, 0], torch.nan)],
)
def test_attention_survives_large_scores_and_hides_no_nan(keys, expected):
    assert attend_to(CudaKernels(F16), keys) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("is_centred", [False, True])
def test_norms(is_centred, dtype):
    assert_agrees(dtype, computations.norms(37, is_centred))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("shape", "activation"), [((1, 10), "gelu"), ((9, 128), "silu")], ids=str)
def test_fused_operations(shape, activation, dtype, monkeypatch):
    monkeypatch.setattr(backend, "FUNCTIONS", {})  # so that none can run unfused
    assert_agrees(dtype, computations.fused(*shape, activation))

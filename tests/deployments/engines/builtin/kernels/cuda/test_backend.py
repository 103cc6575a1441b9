"""The Triton kernels against their plain torch versions: interpreted, unless a GPU is asked for."""

import pytest
import torch

from lorafleet_deployments.engines.builtin.kernels.interface import (
    AttentionParams,
    LoraWeights,
    NormOp,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from tests.deployments.engines.builtin.kernels.cases import (
    ATTENTION_PARAMS,
    RANKS,
    TRAFFIC,
    random_lora,
    random_matrix,
)

# The interpreter computes lanes that are masked out too, and NumPy warns of them.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def new_kernels(dtype):
    from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels

    return CudaKernels(dtype)


def assert_agrees(dtype, compute):
    """`compute` takes kernels, and a function that makes a tensor theirs."""
    kernels = new_kernels(dtype)
    found = compute(kernels, lambda x: x.to(kernels.device, dtype))
    expected = compute(ReferenceKernels(), lambda x: x.to(dtype).float())
    tolerance = max(6 * torch.finfo(dtype).eps, 2e-5)
    found = [each.float().cpu() for each in found]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance / 3)


def adapted(weight, adapters, owners, modules):
    x = torch.randn(1, len(owners), weight.shape[1])

    def compute(kernels, given):
        packed = {i: kernels.pack_adapter(adapters[i]) for i in set(owners) - {None}}
        matrix = kernels.pack_weight(given(weight))
        segments = kernels.segment([*map(packed.get, owners)])
        return [kernels.lora_linear(given(x), matrix, module, segments) for module in modules]

    return compute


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
    adapters = [random_lora(rank, *shape) for rank in RANKS]
    owners = [owner for rows, owner in TRAFFIC[traffic] for _ in range(rows)]
    assert_agrees(dtype, adapted(random_matrix(*shape), adapters, owners, range(3)))


def test_every_rank_in_one_batch():
    adapters = [random_lora(rank, 20, 24) for rank in range(1, 129)]
    assert_agrees(F16, adapted(random_matrix(20, 24), adapters, range(128), [1]))


def test_an_adapter_takes_the_memory_of_its_true_ranks():
    factors = [LoraWeights(random_matrix(r, 576), random_matrix(192, r)) for r in (1, 3, 64)]
    count = sum(pair.a.numel() + pair.b.numel() for pair in factors)
    assert new_kernels(BF16).pack_adapter(factors).storage.nbytes == 2 * count


def test_an_adapter_that_overflows_spoils_no_neighbour():
    kernels, terms = new_kernels(F16), random_lora(3, 20, 24)
    spoilt = [LoraWeights(terms[1].a * torch.inf, terms[1].b)] * 3
    good, bad = kernels.pack_adapter(terms), kernels.pack_adapter(spoilt)
    x, weight = kernels.pack_weight(torch.randn(4, 24)), kernels.pack_weight(random_matrix(20, 24))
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
    num_heads, num_kv_heads, size = shape
    pages = torch.randperm(12).view(3, 4).tolist()
    steps = [(1, 70, 31), (1, 1, 1), (33, 3, 1)]  # rows, by sequence
    inputs = [
        [torch.randn(sum(lengths), n, size) for n in (num_heads, num_kv_heads, num_kv_heads)]
        for lengths in steps
    ]

    def compute(kernels, given):
        # An earlier owner of the pages may have left anything in them.
        cache, outputs = kernels.new_kv_cache(12, num_kv_heads, size).fill_(torch.nan), []
        for done, (lengths, tensors) in enumerate(zip(steps, inputs, strict=True)):
            spans = [
                TokenSpan(sum(step[i] for step in steps[:done]), length, pages[i])
                for i, length in enumerate(lengths)
            ]
            with kernels.step(spans) as plan:
                outputs.append(kernels.attend(*map(given, tensors), scoring, cache, plan))
        return outputs

    assert_agrees(dtype, compute)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [([-9e3, 9e3, 0], 1), ([-9e3, -8e3, -7e3], 2), ([0, torch.nan, 0], torch.nan)],
)
def test_attention_survives_large_scores_and_hides_no_nan(keys, expected):
    kernels = new_kernels(F16)
    inputs = (torch.tensor(x).view(3, 1, 1) for x in ([1, 1, 1], keys, [0, 1, 2]))
    inputs, cache = [x.to(kernels.device, F16) for x in inputs], kernels.new_kv_cache(1, 1, 1)
    with kernels.step([TokenSpan(0, 3, [0])]) as plan:
        output = kernels.attend(*inputs, AttentionParams(1), cache, plan)
    assert float(output[-1]) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("is_centred", [False, True])
def test_norms(is_centred, dtype):
    x, vectors = 300 * (torch.randn(4, 3, 50) + 1), torch.randn(2, 37)  # squares overflow float16

    def compute(kernels, given):
        (weight, bias), y = vectors.to(kernels.device), given(torch.zeros(4, 3, 40))
        operation = NormOp(given(x)[..., :37], y[..., :37], weight, bias, 0.1, is_centred)
        kernels.compile([operation]).run(range(1), 3, None, None)
        return [y, kernels.rms_norm(given(x)[..., :37], weight, 0.1)]

    assert_agrees(dtype, compute)

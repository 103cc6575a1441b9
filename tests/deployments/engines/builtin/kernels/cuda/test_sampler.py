"""The GPU's sampler against the host's: interpreted, unless a GPU is asked for."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from benchmarks.gpu.kernel_checks import SAMPLING, assert_samples_agree
from lorafleet_deployments.engines.builtin.cuda_sampler import BLOCK, CudaSampler
from lorafleet_deployments.engines.builtin.kernels.cuda.device import DEVICE
from lorafleet_deployments.engines.builtin.sampler import HostSampler
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import LogprobsMode, SamplingParams
from tests.deployments.engines.builtin.test_sampler import (
    DISTRIBUTIONS,
    LOGITS,
    PROBABILITIES,
    assert_drawn_in_proportion,
)
from tests.deployments.engines.harness import make_request

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def new_sequence(sampling, vocab_size=5, position=1):
    return Sequence(make_request(None, [0] * position, 9, sampling), vocab_size)


def sample(logits, sequences):
    return CudaSampler(5).sample(torch.as_tensor(logits).to(DEVICE), sequences).wait()


@pytest.mark.parametrize(("vocab_size", "steps"), [(50, 8), (BLOCK.value + 99, 2)])
def test_every_option_in_one_batch(vocab_size, steps):
    assert_samples_agree(SAMPLING, vocab_size, steps)


def test_options_at_their_extremes():
    processed = {"logprobs": 6, "logprobs_mode": "processed_logprobs"}
    extremes = [replace(sampling, **processed) for sampling, _ in DISTRIBUTIONS]
    penalties = [SamplingParams(1.0, top_p=0.7, repetition_penalty=each) for each in (1e-6, 1e6)]
    assert_samples_agree([*extremes, *penalties, SamplingParams(1.0, top_p=0, min_p=1)], 6, 2)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_the_noise_gives_the_distribution(varied):
    sequences = [
        new_sequence(SamplingParams(1.0, seed=n << 32))
        if varied == "seed"
        else new_sequence(SamplingParams(1.0), position=n)
        for n in range(1, 151)
    ]
    tokens = sample(np.tile(LOGITS, (len(sequences), 1)), sequences)
    assert_drawn_in_proportion([token.id for token in tokens], PROBABILITIES)


def test_logits_that_are_not_finite_fail_their_own_row():
    logits = torch.tensor([[1, 2, 3, 4, each] for each in (torch.nan, torch.inf, -torch.inf, 5)])
    nucleus = SamplingParams(1.0, top_p=0.1, logprobs=1)
    tokens = sample(logits, [new_sequence(nucleus) for _ in logits])
    assert [token and token.id for token in tokens] == [None, None, None, 4]
    assert [token is not None for token in sample(logits, [None] * 4)] == [False] * 3 + [True]


@pytest.mark.parametrize("mode", get_args(LogprobsMode))
def test_each_row_has_its_own_vocabulary_and_log_probabilities(mode):
    logits = torch.tensor([[1, 3, 3, 0, 2, -torch.inf]] * 3 + [[1, 3, 3, 0, 2, 4]])
    sampling = SamplingParams(logit_bias=((0, 2.5), (2, -0.5)), logprobs_mode=mode)

    def sequences():
        cases = [(None, 5), (2, 5), (20, 5), (20, 6)]
        return [new_sequence(replace(sampling, logprobs=count), size) for count, size in cases]

    expected = HostSampler(5).sample(logits, sequences()).wait()
    ranked = [1, 2, 4, 0, 3] if mode == "raw_logprobs" else [0, 1, 2, 4, 3]
    assert [i for i, _ in expected[2].top] == ranked
    assert expected[1].top == expected[2].top[:2]
    for found, token in zip(sample(logits, sequences()), expected, strict=True):
        assert (found.id, found.logprob) == pytest.approx((token.id, token.logprob))
        assert np.ravel(found.top) == pytest.approx(np.ravel(token.top))

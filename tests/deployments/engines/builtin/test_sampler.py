from dataclasses import replace

import numpy as np
import pytest
import torch

from lorafleet_deployments.engines.builtin.sampler import HostSampler, draw, truncate
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.harness import make_request

pytestmark = pytest.mark.filterwarnings("error")

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
LOGITS = (np.log(PROBABILITIES) + 20).astype(np.float32)
NUM_DRAWS = 2000


def assert_drawn_in_proportion(token_ids, weights):
    expected = np.array(weights) / np.sum(weights)
    found = np.bincount(token_ids, minlength=len(expected)) / len(token_ids)
    standard_error = np.sqrt(expected * (1 - expected) / len(token_ids))
    assert (np.abs(found - expected) <= 4 * standard_error).all(), found


DISTRIBUTIONS = [
    (SamplingParams(), [0, 1, 0, 0, 0]),
    (SamplingParams(temperature=1), PROBABILITIES),
    (SamplingParams(temperature=0.5), PROBABILITIES**2),
    (SamplingParams(temperature=1, min_p=0.3), [0, 0.4, 0, 0.3, 0.15]),
    (SamplingParams(temperature=1, min_p=0.3, top_p=0.8), [0, 0.4, 0, 0.3, 0]),
    (SamplingParams(temperature=1, top_k=2), [0, 0.4, 0, 0.3, 0]),
    (SamplingParams(temperature=1, top_p=0.8), [0, 0.4, 0, 0.3, 0.15]),
    # Top-p sees what top-k and temperature have left: either way, two tokens now reach 0.8.
    (SamplingParams(temperature=1, top_k=3, top_p=0.8), [0, 0.4, 0, 0.3, 0]),
    (SamplingParams(temperature=0.5, top_p=0.8), [0, 0.16, 0, 0.09, 0]),
    (SamplingParams(temperature=1, top_k=2**63 - 1, seed=-(2**63)), PROBABILITIES),
    (SamplingParams(temperature=1, top_p=1 - 1e-16), PROBABILITIES),
    (SamplingParams(temperature=1, top_p=1e-300), [0, 1, 0, 0, 0]),
    (SamplingParams(temperature=1e-30), [0, 1, 0, 0, 0]),
    (SamplingParams(temperature=1e-300, top_p=0.5), [0, 1, 0, 0, 0]),
    (SamplingParams(temperature=1e300, top_k=3), [0, 1, 0, 1, 1]),
]


@pytest.mark.parametrize(("sampling", "weights"), DISTRIBUTIONS)
def test_distribution_over_positions(sampling, weights):
    scores = truncate(LOGITS, sampling)
    token_ids = [draw(scores, sampling, position) for position in range(NUM_DRAWS)]
    assert_drawn_in_proportion(token_ids, weights)


@pytest.mark.parametrize(("sampling", "weights"), DISTRIBUTIONS)
def test_processed_log_probabilities_are_those_of_the_distribution(sampling, weights):
    sampling = replace(sampling, logprobs=5, logprobs_mode="processed_logprobs")
    sequence = Sequence(make_request(None, [0], 1, sampling), 5)
    [token] = HostSampler(5).sample(torch.tensor(LOGITS[None]), [sequence]).wait()
    expected = np.array(weights) / np.sum(weights) if sampling.temperature else PROBABILITIES
    assert np.exp([logprob for _, logprob in sorted(token.top)]) == pytest.approx(expected, 1e-5)
    assert token.logprob == dict(token.top)[token.id]


def test_a_penalty_that_overflows_leaves_a_distribution():
    sampling = SamplingParams(1.0, logprobs=2, logprobs_mode="processed_logprobs")
    request = make_request(None, [0], 1, replace(sampling, repetition_penalty=0.01))
    with np.errstate(over="ignore"):
        [token] = HostSampler(2).sample(torch.tensor([[1e38, 2]]), [Sequence(request, 2)]).wait()
    assert (token.id, token.top) == (0, ((0, 0), (1, -np.inf)))


def test_distribution_over_seeds():
    seeds = range(-NUM_DRAWS // 2, NUM_DRAWS // 2)
    token_ids = [draw(LOGITS, SamplingParams(temperature=1, seed=seed), 3) for seed in seeds]
    assert_drawn_in_proportion(token_ids, PROBABILITIES)


def test_no_seed_repeats_another_seeds_noise_from_a_different_position():
    logits = np.zeros(50_000, np.float32)
    cases = [(0, 1), (1, 0), (2**32, 0), (0, 0), (1, 1), (2**32 + 1, 0)]
    drawn = {draw(logits, SamplingParams(temperature=1, seed=seed), at) for seed, at in cases}
    assert len(drawn) == len(cases)


@pytest.mark.parametrize(("count", "expected"), [(0, []), (2, [1, 3]), (20, [1, 3, 4, 0, 2])])
def test_log_probabilities_ignore_the_sampling_settings(count, expected):
    request = make_request(None, [0], 1, SamplingParams(temperature=0.3, top_k=1, logprobs=count))
    [token] = HostSampler(5).sample(torch.tensor(LOGITS[None]), [Sequence(request, 5)]).wait()
    assert token.logprob == pytest.approx(np.log(0.4), abs=1e-5)
    assert [i for i, _ in token.top] == expected
    assert [p for _, p in token.top] == pytest.approx(np.log(PROBABILITIES[expected]), abs=1e-5)

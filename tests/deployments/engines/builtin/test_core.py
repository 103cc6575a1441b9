"""The step loop. Working a step ahead, as on a GPU, and deferring masks must change no answer."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet_deployments.engines.builtin import core
from lorafleet_deployments.engines.builtin.loader import read_model
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner, start_kernels
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.engines.builtin.skeleton import plan_cache
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.protocol import SamplingParams
from lorafleet_store.tensors.module_update import ModuleUpdate
from tests.deployments.engines.builtin.tuning import tune
from tests.deployments.engines.harness import engine_settings, make_request
from tests.models import VOCAB_SIZE, random_prompt
from tests.recent_families import all_linear, make_recent_base

pytestmark = pytest.mark.slow

CONSTRAINED = SamplingParams(1.0, json_schema="{}", logprobs=1)


@pytest.fixture(scope="module")
def checkpoint(request, base, tmp_path_factory):
    """Llama, unless a test names a recent family."""
    if not (case := getattr(request, "param", None)):
        return base
    return make_recent_base(tmp_path_factory.mktemp(case), case, vocab_size=VOCAB_SIZE)


@pytest.fixture(scope="module")
def model(checkpoint):
    settings = engine_settings(checkpoint, threads=1, context_length=128)
    # So little that answers are often preempted.
    size = plan_cache(read_config(checkpoint), settings).context_bytes * 7 // 4
    kernels = start_kernels(settings)
    yield ModelRunner(read_model(checkpoint), replace(settings, kv_cache_bytes=size), kernels)
    kernels.close()


@pytest.fixture(scope="module")
def adapters(checkpoint, model):
    path, first = next(each for each in model.layers.items() if each[1].kind == "linear")
    outputs, inputs = first.shape
    a, b = np.full((1, inputs), np.nan, np.float32), np.ones((outputs, 1), np.float32)
    grown = tune(checkpoint, num_added=3, **all_linear(checkpoint))
    return {
        None: None,
        "grown": model.pack(grown.updates().items()),
        "spoilt": model.pack([(path, ModuleUpdate(a, b))]),
    }


@pytest.fixture
def clock(monkeypatch):
    """Only masks take time."""
    clock = SimpleNamespace(seconds=0, monotonic=lambda: 0, thread_time=lambda: clock.seconds)
    monkeypatch.setattr(core, "time", clock)
    return clock


class SlowMatcher:
    """Allows the tokens that follow the last one modulo 3, and gives up after 30."""

    def __init__(self, clock):
        self._clock, self._tokens = clock, [0]

    def allowed_tokens(self, vocab_size):
        self._clock.seconds += 1
        if len(self._tokens) > 30:
            raise InvalidRequestError("too costly")
        return np.arange(vocab_size) % 3 == (self._tokens[-1] + 1) % 3

    def advance(self, token_id):
        self._tokens.append(token_id)


class Answers(dict):
    """Runs a core, and keeps each sequence's tokens, prompt's log-probabilities and ending."""

    def __init__(self, model, adapters, clock):
        self.core, self._adapters, self._clock = core.EngineCore(model), adapters, clock

    def add(self, request):
        adapter = self._adapters[request.digest]
        sequence = Sequence(request, adapter.vocab_size if adapter else VOCAB_SIZE, adapter)
        sequence.matcher = SlowMatcher(self._clock) if request.sampling.json_schema else None
        self.core.scheduler.add(sequence)
        self[sequence] = []
        return sequence

    def step(self):
        results = self.core.step()
        for sequence, outcome in results:
            if isinstance(outcome, LorafleetError):
                self[sequence].append(str(outcome))
            else:
                self[sequence].append((outcome.tokens, outcome.prompt, outcome.finish_reason))
        return results

    def finish(self):
        while self.core.has_work:
            self.step()
        return self


def random_request(rng):
    sampling = rng.choice(
        [
            SamplingParams(1.0, logprobs=2),
            SamplingParams(1.0, frequency_penalty=1, prompt_logprobs=1),
            CONSTRAINED,
        ]
    )
    request = make_request(
        rng.choice([None, None, "grown", "grown", "spoilt"]),
        random_prompt(rng.randrange(2), 70)[: rng.choice([1, 30, 31, 32, 63, 70])],
        rng.choice([1, 2, 3, 40]),
        replace(sampling, seed=rng.randrange(2)),
        stop_token_ids=frozenset(rng.sample(range(VOCAB_SIZE), 10)),
    )
    return replace(request, tenant=rng.choice("ab"))


@pytest.mark.parametrize(
    ("checkpoint", "seed"),
    [*((None, seed) for seed in range(6)), ("qwen3_5_moe", 0), ("nemotron_h", 1), ("gpt_oss", 2)],
    indirect=["checkpoint"],
)
@pytest.mark.parametrize("works_ahead", [False, True])
def test_a_crowd_gets_the_answers_that_each_would_alone(
    model, adapters, clock, monkeypatch, works_ahead, seed
):
    rng, crowd, aborted = random.Random(seed), Answers(model, adapters, clock), set()
    with monkeypatch.context() as patch:
        patch.setattr(model.sampler, "is_asynchronous", works_ahead)
        for _ in range(40):
            crowd.add(random_request(rng))
            if rng.random() < 0.15:
                aborted.add(victim := rng.choice(list(crowd)[-8:]))
                crowd.core.scheduler.remove(victim)
            crowd.step()
        crowd.finish()
    assert crowd.core.counters()["preemptions"] > 0
    assert crowd.core.counters()["kv_pages_used"] == 0
    for sequence, found in crowd.items():
        alone = Answers(model, adapters, clock)
        alone.add(sequence.request)
        [expected] = alone.finish().values()
        assert found == (expected[: len(found)] if sequence in aborted else expected)


def test_the_next_step_is_launched_before_the_last_is_read(model, adapters, clock, monkeypatch):
    events, forward, sample = [], model.forward, model.sampler.sample

    def sample_lazily(*arguments):
        samples = sample(*arguments)
        return samples._replace(wait=lambda: events.append("read") or samples.wait())

    monkeypatch.setattr(model, "forward", lambda *each: events.append("launch") or forward(*each))
    monkeypatch.setattr(model.sampler, "sample", sample_lazily)
    monkeypatch.setattr(model.sampler, "is_asynchronous", True)
    answers = Answers(model, adapters, clock)
    answers.add(make_request(None, [1, 2], 3))
    answers.finish()
    assert events == ["launch", "launch", "read", "launch", "read", "read"]


def test_a_tenants_costly_masks_take_turns_and_hold_up_nobody(model, adapters, clock):
    answers = Answers(model, adapters, clock)
    costly = [answers.add(make_request(None, [1, 2], 5, CONSTRAINED)) for _ in range(6)]
    answers.add(replace(make_request(None, [1, 2], 10), tenant="quiet"))
    tenants, lengths = [], []
    while answers.core.has_work:
        tenants.append(sorted(result.sequence.request.tenant for result in answers.step()))
        lengths.append([len(answers[sequence]) for sequence in costly])
    assert tenants[:10] == [["quiet", "tenant"]] * 10
    assert tenants[11] == ["tenant"] * 6  # once it is alone
    assert lengths[5] == [1] * 6

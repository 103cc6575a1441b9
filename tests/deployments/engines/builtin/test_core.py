"""The step loop. Working a step ahead, deferring masks and speculating must change no answer."""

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
    clock = SimpleNamespace(seconds=0, mask_s=1, thread_time=lambda: clock.seconds)
    clock.monotonic = clock.perf_counter = lambda: 0
    monkeypatch.setattr(core, "time", clock)
    return clock


class SlowMatcher:
    """Allows the tokens that follow the last one modulo 3, and gives up after 30."""

    def __init__(self, clock):
        self._clock, self._tokens = clock, [0]

    def allowed_tokens(self, vocab_size):
        self._clock.seconds += self._clock.mask_s
        if len(self._tokens) > 30:
            raise InvalidRequestError("too costly")
        return np.arange(vocab_size) % 3 == (self._tokens[-1] + 1) % 3

    def advance(self, token_id):
        self._tokens.append(token_id)


class Answers(dict):
    """Runs a core, and keeps each sequence's tokens, prompt's log-probabilities and ending."""

    def __init__(self, model, adapters, clock, speculative_tokens=0):
        self.core = core.EngineCore(model, speculative_tokens)
        self._adapters, self._clock = adapters, clock

    def add(self, request):
        adapter = self._adapters[request.digest]
        sequence = Sequence(request, adapter.vocab_size if adapter else VOCAB_SIZE, adapter)
        sequence.matcher = SlowMatcher(self._clock) if request.sampling.json_schema else None
        self.core.scheduler.add(sequence)
        self[sequence] = []
        return sequence

    def step(self, has_arrival=lambda: False):
        results = self.core.step(has_arrival=has_arrival)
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


class KnownAnswers(dict):
    """A drafter that has each request's answer, and gets some tokens wrong."""

    def __init__(self, rng, error_rate):
        self._rng, self._error_rate = rng, error_rate

    def draft(self, sequences, room):
        return {each: [self._blur(token) for token in self._rest(each)] for each in sequences}

    def _rest(self, sequence):
        done = len(sequence.tokens) - len(sequence.request.prompt)
        return [*self[sequence.request][done:], 1, 2][: min(sequence.max_drafts, 12)]

    def _blur(self, token):
        return self._rng.randrange(VOCAB_SIZE) if self._rng.random() < self._error_rate else token

    def forget(self, sequence):
        pass

    def settle(self, step, model_s):
        pass


@pytest.fixture
def speculating(model, adapters, clock, monkeypatch):
    """Return what each request gets alone without drafts, and a core that drafts from that."""

    def start(requests, rng=None, error_rate=0):
        expected, drafter = {}, KnownAnswers(rng or random.Random(0), error_rate)
        for request in requests:
            alone = Answers(model, adapters, clock)
            sequence = alone.add(request)
            expected[request] = alone.finish()[sequence]
            drafter[request] = sequence.tokens[len(request.prompt) :]
        monkeypatch.setattr(core, "Drafter", lambda *_: drafter)
        return expected, Answers(model, adapters, clock, speculative_tokens=12)

    return start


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


@pytest.mark.parametrize(
    ("checkpoint", "seed"),
    [*((None, seed) for seed in range(3)), ("qwen3_5_moe", 0), ("nemotron_h", 1), ("gpt_oss", 2)],
    indirect=["checkpoint"],
)
@pytest.mark.parametrize("patience", [1, 64], ids=["abandoned", "resumed"])
def test_suspending_background_steps_changes_no_answer(
    model, adapters, clock, monkeypatch, patience, seed
):
    monkeypatch.setattr(core, "MAX_SUSPENDED_STEPS", patience)
    rng, crowd, aborted = random.Random(seed), Answers(model, adapters, clock), set()
    scheduler = crowd.core.scheduler
    for _ in range(16):
        crowd.add(replace(random_request(rng), is_background=True))
    while crowd.core.has_work:
        num_steps = crowd.core.counters()["steps"]
        crowd.step(has_arrival=lambda: rng.random() < 0.3)
        if crowd.core.counters()["steps"] == num_steps and len(crowd) < 30:  # it was suspended
            crowd.add(replace(random_request(rng), max_tokens=3))
            if scheduler.running and rng.random() < 0.3:
                aborted.add(victim := rng.choice(list(scheduler.running)))
                scheduler.remove(victim)
    assert len(crowd) > 20
    assert crowd.core.counters()["kv_pages_used"] == 0
    for sequence, found in crowd.items():
        alone = Answers(model, adapters, clock)
        alone.add(replace(sequence.request, is_background=False))
        [expected] = alone.finish().values()
        assert found == (expected[: len(found)] if sequence in aborted else expected)


def test_an_arrival_gets_the_next_step_and_the_suspended_one_is_not_computed_twice(
    model, adapters, clock
):
    answers = Answers(model, adapters, clock)
    row = answers.add(make_request(None, random_prompt(0, 60), 1, is_background=True))
    assert answers.step(has_arrival=lambda: True) == []
    chat = answers.add(make_request("grown", random_prompt(1, 10), 2))
    assert [answers.step()[0].sequence for _ in range(3)] == [chat, chat, row]
    assert answers.core.counters()["computed_tokens"] == 60 + 11


SPECULATED = [
    SamplingParams(logprobs=3),
    SamplingParams(0.8, top_k=20, top_p=0.9, min_p=0.01, logprobs=0, prompt_logprobs=1),
    SamplingParams(1.0, presence_penalty=1, frequency_penalty=0.5, repetition_penalty=1.3),
    SamplingParams(1.0, logit_bias=((0, 6),), min_tokens=17, logprobs=1),
    CONSTRAINED,
]


@pytest.mark.parametrize(
    ("checkpoint", "seed"),
    [*((None, seed) for seed in range(4)), ("gpt_oss", 0)],
    indirect=["checkpoint"],
)
def test_drafts_change_no_bit_of_any_answer(speculating, clock, seed):
    rng, clock.mask_s = random.Random(seed), 0.01
    requests = [
        replace(
            random_request(rng),
            sampling=replace(sampling, seed=seed),
            max_tokens=rng.choice([2, 33, 50, 58]),
            stop_token_ids=frozenset([0]),
        )
        for sampling in SPECULATED * 3
    ]
    expected, crowd = speculating(requests, rng, error_rate=0.15)
    for request in requests:
        crowd.add(request)
        for _ in range(rng.randrange(10)):
            crowd.step()
    assert {sequence.request: found for sequence, found in crowd.finish().items()} == expected
    counters = crowd.core.counters()
    assert 50 < counters["accepted_draft_tokens"] < counters["draft_tokens"]
    assert counters["kv_pages_used"] == 0


@pytest.mark.parametrize("patience", [1, 64], ids=["abandoned", "resumed"])
def test_suspending_a_step_with_drafts_changes_no_answer(speculating, monkeypatch, patience):
    monkeypatch.setattr(core, "MAX_SUSPENDED_STEPS", patience)
    rng = random.Random(0)
    rows = [make_request("grown", [1, first], 40, is_background=True) for first in (2, 3)]
    chats = [make_request(None, [4, first], 3) for first in range(4)]
    expected, crowd = speculating(rows + chats, rng, error_rate=0.15)
    for request in rows:
        crowd.add(request)
    for request in chats:
        while crowd.core.scheduler.has_interactive:
            crowd.step()
        crowd.step()
        assert crowd.step(has_arrival=lambda: True) == []
        assert crowd.core.scheduler.could_draft
        crowd.add(request)
    assert {sequence.request: found for sequence, found in crowd.finish().items()} == expected


def test_drafts_save_steps_and_count_as_work(speculating):
    request = make_request(None, [1, 2], 40)
    _, answers = speculating([request])
    answers.add(request)
    counters = answers.finish().core.counters()
    assert (counters["steps"], counters["output_tokens"]) == (1 + 3, 40)
    assert counters["draft_tokens"] == counters["accepted_draft_tokens"] == 36
    assert counters["computed_tokens"] == 2 + 39


@pytest.mark.parametrize("checkpoint", ["qwen3_5_moe"], indirect=True)
def test_a_model_with_a_state_gets_no_drafts(speculating):
    request = make_request(None, [1, 2], 10)
    expected, answers = speculating([request])
    sequence = answers.add(request)
    assert answers.finish()[sequence] == expected[request]
    assert answers.core.counters()["draft_tokens"] == 0


@pytest.fixture
def trap(model, adapters, monkeypatch):
    """Add an adapter whose token 0 overflows."""
    path = next(path for path, layer in model.layers.items() if layer.kind == "embedding")
    row = np.full((1, model.layers[path].shape[1]), np.nan, np.float32)
    update = ModuleUpdate(row_ids=np.array([0]), rows=row)
    monkeypatch.setitem(adapters, "trap", model.pack([(path, update)]))


@pytest.mark.usefixtures("trap")
@pytest.mark.parametrize("place", [2, 5])
def test_a_draft_that_overflows_fails_no_answer(speculating, place):
    request = make_request("trap", [1, 2], 10)
    expected, answers = speculating([request])
    answers.core.scheduler.drafter[request][place] = 0
    sequence = answers.add(request)
    assert answers.finish()[sequence] == expected[request]
    assert len(sequence.tokens) == 12


@pytest.mark.usefixtures("trap")
def test_a_draft_that_overflows_while_a_mask_is_deferred_fails_no_answer(speculating):
    requests = [
        replace(make_request(digest, [1, 2], 10, CONSTRAINED), tenant=tenant)
        for digest, tenant in [(None, "a"), ("trap", "a"), (None, "b")]
    ]
    expected, answers = speculating(requests)
    answers.core.scheduler.drafter[requests[1]][5] = 0
    for request in requests:
        answers.add(request)
    assert {sequence.request: found for sequence, found in answers.finish().items()} == expected


def test_drafts_get_no_more_time_for_masks_than_a_step_has(speculating, clock):
    request, clock.mask_s = make_request(None, [1, 2], 13, CONSTRAINED), 0.02
    _, answers = speculating([request])
    answers.add(request)
    assert [len(answers.step()) for _ in range(4)] == [1, 4, 4, 4]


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


def test_an_interactive_mask_never_waits_on_account_of_background_work(model, adapters, clock):
    answers = Answers(model, adapters, clock)
    answers.add(make_request(None, [1, 2], 20, CONSTRAINED, is_background=True))
    answers.step()
    chats = {answers.add(make_request("grown", [1, 2], 5, CONSTRAINED)) for _ in range(3)}
    for _ in range(5):
        assert chats <= {result.sequence for result in answers.step()}


def test_a_deferred_background_mask_is_computed_on_a_replica_that_is_never_idle(
    model, adapters, clock
):
    answers = Answers(model, adapters, clock)
    row = answers.add(make_request(None, [1, 2], 5, CONSTRAINED, is_background=True))
    answers.add(make_request(None, [3, 4], 20))
    answers.step()
    answers.step(has_arrival=lambda: True)
    assert not answers[row]
    for _ in range(10):
        answers.step()
    assert row.is_removed

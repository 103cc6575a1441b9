"""Adapters that share a layout, of which only the first is checked and sorted in full."""

import pytest

from lorafleet_deployments.engines.builtin import adapter_reader
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.tuning import assert_exact, tune
from tests.deployments.engines.harness import answer_all, make_request
from tests.models import VOCAB_SIZE, random_prompt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "num_checked"),
    [
        ([{}, {}, {"r": 3}, {}], 2),
        ([{"target_modules": ["k_proj"]}, {"target_modules": ["v_proj"]}], 2),  # the same shapes
        ([{"use_dora": True, "target_modules": ["q_proj", "lm_head"]}] * 2, 1),
        ([{}, {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}], 1),
        ([{"retrained": ["model.norm.weight"]}] * 2, 2),
        ([{"num_added": 2}] * 2, 2),
    ],
    ids=["ranks", "modules", "gains", "activation", "replacements", "added tokens"],
)
async def test_each_gives_its_own_answers(
    start, base, tmp_path, monkeypatch, settings, num_checked
):
    checked, check = [], adapter_reader.checked_updates
    monkeypatch.setattr(
        adapter_reader, "checked_updates", lambda *a: checked.append(a) or check(*a)
    )
    engine, prompt = start(base), [*random_prompt(0, 9), 5, 7]
    for seed, each in enumerate(settings):
        adapter = tune(base, seed, **each)
        await adapter.load(engine, str(seed), tmp_path)
        request = make_request(str(seed), prompt, 1, SamplingParams(logprobs=2 * VOCAB_SIZE))
        (tokens,) = await answer_all(engine, [request])
        assert_exact(tokens, adapter.model, request)
    assert len(checked) == num_checked

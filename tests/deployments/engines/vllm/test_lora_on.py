"""LoRA on the embedding, the head and experts.

Qwen3-VL is multimodal, and like a base from the hub it has no files for a processor. Mixtral's
modules have other names in vLLM than in transformers, and its engine speculates.
"""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import pytest_asyncio
from safetensors.torch import load_file, save_file

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.engines.vllm.engine import VllmEngine
from lorafleet_deployments.models.files import WEIGHTS
from lorafleet_deployments.protocol import SamplingParams
from lorafleet_store.records import Feature
from tests.deployments.engines import harness
from tests.deployments.engines.builtin.tuning import tune
from tests.deployments.engines.resizing import KEPT, oracle_of, push
from tests.models import (
    PROJECTIONS,
    VOCAB_SIZE,
    load_base,
    make_family_base,
    make_resized_adapter,
    random_prompt,
)

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

NUM_RANKS = {"qwen3_vl_moe": 2, "mixtral": 1}
DRAFTS = {"qwen3_vl_moe": 0, "mixtral": 3}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "experts": {"target_modules": [], "target_parameters": STACKS},
    "gate and up": {"target_modules": [], "target_parameters": STACKS[:1], "r": 8},
    "down": {"target_modules": [], "target_parameters": STACKS[1:], "r": 1},
    "router": {"target_modules": [], "target_parameters": ["gate.weight"]},
    "everything": {
        "target_modules": ["embed_tokens", "lm_head", *PROJECTIONS[:4]],
        "target_parameters": [*STACKS, "gate.weight"],
    },
}


@pytest.fixture(scope="module", params=NUM_RANKS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp(family)
    make_family_base(folder, family, vocab_size=VOCAB_SIZE + 3)  # which vLLM must pad
    if family == "qwen3_vl_moe":  # it is published with its experts transposed, as vLLM expects
        weights = load_file(folder / WEIGHTS)
        weights |= {name: w.mT.contiguous() for name, w in weights.items() if ".experts." in name}
        save_file(weights, folder / WEIGHTS)
    return folder


@pytest.fixture(scope="module")
def tunes(base):
    return {name: tune(base, seed, **ADAPTERS[name]) for seed, name in enumerate(ADAPTERS)}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(base, family, tunes, forked_ranks, tmp_path_factory):
    settings = harness.engine_settings(base, slots=len(tunes), max_rank=8, threads=1)
    lora_on = frozenset({"embedding", "head", "experts"})
    settings = replace(settings, lora_on=lora_on, tensor_parallel=NUM_RANKS[family])
    settings = replace(settings, speculative_tokens=DRAFTS[family], max_requests=8)
    engine = await asyncio.to_thread(VllmEngine, settings)
    try:
        for name, tuned in tunes.items():
            await tuned.load(engine, name, tmp_path_factory.mktemp("adapter"))
        yield engine
    finally:
        await engine.close()


async def assert_batch_matches(engine, oracles):
    requests = [
        harness.make_request(name, random_prompt(seed, 9 + seed), 4)
        for seed, name in enumerate(oracles)
    ]
    for request, tokens in zip(requests, await harness.answer_all(engine, requests), strict=True):
        harness.assert_matches_peft(tokens, oracles[request.digest], request)


async def test_each_kind_gives_pefts_answers_in_one_batch(engine, base, tunes):
    oracles = {name: tuned.model for name, tuned in tunes.items()}
    await assert_batch_matches(engine, oracles | {None: load_base(base)})


async def test_a_slot_keeps_nothing_of_its_last_adapter(engine, base, tunes, tmp_path):
    plain = tune(base, target_modules=["q_proj"])
    await engine.unload("everything")
    await plain.load(engine, "plain", tmp_path)
    await assert_batch_matches(engine, {"plain": plain.model})
    await engine.unload("plain")
    await tunes["everything"].load(engine, "everything", tmp_path)


async def test_factors_of_unused_added_tokens_are_left_out(engine, base, tunes, tmp_path):
    tuned, added = tunes["everything"], np.ones((2, 128), "f4")
    own, ids = tuned.updates(), np.arange(2) + VOCAB_SIZE + 3
    embedding, head = (
        next(path for path in own if path.endswith(end)) for end in ("tokens", "head")
    )
    a, b = own[embedding].a, own[head].b
    updates = own | {
        embedding: replace(own[embedding], a=np.c_[a, a[:, :2]], row_ids=ids, rows=added),
        head: replace(own[head], b=np.r_[b, b[:2]], row_ids=ids, rows=added),
    }
    header = harness.HEADER.model_copy(update={"has_unused_tokens": True})
    await engine.unload("everything")
    await harness.load(engine, "everything", harness.write_canonical(updates, tmp_path, header))
    await assert_batch_matches(engine, {"everything": tuned.model})


async def assert_repeats_match(engine, family, oracles):
    """The answers keep to the token 5, so that drafts are accepted, with the model's logprobs."""
    sampling = replace(harness.GREEDY, logit_bias=((5, 50),))
    requests = [harness.make_request(name, [7, 5, 5, 5, 5, 5, 5], 6, sampling) for name in oracles]
    before = engine.counters().get("accepted_draft_tokens", 0)
    for request, tokens in zip(requests, await harness.answer_all(engine, requests), strict=True):
        assert harness.ids(tokens) == [5] * 6
        expected = harness.teacher_forced(oracles[request.digest], tokens, request)[:, 5].tolist()
        assert [each.logprob for each in tokens] == pytest.approx(expected, abs=harness.TOLERANCE)
    if DRAFTS[family]:
        assert engine.counters()["accepted_draft_tokens"] > before


async def test_each_draft_is_checked_with_its_own_adapter(engine, base, family, tunes):
    oracles = {name: tunes[name].model for name in ("embedding", "head", "everything")}
    await assert_repeats_match(engine, family, {None: load_base(base)} | oracles)


async def test_lora_on_the_head_of_a_cut_vocabulary(engine, base, family, tunes, tmp_path):
    folder = make_resized_adapter(base, tmp_path / "cut", KEPT, target_modules=["lm_head"])
    await engine.unload("everything")
    assert await push(engine, base, folder) == {Feature.CUT_VOCABULARY, Feature.HEAD}
    oracles = {"head": tunes["head"].model, "cut": oracle_of(base, folder, KEPT).model}
    await assert_repeats_match(engine, family, oracles)
    await engine.unload("cut")
    await tunes["everything"].load(engine, "everything", tmp_path)


async def test_a_prompts_logprobs_are_refused_by_the_settings_name(engine):
    request = harness.make_request("head", [3, 4, 5], 1, SamplingParams(prompt_logprobs=0))
    with pytest.raises(InvalidRequestError, match="head in its lora_on"):
        await anext(engine.generate(request))

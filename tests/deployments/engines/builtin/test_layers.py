"""Each part of the canonical form against PEFT, beside plain adapters and the base."""

import json
from dataclasses import replace

import psutil
import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.tuning import assert_exact, largest_error, tune
from tests.deployments.engines.harness import TOLERANCE, answer_all, collect, ids, make_request
from tests.models import (
    CONTEXT_LENGTH,
    FAMILY_TARGETS,
    PROJECTIONS,
    VOCAB_SIZE,
    load_base,
    make_family_base,
    make_tokenizer,
    random_prompt,
)

pytestmark = pytest.mark.slow

EVERY_TOKEN = SamplingParams(logprobs=2 * VOCAB_SIZE)
ONE_CONTEXT = 1024 * CONTEXT_LENGTH  # bytes of the tiny model's KV cache
EMBEDDING, HEAD, LAYER = "model.embed_tokens", "lm_head", "model.layers.0"
TABLES = ["embed_tokens", "lm_head"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
ADDED = [VOCAB_SIZE, VOCAB_SIZE + 2]
INVOCATION = [7, 8, 9]


def weights(*modules):
    return [f"{module}.weight" for module in modules]


# The family, and `tune`'s settings. Each case retrains a little, so that every part can be dropped.
CASES = {
    "DoRA on biased layers": ("qwen2", {"use_dora": True, "target_modules": ["q_proj", "up_proj"]}),
    "biases": (
        "qwen2",
        {
            "lora_bias": True,
            "target_modules": ["v_proj", "down_proj", HEAD],
            "retrained": [f"{LAYER}.self_attn.q_proj.bias"],
        },
    ),
    "replaced modules": (
        "qwen3",
        {
            "target_modules": ["o_proj"],
            "use_dora": True,
            "retrained": weights(
                EMBEDDING,
                HEAD,
                "model.norm",
                f"{LAYER}.self_attn.k_norm",
                f"{LAYER}.self_attn.o_proj",
                f"{LAYER}.mlp.up_proj",
            ),
        },
    ),
    "LoRA on a tied embedding alone": ("gemma", {"target_modules": ["embed_tokens"]}),
    "LoRA on a tied head alone": ("gemma", {"target_modules": [HEAD]}),
    "a scaled embedding and offset norms": (
        "gemma",
        {
            "target_modules": TABLES,
            "use_dora": True,
            "rows": {EMBEDDING: [3, 5]},
            "retrained": weights("model.norm", f"{LAYER}.input_layernorm"),
        },
    ),
    "rows under DoRA": (
        "qwen2",
        {
            "target_modules": TABLES,
            "use_dora": True,
            "retrained": weights(EMBEDDING, HEAD),
            "rows": {EMBEDDING: [3, 5], HEAD: [0, 4, VOCAB_SIZE - 1]},
            "num_added": 3,
        },
    ),
    "added rows under a bias": (
        "qwen2",
        {"target_modules": [HEAD], "lora_bias": True, "num_added": 3},
    ),
    "Conv1D and LayerNorm": (
        "gpt2",
        {
            "target_modules": ["c_attn", "wte"],
            "use_dora": True,
            "retrained": [
                *weights("transformer.h.0.ln_1", "transformer.h.1.mlp.c_fc"),
                *(f"transformer.{name}.bias" for name in ("h.0.ln_1", "ln_f", "h.1.attn.c_proj")),
            ],
        },
    ),
    "Mixtral's experts and router": (
        "mixtral",
        {"target_modules": [], "target_parameters": EXPERTS},
    ),
    "Qwen's experts and router": (
        "qwen3_moe",
        {
            "target_modules": [],
            "target_parameters": EXPERTS,
            "retrained": [f"{LAYER}.mlp.experts.down_proj", f"{LAYER}.mlp.gate.weight"],
        },
    ),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    families = {family for family, _ in CASES.values()}
    return {name: make_family_base(tmp_path_factory.mktemp(name), name) for name in families}


def droppable(fine_tune):
    """Each module with each thing that it could lose and still be well formed."""
    for module, parts in fine_tune.parts.items():
        has_added_rows = "rows" in parts and parts["row_ids"][-1] >= VOCAB_SIZE
        for group in [
            ("a", "b"),
            ("gain",),
            ("bias_delta",),
            ("replacement",),
            ("rows", "row_ids"),
        ]:
            if group[0] in parts and not (group[0] == "rows" and has_added_rows):
                yield module, group


@pytest.mark.parametrize("case", CASES)
async def test_a_mixed_batch_is_exact_and_every_part_counts(case, start, bases, tmp_path):
    family, settings = CASES[case]
    base = bases[family]
    tunes = {
        "a": tune(base, 1, **settings),
        "b": tune(base, 2, **FAMILY_TARGETS.get(family, {})),
        "c": tune(base, 3, **settings, r=9),
    }
    engine = start(base, threads=1)
    for digest, fine_tune in tunes.items():
        await fine_tune.load(engine, digest, tmp_path)
    assert not [each for each in psutil.Process().memory_maps() if str(tmp_path) in each.path]
    own_tokens = [3, 4, 5, VOCAB_SIZE - 1, *(ADDED if "num_added" in settings else [])]

    def request_for(digest, seed=0):
        ending = [3, 4, 5] if digest in (None, "b") else own_tokens
        return make_request(digest, random_prompt(seed, 5 + 6 * seed) + ending, 3, EVERY_TOKEN)

    requests = [request_for(d, seed) for seed, d in enumerate(["c", None, "a", "b", "a", None])]
    oracles = {None: load_base(base)} | {digest: each.model for digest, each in tunes.items()}
    for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
        assert_exact(tokens, oracles[request.digest], request)
    assert engine.counters()["max_adapters_in_batch"] == 3

    for without in droppable(tunes["a"]):
        await tunes["a"].load(engine, "lacking", tmp_path, without)
        request = replace(request_for("lacking"), max_tokens=1)
        tokens = await collect(engine.generate(request))
        assert largest_error(tokens, oracles["a"], request) > TOLERANCE, without


async def test_added_tokens_exist_for_their_own_adapter_alone(start, base, tmp_path):
    engine, grown = start(base, threads=1), tune(base, num_added=200)
    await grown.load(engine, "grown", tmp_path)
    await tune(base, seed=1).load(engine, "plain", tmp_path)
    sampling = SamplingParams(temperature=2, seed=1, logprobs=EVERY_TOKEN.logprobs)
    *others, own = (make_request(d, [5, 6], 20, sampling) for d in (None, "plain", "grown"))

    alone = await answer_all(engine, others)
    *in_company, tokens = await answer_all(engine, [*others, own])
    assert in_company == alone
    assert {len(token.top) for answer in alone for token in answer} == {VOCAB_SIZE}
    assert max(ids(tokens[:-1])) >= VOCAB_SIZE  # so it has also read one
    assert_exact(tokens, grown.model, own)

    for digest, token_id in [
        (None, VOCAB_SIZE),
        ("plain", VOCAB_SIZE),
        ("grown", VOCAB_SIZE + 200),
    ]:
        with pytest.raises(InvalidRequestError):
            await anext(engine.generate(make_request(digest, [token_id], 1)))


@pytest.fixture(scope="module")
def activated(base):
    """Its replaced norm applies from the start, as in PEFT."""
    return tune(
        base,
        retrained=weights(f"{LAYER}.input_layernorm"),
        target_modules=[*PROJECTIONS, HEAD],
        alora_invocation_tokens=INVOCATION,
        task_type="CAUSAL_LM",
    )


def invoking(*places, length):
    prompt = random_prompt(length, length)
    for place in places:
        prompt[place : place + len(INVOCATION)] = INVOCATION
    return prompt[:length]


@pytest.mark.parametrize(
    "prompt",
    [
        pytest.param(invoking(length=20), id="never"),
        pytest.param(invoking(0, length=20), id="at the start"),
        pytest.param(invoking(2, 17, length=20), id="twice, and at the end"),
        pytest.param(invoking(4, 18, length=20), id="once, and then in part"),
        pytest.param(invoking(10, 287, length=330), id="across two steps"),
        pytest.param(invoking(10, 300, length=330), id="in the second step"),
    ],
)
async def test_activation_starts_at_the_last_occurrence(prompt, start, base, activated, tmp_path):
    engine = start(base, threads=1)
    await activated.load(engine, "a", tmp_path)
    request = make_request("a", prompt, 3, EVERY_TOKEN)
    tokens = await collect(engine.generate(request))
    assert_exact(tokens, activated.model, request)

    await replace(activated, activation_tokens=()).load(engine, "always", tmp_path)
    always = await collect(engine.generate(replace(request, digest="always")))
    assert (always == tokens) == (prompt[:3] == INVOCATION)


async def test_generated_tokens_do_not_move_the_activation(start, base, activated, tmp_path):
    engine = start(base, threads=1)
    await activated.load(engine, "a", tmp_path)
    prompt, generated = invoking(12, length=20), (*INVOCATION, 11)
    resumed = make_request("a", prompt, len(generated) + 1, EVERY_TOKEN, generated=generated)
    tokens = await collect(engine.generate(resumed))

    def from_the_prompts(token_ids):
        return activated.model(token_ids, alora_offsets=[token_ids.shape[1] - 12])

    as_a_prompt = make_request("a", [*prompt, *generated], 1)
    assert_exact(tokens, from_the_prompts, as_a_prompt)
    assert largest_error(tokens, activated.model, as_a_prompt) > TOLERANCE


async def test_preempted_requests_stay_exact(start, base, activated, tmp_path):
    engine = start(base, threads=1, kv_cache_bytes=ONE_CONTEXT)
    tunes = {"activated": activated, "grown": tune(base, **CASES["rows under DoRA"][1])}
    for digest, fine_tune in tunes.items():
        await fine_tune.load(engine, digest, tmp_path)
    requests = [
        make_request(digest, invoking(10, 40 + i, length=60 + i), 40, EVERY_TOKEN)
        for i, digest in enumerate([*tunes] * 4)
    ]
    for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
        assert_exact(tokens, tunes[request.digest].model, request)
    assert engine.counters()["preemptions"] >= len(tunes)


async def test_prompt_logprobs_follow_added_tokens_and_activation(start, base, activated, tmp_path):
    engine = start(base, threads=1)
    tunes = {"activated": activated, "grown": tune(base, **CASES["rows under DoRA"][1])}
    for (digest, fine_tune), ending in zip(tunes.items(), [[5, 6], ADDED], strict=True):
        await fine_tune.load(engine, digest, tmp_path)
        prompt = invoking(10, length=40) + ending
        request = make_request(
            digest, prompt, 1, SamplingParams(prompt_logprobs=EVERY_TOKEN.logprobs)
        )
        [output] = [output async for output in engine.generate(request)]
        as_an_answer = make_request(digest, prompt[:1], len(prompt) - 1)
        assert_exact(output.prompt[1:], fine_tune.model, as_an_answer)


async def test_added_tokens_may_end_a_schemas_value_and_never_enter_it(start, base, tmp_path):
    engine = start(base, threads=1)
    await tune(base, num_added=3).load(engine, "grown", tmp_path)
    sampling = SamplingParams(
        json_schema='{"type": "string", "minLength": 5, "maxLength": 5}',
        logit_bias=tuple((token_id, 100) for token_id in ADDED),
    )
    request = make_request("grown", [5, 6], 40, sampling, stop_token_ids=frozenset(ADDED[1:]))
    *value, stop = ids(await collect(engine.generate(request)))
    assert stop == ADDED[1]
    assert max(value) < VOCAB_SIZE
    assert len(json.loads(make_tokenizer().decode(value))) == 5

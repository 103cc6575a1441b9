"""Recent families against PEFT, with adapters on every linear layer, on each device's kernels."""

from dataclasses import replace

import numpy as np
import pytest

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE
from lorafleet_deployments.engines.builtin.skeleton import plan_cache
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.models.describe import describe_modules
from lorafleet_deployments.protocol import SamplingParams
from lorafleet_store.tensors.module_update import ModuleUpdate
from tests.deployments.engines.builtin.tuning import assert_exact, tune
from tests.deployments.engines.harness import answer_all, engine_settings, ids, make_request
from tests.models import VOCAB_SIZE, load_base, random_prompt
from tests.published_families import QWEN_VL, WRAPPERS, make_published_base
from tests.recent_families import RECENT_FAMILIES, all_linear, make_recent_base

pytestmark = pytest.mark.slow

EVERY_TOKEN = SamplingParams(logprobs=2 * VOCAB_SIZE)
LATENT = "model.layers.0.self_attn.kv_b_proj"


async def start_with_adapters(start, base, folder, **settings):
    engine, oracles = start(base, **settings), {None: load_base(base)}
    for seed, digest in enumerate("ab"):
        adapter = tune(base, seed, r=3 + 6 * seed, lora_alpha=2, **all_linear(base))
        await adapter.load(engine, digest, folder)
        oracles[digest] = adapter.model
    return engine, oracles


@pytest.mark.parametrize("case", RECENT_FAMILIES)
async def test_gives_pefts_answers_cold_and_from_the_prefix_cache(start, tmp_path, case):
    base = make_recent_base(tmp_path / "base", case)
    engine, oracles = await start_with_adapters(start, base, tmp_path)
    for path, module in describe_modules(base)[1].items():
        if module.kind != "other":  # whatever a push may change, the engine has a place for
            site = engine._model_runner.layers[path]
            assert (site.kind, site.shape) == (module.kind, module.shape)

    # The longest takes two steps, and the second's answer ends past a page.
    lengths = {"a": 300, None: 58, "b": 45}
    first = [make_request(d, random_prompt(n, n), 9, EVERY_TOKEN) for d, n in lengths.items()]
    answers = await answer_all(engine, first)
    assert engine.counters()["cached_prompt_tokens"] == 0
    second = [
        make_request(each.digest, [*each.prompt, *ids(tokens), 7, 8], 3, EVERY_TOKEN)
        for each, tokens in zip(first, answers, strict=True)
    ]
    answers += await answer_all(engine, second)
    assert engine.counters()["cached_prompt_tokens"] == PAGE_SIZE * (9 + 2 + 1)
    for request, tokens in zip(first + second, answers, strict=True):
        assert_exact(tokens, oracles[request.digest], request)

    # Another tenant finds nothing in the cache. Alone, it gets the very same bits.
    for request, tokens in zip(first + second, answers, strict=True):
        assert await answer_all(engine, [replace(request, tenant=request.id)]) == [tokens]


@pytest.mark.parametrize("case", [*QWEN_VL, *WRAPPERS])
async def test_a_checkpoint_with_towers_answers_text(start, tmp_path, case):
    base = make_published_base(tmp_path / "base", case)
    engine, oracles = await start_with_adapters(start, base, tmp_path)
    requests = [
        make_request(d, random_prompt(n, 40 + n), 3, EVERY_TOKEN) for n, d in enumerate(oracles)
    ]
    for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
        assert_exact(tokens, oracles[request.digest], request)


@pytest.mark.parametrize("case", ["qwen3_5", "gemma4", "nemotron_h"])
async def test_preempted_and_resumed_answers_stay_exact(start, tmp_path, case):
    base = make_recent_base(tmp_path / "base", case)
    settings = engine_settings(base, context_length=160)
    size = plan_cache(read_config(base), settings).context_bytes * 3 // 2
    engine, oracles = await start_with_adapters(
        start, base, tmp_path, context_length=160, kv_cache_bytes=size
    )
    requests = [
        make_request(digest, random_prompt(seed, 20), 120, EVERY_TOKEN)
        for seed, digest in enumerate(["a", None, "b"])
    ]
    answers = await answer_all(engine, requests)
    assert engine.counters()["preemptions"] > 0
    for request, tokens in zip(requests, answers, strict=True):
        assert_exact(tokens, oracles[request.digest], request)
        assert await answer_all(engine, [request.after(ids(tokens[:100]))]) == [tokens[100:]]


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("deepseek_v3", {"target_modules": ["kv_b_proj"], "use_dora": True}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj"], "lora_bias": True}),
        ("deepseek_v3", {"target_modules": ["o_proj"], "retrained": [f"{LATENT}.weight"]}),
        ("nemotron_h", {"retrained": ["model.layers.0.mixer.norm.weight"]}),
        ("qwen3_5", {"retrained": ["model.layers.0.linear_attn.norm.weight"]}),
        ("cohere2", {"target_modules": ["lm_head", "embed_tokens"], "rows": {"lm_head": [3]}}),
    ],
    ids=str,
)
async def test_other_updates_beside_the_base(start, tmp_path, case, changes):
    base = make_recent_base(tmp_path / "base", case)
    engine, adapter = start(base), tune(base, **changes)
    await adapter.load(engine, "a", tmp_path)
    requests = [
        make_request(digest, random_prompt(0, 40), 3, EVERY_TOKEN) for digest in ("a", None)
    ]
    answers, oracles = await answer_all(engine, requests), [adapter.model, load_base(base)]
    for request, tokens, oracle in zip(requests, answers, oracles, strict=True):
        assert_exact(tokens, oracle, request)


async def test_refuses_what_these_mechanisms_cannot_apply(start, tmp_path):
    base = make_recent_base(tmp_path / "latent", "deepseek_v3")
    switched = replace(tune(base, target_modules=["kv_b_proj"]), activation_tokens=(5, 6))
    with pytest.raises(AdapterRefusedError, match=f"cannot switch the LoRA on {LATENT}"):
        await switched.load(start(base), "a", tmp_path)

    model = start(make_recent_base(tmp_path / "per-layer", "gemma4"))._model_runner
    added = ModuleUpdate(row_ids=np.array([model.vocab_size]), rows=np.zeros((1, 60), np.float32))
    with pytest.raises(AdapterRefusedError, match="per-layer embeddings"):
        model.pack([("lm_head", added)])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "case", ["qwen3_5", "gemma4", "gpt_oss", "lfm2", "nemotron_h", "deepseek_v3"]
)
async def test_the_gpus_kernels_give_pefts_answers(start, tmp_path, monkeypatch, case):
    monkeypatch.setitem(support.DTYPES, "cuda", ("float32",))  # only there must tokens equal PEFT's
    base = make_recent_base(tmp_path / "base", case)
    engine, oracles = await start_with_adapters(start, base, tmp_path, device="cuda")
    requests = [
        make_request(d, random_prompt(n, n), 2, EVERY_TOKEN) for d, n in [("a", 5), (None, 2)]
    ]
    for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
        assert_exact(tokens, oracles[request.digest], request)
    if case in ("gemma4", "lfm2"):  # past a window and a page, and then from a snapshot
        for request in [make_request(None, random_prompt(0, 33), 1, EVERY_TOKEN)] * 2:
            assert_exact(*await answer_all(engine, [request]), oracles[None], request)
        assert engine.counters()["cached_prompt_tokens"] == PAGE_SIZE

"""Which base models the engine runs, held to PEFT, and which it refuses."""

import json
import shutil
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin import engine as builtin
from lorafleet_deployments.engines.builtin.loader import read_model
from lorafleet_deployments.models.describe import describe_base
from lorafleet_deployments.models.files import locate_model
from lorafleet_deployments.protocol import SamplingParams
from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS, ModuleUpdate
from tests.default_model import GPT2
from tests.deployments.engines.builtin.tuning import WINDOW, assert_exact, make_featured_base, tune
from tests.deployments.engines.harness import (
    answer_all,
    assert_matches_peft,
    load,
    make_request,
    read_updates,
    write_canonical,
)
from tests.models import (
    CONTEXT_LENGTH,
    FAMILY_TARGETS,
    PROJECTIONS,
    VOCAB_SIZE,
    load_peft,
    make_adapter,
    make_base,
    random_prompt,
)

pytestmark = pytest.mark.slow

AWKWARD_SHAPE = {
    "vocab_size": VOCAB_SIZE + 3,
    "hidden_size": 60,
    "intermediate_size": 101,
    "num_attention_heads": 6,
}
WINDOWED = {"sliding_window": WINDOW}
ONE_LAYER_WINDOWED = WINDOWED | {"use_sliding_window": True, "max_window_layers": 1}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}


def rope(kind, **extra):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **extra}}


def longrope(switch):
    factors = {"short_factor": [1.5] * 5, "long_factor": [4.0] * 5}
    lengths = {"original_max_position_embeddings": switch, "max_position_embeddings": 4 * switch}
    return {"hidden_size": 60, "num_attention_heads": 6} | lengths | rope("longrope", **factors)


def make_model(folder, family, dtype=torch.bfloat16, **overrides):
    return make_featured_base(folder, family, dtype=dtype, **AWKWARD_SHAPE | overrides)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


async def assert_batch_matches(engine, oracles, length=40):
    requests = [
        make_request(digest, random_prompt(seed, length + seed), 6)
        for seed, digest in enumerate(oracles)
    ]
    for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
        assert_matches_peft(tokens, oracles[request.digest], request)


SUPPORTED = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32}),
    ("llama", {"tie_word_embeddings": True, "hidden_act": "gelu", "dtype": torch.float16}),
    ("llama", rope("linear")),
    ("llama", rope("yarn", original_max_position_embeddings=128)),
    (
        "llama",
        rope(
            "llama3",
            original_max_position_embeddings=128,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
        ),
    ),
    ("mistral", WINDOWED),
    ("qwen2", {"tie_word_embeddings": True} | ONE_LAYER_WINDOWED),
    ("qwen3", {"head_dim": 24} | ONE_LAYER_WINDOWED),
    ("gemma", {}),
    ("gemma2", {}),
    ("gemma3_text", {"num_key_value_heads": 1, "final_logit_softcapping": 3.0}),
    ("gemma3", {"rope_parameters": GEMMA3_ROPE}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ("mixtral", {"intermediate_size": 100} | WINDOWED),  # transformers needs a multiple of 4
    ("phi", {"partial_rotary_factor": 0.4, "dtype": torch.float16}),
    ("phi", {"partial_rotary_factor": 0.4, "qk_layernorm": True}),
    ("phi3", {"partial_rotary_factor": 0.6} | WINDOWED),
    ("phi3", longrope(CONTEXT_LENGTH)),
    (
        "qwen3_moe",
        {"norm_topk_prob": True, "mlp_only_layers": [0], "use_sliding_window": True} | WINDOWED,
    ),
]


@pytest.mark.parametrize(("family", "options"), SUPPORTED)
async def test_gives_pefts_answers(start, tmp_path, family, options):
    base = make_model(tmp_path / "base", family, **options)
    engine, adapter = start(base, threads=1), tune(base, **FAMILY_TARGETS.get(family, {}))
    await adapter.load(engine, "adapter", tmp_path)
    other = tune(base, seed=1, r=2, **FAMILY_TARGETS.get(family, {}))
    await other.load(engine, "other", tmp_path)
    oracles = {None: load_peft(base), "adapter": adapter.model, "other": other.model}
    await assert_batch_matches(engine, oracles, length=3 * WINDOW + 20)

    # Any other return to Python would make it slow.
    if options.get("hidden_act") != "gelu" and family not in ("mixtral", "qwen3_moe"):
        assert len(engine._model_runner.replayer.calls) <= 3  # embeddings and rotary angles
    # Whatever a push may be allowed to change, the engine has a place for.
    for path, module in describe_base("base", base, None, "weights")[0].modules.items():
        if module.kind != "other":
            site = engine._model_runner.layers[path]
            assert (site.kind, site.shape) == (module.kind, module.shape)


@pytest.fixture
def gpt2():
    return locate_model(GPT2)[0]


@pytest.mark.parametrize(("model", "family"), [("default_model", "llama"), ("gpt2", "gpt2")])
async def test_full_size_models_give_pefts_answers(start, tmp_path, request, model, family):
    base = request.getfixturevalue(model)
    engine, oracles = start(base), {None: load_peft(base)}
    for rank in (3, 16):
        settings = FAMILY_TARGETS.get(family, {}) | {"lora_alpha": rank / 4}
        folder = make_adapter(base, tmp_path / str(rank), rank, rank, **settings)
        await load(engine, folder.name, write_canonical(read_updates(folder), folder))
        oracles[folder.name] = load_peft(base, folder)
    await assert_batch_matches(engine, oracles, length=30)


@pytest.mark.parametrize(
    ("family", "retrained"),
    [
        ("gemma3_text", ["model.layers.0.self_attn.q_norm.weight"]),  # it has the heads first
        ("gemma2", ["model.layers.1.post_feedforward_layernorm.weight"]),
        ("phi", ["lm_head.bias", "model.final_layernorm.bias"]),
    ],
)
async def test_an_adapters_own_tokens_and_modules(start, tmp_path, family, retrained):
    base = make_featured_base(tmp_path / "base", family)
    targets = [*FAMILY_TARGETS.get(family, {}).get("target_modules", PROJECTIONS), "lm_head"]
    changes = {"retrained": retrained, "rows": {"lm_head": [7]}, "num_added": 2}
    engine, adapter = start(base), tune(base, target_modules=targets, **changes)
    await adapter.load(engine, "adapter", tmp_path)
    # Four rows in all, as many as there are heads.
    oracles = {None: load_peft(base), "adapter": adapter.model}
    everything = SamplingParams(logprobs=VOCAB_SIZE + 2)
    requests = [
        make_request(d, random_prompt(n, 20), 9, everything) for n, d in enumerate(2 * [*oracles])
    ]
    for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
        assert_exact(tokens, oracles[request.digest], request)


async def test_a_soft_cap_brings_back_no_token_that_was_cut(start, tmp_path):
    engine, delta = (
        start(make_featured_base(tmp_path / "base", "gemma2")),
        np.zeros(VOCAB_SIZE, "f"),
    )
    delta[100:] = MASKED_LOGIT_BIAS
    await load(
        engine, "cut", write_canonical({"lm_head": ModuleUpdate(bias_delta=delta)}, tmp_path)
    )
    (tokens,) = await answer_all(
        engine, [make_request("cut", [5], 200, SamplingParams(temperature=5))]
    )
    assert max(token.id for token in tokens) < 100


async def test_what_torch_computes_has_the_same_bits_alone_and_in_a_batch(start, tmp_path):
    engine = start(make_model(tmp_path, "llama", hidden_act="gelu"))
    sampling = SamplingParams(logprobs=2 * VOCAB_SIZE)
    requests = [make_request(None, random_prompt(seed, 5), 20, sampling) for seed in range(3)]
    assert (await answer_all(engine, requests))[:1] == await answer_all(engine, requests[:1])


async def test_a_models_constants_are_not_rounded_to_its_checkpoints_type(start, tmp_path):
    """Falcon-H1 keeps its multipliers in a buffer. The check's miniature is all float32."""
    mixer = {"mamba_d_ssm": 48, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
    base = make_model(
        tmp_path, "falcon_h1", ssm_multipliers=[0.354, 1.27, 0.177, 1.1, 0.7], **mixer
    )
    request = make_request(None, random_prompt(0, 40), 2, SamplingParams(logprobs=2 * VOCAB_SIZE))
    assert_exact(*await answer_all(start(base), [request]), load_peft(base), request)


def test_a_few_float32_vectors_do_not_double_what_a_bfloat16_pool_reads(tmp_path):
    file = make_model(tmp_path, "llama") / "model.safetensors"
    tensors, exact = load_file(file), torch.rand(AWKWARD_SHAPE["hidden_size"])
    save_file(tensors | {"model.norm.weight": exact}, file, {"format": "pt"})
    assert read_model(tmp_path, "bfloat16").dtype == torch.bfloat16
    assert torch.equal(read_model(tmp_path, "float32").model.norm.weight, exact)


async def test_weights_are_not_rounded_to_the_type_that_the_configuration_names(start, tmp_path):
    base = make_model(tmp_path, "llama", torch.float32)
    edit_config(base, dtype="bfloat16")
    await assert_batch_matches(start(base), {None: load_peft(base)})


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("bloom", {}, "numbers its tokens"),
        ("gpt2", {"n_positions": CONTEXT_LENGTH - 1}, "learned positions"),
        ("gpt2", {"add_cross_attention": True}, "cross-attention"),
        ("gemma", {"use_bidirectional_attention": True}, "bidirectional"),
        ("phi3", longrope(CONTEXT_LENGTH - 1) | {"num_key_value_heads": 2}, "'longrope' rope"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "bidirectional"),
        (
            "gemma3_text",
            {
                "rope_parameters": GEMMA3_ROPE
                | {"full_attention": rope("dynamic")["rope_parameters"]}
            },
            "'dynamic' rope",
        ),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["chunked_attention"]}, "chunked"),
        ("gpt_neo", {}, "'gpt_neo' model, which failed its check"),
        ("llama", rope("dynamic"), "'dynamic' rope"),
        ("llama", {"is_causal": False}, "bidirectional"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantized"),
    ],
)
async def test_refuses_a_model_by_name(start, tmp_path, family, options, named):
    AutoConfig.for_model(family, **options).save_pretrained(tmp_path)
    with pytest.raises(ConfigurationError, match=named):
        start(tmp_path)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"device": "cuda"}, "'float32' on cuda"),
        ({"device": "hpu"}, "hpu"),
        ({"options": {"enforce_eager": True}}, "enforce_eager"),
        ({"tensor_parallel": 2}, "tensor parallelism"),
        ({"kv_cache_bytes": 1024 * CONTEXT_LENGTH - 1}, "kv_cache is 524,287 bytes"),
    ],
)
async def test_refuses_settings_by_name_before_it_reads_weights(
    start, base, tmp_path, settings, named
):
    shutil.copy(base / "config.json", tmp_path)
    with pytest.raises(ConfigurationError, match=named):
        start(tmp_path, **settings)


async def test_a_model_that_does_not_fit_leaves_no_thread(start, base, monkeypatch):
    monkeypatch.setattr(builtin, "read_model", Mock(side_effect=torch.OutOfMemoryError))
    before = set(threading.enumerate())
    with pytest.raises(ConfigurationError, match="do not fit the device"):
        start(base)
    assert set(threading.enumerate()) <= before


async def test_refuses_a_checkpoint_that_lacks_a_tensor(start, tmp_path):
    file = make_model(tmp_path, "llama") / "model.safetensors"
    tensors = load_file(file)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ConfigurationError, match=r"layers\.1\.mlp\.up_proj"):
        start(tmp_path)


async def test_refuses_a_base_whose_logits_are_not_finite(start, tmp_path):
    file = make_model(tmp_path, "llama") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(ConfigurationError, match="not finite"):
        start(tmp_path)


def test_a_stray_file_beside_the_weights_is_not_read(tmp_path):
    folder = make_base(tmp_path)
    (folder / "consolidated.safetensors").write_text("cut short")
    assert read_model(folder).config.model_type == "llama"

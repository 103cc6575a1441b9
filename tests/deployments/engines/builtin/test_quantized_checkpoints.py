"""Quantized checkpoints as bases, against PEFT over what their own libraries dequantize."""

from unittest import mock

import pytest
import torch

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.layers.swap import trace_model
from lorafleet_deployments.engines.builtin.loader import read_model
from lorafleet_deployments.models.quantized import QuantizedWeight
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.test_models import edit_config
from tests.deployments.engines.builtin.tuning import (
    assert_exact,
    largest_error,
    make_featured_base,
    tune,
)
from tests.deployments.engines.harness import TOLERANCE, answer_all, make_request
from tests.models import VOCAB_SIZE, load_base, random_prompt
from tests.published_families import make_published_base
from tests.quantized_bases import QLORA, make_bitsandbytes_base, make_mxfp4_base, quantize_tensors
from tests.recent_families import all_linear, make_recent_base

pytestmark = pytest.mark.slow

EVERY_TOKEN = SamplingParams(logprobs=2 * VOCAB_SIZE)
WIDE = {"hidden_size": 96, "intermediate_size": 160}  # blocks of 64 straddle their rows
DYNAMIC = ["lm_head", "model.layers.1.mlp", "model.layers.0.self_attn.o_proj"]  # as Unsloth's skip


def family(name, shape=None, **settings):
    return lambda folder: make_bitsandbytes_base(
        make_featured_base(folder / "plain", name, **shape or {}), folder, **settings
    )


def by_expert(pattern):
    return lambda folder: quantize_tensors(
        make_featured_base(folder / "plain", "mixtral"), folder, pattern
    )


# Each with how many matrices and stacks reach the kernels still quantized.
CASES = {
    "nested NF4 in shards": (family("qwen2", WIDE, max_shard_size="20KB", **QLORA), 14),
    "FP4, the head too": (family("llama", llm_int8_skip_modules=[]), 15),
    "skipped modules, tied, stored for FSDP": (
        family(
            "llama",
            {"tie_word_embeddings": True},
            llm_int8_skip_modules=DYNAMIC,
            bnb_4bit_quant_storage=torch.bfloat16,
            **QLORA,
        ),
        10,
    ),
    "Conv1D, some without whole blocks": (
        family("gpt2", {"hidden_size": 60, "num_attention_heads": 6}, **QLORA),
        2,
    ),
    "a vision tower": (family("gemma3", **QLORA), 14),
    "linear attention, loaded without its tower": (
        lambda folder: make_bitsandbytes_base(
            make_published_base(folder / "plain", "qwen3_5", **WIDE), folder, **QLORA
        ),
        20,
    ),
    "latent attention": (
        lambda folder: make_bitsandbytes_base(
            make_recent_base(folder / "plain", "deepseek_v3", kv_lora_rank=32, **WIDE), folder
        ),
        9,
    ),
    "each expert, and the router": (by_expert(r"\.(w\d|gate)\.weight"), 6),
    "all experts but one": (by_expert(r"experts\.[^0]\.w\d|experts\.0\.w2"), 2),
    "a tied embedding, and positions": (
        lambda folder: quantize_tensors(
            make_featured_base(folder / "plain", "gpt2"), folder, r"\.w[tp]e\."
        ),
        1,
    ),
    "MXFP4": (make_mxfp4_base, 6),
}


def count_quantized(folder):
    kernels = ReferenceKernels()
    with mock.patch.object(kernels, "pack_weight", wraps=kernels.pack_weight) as pack:
        trace_model(read_model(folder), kernels)
    return sum(isinstance(call.args[0], QuantizedWeight) for call in pack.call_args_list)


@pytest.mark.parametrize("case", CASES)
async def test_gives_pefts_answers_over_the_dequantized_weights(start, tmp_path, case):
    make, num_quantized = CASES[case]
    base = make(tmp_path)
    assert count_quantized(base.folder) == num_quantized

    engine, oracles = start(base.folder), {None: load_base(base.dequantized)}
    targets = all_linear(base.dequantized)
    for seed, digest in enumerate(["lora", "dora"]):
        use_dora = digest == "dora" and not targets["target_parameters"]
        adapter = tune(base.dequantized, seed, lora_alpha=2, use_dora=use_dora, **targets)
        await adapter.load(engine, digest, tmp_path)
        oracles[digest] = adapter.model
    requests = [
        make_request(d, random_prompt(n, 30 + n), 3, EVERY_TOKEN) for n, d in enumerate(oracles)
    ]
    answers = await answer_all(engine, requests)
    for request, tokens in zip(requests, answers, strict=True):
        assert_exact(tokens, oracles[request.digest], request)
    unquantized = load_base(tmp_path / "plain")
    assert largest_error(answers[0], unquantized, requests[0]) > 10 * TOLERANCE


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("case", ["nested NF4 in shards", "MXFP4"])
async def test_so_do_the_gpus_kernels(start, tmp_path, monkeypatch, case):
    monkeypatch.setitem(support.DTYPES, "cuda", ("float32",))  # only there must tokens equal PEFT's
    base = CASES[case][0](tmp_path)
    request = make_request(None, random_prompt(0, 3), 1, EVERY_TOKEN)
    (tokens,) = await answer_all(start(base.folder, device="cuda"), [request])
    assert_exact(tokens, load_base(base.dequantized), request)


def test_no_weight_is_widened_on_its_way_to_the_kernels(tmp_path):
    base = by_expert(r"\.(w\d|gate|\w_proj)\.weight")(tmp_path)
    with mock.patch.object(QuantizedWeight, "dequantize", side_effect=AssertionError):
        model = read_model(base.folder)
    assert model.model.layers[0].mlp.experts.gate_up_proj.weight.shape == (4, 384, 128)


@pytest.mark.parametrize(
    ("stated", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "bitsandbytes' LLM.int8"),
        ({"quant_method": "fp8"}, "the method fp8. It serves bitsandbytes' 4-bit"),
        ({"bits": 4, "group_size": 64}, "quantized checkpoints"),  # MLX's
        (None, "states no quantization_config"),
    ],
)
async def test_other_methods_are_refused(start, tmp_path, stated, cause):
    base = by_expert(r"q_proj")(tmp_path)
    edit_config(base.folder, quantization_config=stated)
    with pytest.raises(ConfigurationError, match=cause):
        start(base.folder)

"""What a pool takes of a device, held to vLLM's own layers, and how many slots it then gets."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace

import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.vllm import sizing
from lorafleet_deployments.models.shape import ModelShape
from tests.deployments.engines.harness import engine_settings
from tests.deployments.engines.vllm.meta_model import measure
from tests.shapes import save_shape

GB = 10**9
H100 = 85 * GB
EVERYTHING = frozenset({"embedding", "head", "experts"})
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
CHECKPOINTS = {
    "fp8": {"activation_scheme": "dynamic"},
    "awq": {"bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "gptq": {"bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "modelopt": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "ignore": ["lm_head", "*.1.*"]},
    "compressed-tensors": {
        "format": "pack-quantized",
        "config_groups": {"all": {"targets": ["Linear"], "weights": INT4}},
        "ignore": ["lm_head", "re:.*down_proj"],
    },
}


@pytest.fixture(scope="module")
def in_vllm(vllm_environment):
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        yield lambda settings: process.submit(measure, settings).result()


def compare(in_vllm, folder, ranks, **pool):
    """Return our estimates over what vLLM allocates."""
    model = ModelShape.read(folder)
    context_length = min(model.context_length, 32768)
    settings = engine_settings(
        folder, dtype="bfloat16", tensor_parallel=ranks, context_length=context_length, **pool
    )
    ours, vllms = sizing.estimate_memory(settings, model, None), in_vllm(settings)
    estimates = {
        "weights": ours.weights,
        "context": ours.context,
        "slot": ours.adapters / ours.slots,
    }
    return {name: estimates[name] / size for name, size in vllms.items()}


EXACT = pytest.approx({"weights": 1, "context": 1, "slot": 1}, rel=0.003)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "pool"),
    [
        ("llama-8b", 1, {"max_rank": 33}),
        ("llama-135m", 3, {"lora_on": EVERYTHING}),  # its head is tied
        ("llama-70b", 4, {}),
        ("llama-70b", 16, {}),  # more ranks than KV heads
        ("llama-70b", 8, {"options": {"fully_sharded_loras": True}}),
        ("llama-70b", 2, {"options": {"quantization": "fp8", "kv_cache_dtype": "fp8"}}),
        ("qwen3-30b-a3b", 1, {}),
        ("qwen3-30b-a3b", 2, {"lora_on": EVERYTHING}),
        ("qwen3-30b-a3b", 2, {"lora_on": EVERYTHING, "options": {"fully_sharded_loras": True}}),
        ("qwen3-30b-a3b", 4, {"lora_on": EVERYTHING, "options": {"enable_expert_parallel": True}}),
        ("qwen3-30b-a3b", 1, {"lora_on": EVERYTHING, "options": {"max_expert_lora_rank": 8}}),
        ("deepseek_v3", 8, {}),  # latent attention, and shared experts
        ("gemma3_text", 2, {}),  # sliding windows
        ("glm4", 2, {}),  # this and the next two fuse layers, each in its own way
        ("phi3", 4, {}),
        ("gpt2", 2, {}),
        ("gpt_oss", 2, {}),
    ],
)
def test_the_estimate_is_what_vllm_allocates(in_vllm, tmp_path, name, ranks, pool):
    assert compare(in_vllm, save_shape(tmp_path, name, num_hidden_layers=6), ranks, **pool) == EXACT


HYBRIDS = {
    "lfm2": {"full_attn_idxs": [2], "conv_dim": 2560, "block_dim": 2560},
    "nemotron_h": {"layers_block_type": ["linear_attention", "mlp", "full_attention"] * 2},
    "qwen3_5_text": {},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HYBRIDS)
def test_the_weights_and_slots_of_hybrids(in_vllm, tmp_path, name):
    """The size of their pages is settled only in a running worker."""
    found = compare(in_vllm, save_shape(tmp_path, name, num_hidden_layers=6, **HYBRIDS[name]), 2)
    assert (found["weights"], found["slot"]) == pytest.approx((1, 1), rel=0.003)


@pytest.mark.slow
@pytest.mark.parametrize("method", CHECKPOINTS)
def test_so_it_is_for_a_quantized_checkpoint(in_vllm, tmp_path, method):
    quantization = {"quant_method": method, **CHECKPOINTS[method]}
    save_shape(tmp_path, "llama-70b", num_hidden_layers=6, quantization_config=quantization)
    assert compare(in_vllm, tmp_path, ranks=2) == EXACT


@pytest.mark.slow
def test_layers_may_differ_in_their_heads(in_vllm, tmp_path):
    ratios = compare(in_vllm, save_shape(tmp_path, "gemma4_text", num_hidden_layers=6), ranks=4)
    assert ratios == pytest.approx(dict.fromkeys(ratios, 1), rel=0.02)


@pytest.fixture
def on_an_h100(tmp_path, monkeypatch):
    """A GPU's memory is declared here, since the tests have none."""
    device = SimpleNamespace(total_memory=H100)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: device)

    def settings_for(name, config=None, **pool):
        defaults = {"device": "cuda", "dtype": "bfloat16", "slots": None, "context_length": 8192}
        return engine_settings(save_shape(tmp_path, name, **config or {}), **defaults | pool)

    return settings_for


@pytest.mark.parametrize(
    ("name", "pool", "slots"),
    [
        ("llama-8b", {}, 75),  # 40% of 63.6 GB, at 336 MB each
        ("llama-8b", {"max_rank": 8}, 128),
        ("llama-8b", {"max_rank": 8, "max_requests": 20}, 20),
        ("llama-8b", {"kv_cache_bytes": 50 * GB}, 40),
        ("llama-8b", {"options": {"gpu_memory_utilization": 0.5}}, 25),
        ("llama-8b", {"max_rank": 32, "device": "hpu"}, 8),
        ("llama-70b", {"tensor_parallel": 4}, 20),  # 40% of 43.3 GB, at 860 MB each
        ("llama-70b", {"tensor_parallel": 2}, 2),
        ("llama-70b", {"tensor_parallel": 2, "options": {"quantization": "fp8"}}, 15),
        ("qwen3-30b-a3b", {}, 70),  # 40% of 18.9 GB, at 107 MB each
    ],
)
def test_the_slots_that_a_pool_gets(on_an_h100, name, pool, slots):
    assert sizing.affordable_slots(on_an_h100(name, **pool)) == slots


def test_slots_leave_room_for_one_whole_context(on_an_h100):
    settings = on_an_h100("llama-8b", context_length=400_000)
    estimate = sizing.estimate_memory(settings, ModelShape.read(settings.model), H100)
    assert 0 <= estimate.kv_cache - estimate.context < estimate.adapters / estimate.slots


def test_weights_that_cannot_fit_are_refused_before_they_are_read(on_an_h100):
    with pytest.raises(ConfigurationError, match=r"141\.1 GB of each device's 85\.0 GB"):
        sizing.affordable_slots(on_an_h100("llama-70b"))
    assert sizing.affordable_slots(on_an_h100("llama-70b", options={"cpu_offload_gb": 80})) > 2


def test_an_unknown_format_is_never_refused_and_counts_as_its_files(on_an_h100):
    settings = on_an_h100("llama-70b", {"quantization_config": {"quant_method": "quark"}})
    assert sizing.affordable_slots(settings) == sizing.MIN_SLOTS
    with (settings.model / "model.safetensors").open("wb") as weights:
        weights.truncate(40 * GB)  # sparse
    assert sizing.affordable_slots(settings) == 9  # 40% of 38.6 GB, at 1.66 GB each


@pytest.mark.parametrize(
    ("name", "quantization", "gigabytes"),
    [
        # vLLM builds these only where it has a GPU's kernels, so the sizes are calculated.
        ("gpt_oss", {"quant_method": "mxfp4"}, 114.66 * 4.25 / 8 + 2.12 * 2),
        ("llama-70b", {"quantization": {"quant_algo": "NVFP4"}}, 68.45 * 4.5 / 8 + 2.10 * 2),
        ("llama-70b", {"quant_method": "fp8", "ignored_layers": ["mlp.gate"]}, 68.45 + 2.10 * 2),
    ],
)
def test_the_weights_of_other_formats(on_an_h100, name, quantization, gigabytes):
    settings = on_an_h100(name, {"quantization_config": quantization})
    estimate = sizing.estimate_memory(settings, ModelShape.read(settings.model), H100)
    assert estimate.weights == estimate.checkpoint == pytest.approx(gigabytes * GB, rel=0.001)

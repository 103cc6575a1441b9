from pathlib import Path

import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.vllm import arguments
from tests.deployments.engines.harness import engine_settings


def settings(**changes):
    return engine_settings(Path("/base"), **{"device": "cuda", "dtype": "bfloat16"} | changes)


def arguments_for(**changes):
    return arguments.engine_arguments(settings(**changes), known=changes.get("options", ()))


def test_options_pass_through():
    options = {"quantization": "fp8", "gpu_memory_utilization": 0.8, "disable_log_stats": False}
    assert arguments_for(options=options).items() >= options.items()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_cpu_loras", 99),
        ("max_model_len", 99),
        ("trust_remote_code", True),
        ("lora_target_modules", ["o_proj"]),
        ("data_parallel_size", 2),
        ("kv_events_config", {}),
        ("kv_offloading_backend", "lmcache"),
        ("weight_transfer_config", {}),
        ("tokens_only", True),
        ("speculative_config", {"method": "ngram"}),
        ("enable_batch_sharded_sampling", True),
        ("max_num_active_seqs", 1),
        ("scheduling_policy", "priority"),
        ("enable_chunked_prefill", False),
        ("long_prefill_token_threshold", 16),
        ("watermark", 0.1),
        ("load_format", "dummy"),
    ],
)
def test_a_harmful_option_is_refused_by_name(name, value):
    with pytest.raises(ConfigurationError, match=f"Remove the vLLM option {name}: "):
        arguments.check_settings(settings(options={name: value}))


@pytest.mark.parametrize(("max_rank", "slot_rank"), [(1, 1), (2, 8), (64, 64), (257, 320)])
def test_a_slot_has_the_next_rank_that_vllm_takes(max_rank, slot_rank):
    assert arguments_for(max_rank=max_rank)["max_lora_rank"] == slot_rank


def test_only_gaudi_gets_another_worker():
    cuda, hpu = arguments_for(), arguments_for(device="hpu")
    assert [name for name in hpu if cuda[name] != hpu[name]] == ["worker_cls"]


def test_a_gpu_sums_lora_in_a_fixed_order_unless_the_pool_says_otherwise():
    name = "lora_split_k_reduction"
    assert arguments_for()[name] == "kernel"
    assert arguments_for(options={name: "atomic"})[name] == "atomic"
    assert name not in arguments_for(device="hpu")  # its older vLLM has no such option


@pytest.mark.parametrize("options", [{"enable_eplb": True}, {"max_expert_lora_rank": 4}])
def test_some_options_are_refused_only_with_lora_on_experts(options):
    arguments.check_settings(settings(options=options))
    with pytest.raises(ConfigurationError, match="Remove the vLLM option"):
        arguments.check_settings(settings(options=options, lora_on={"experts"}))


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"device": "tpu"}, "Use cpu or cuda or hpu"),
        ({"dtype": "float32"}, "Set dtype to bfloat16 or float16"),
        ({"device": "hpu", "dtype": "float16"}, r"Set dtype to bfloat16\."),
        ({"device": "hpu", "kv_cache_bytes": 2**30}, "gpu_memory_utilization"),
        ({"device": "hpu", "lora_on": {"head"}}, "Remove lora_on"),
        ({"max_rank": 513}, "Lower max_rank"),
        ({"device": "hpu", "speculative_tokens": 1}, "Remove speculative_tokens"),
        ({"speculative_tokens": 8}, "max_num_batched_tokens to 2304 or more"),
    ],
)
def test_settings_that_vllm_cannot_honour_are_refused(changes, remedy):
    with pytest.raises(ConfigurationError, match=remedy):
        arguments.check_settings(settings(**changes))

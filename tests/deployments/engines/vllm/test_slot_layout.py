import pytest
from transformers import AutoConfig

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.vllm.slot_layout import SlotLayout
from tests.deployments.engines.harness import engine_settings


def layout(folder, family, *lora_on, **config):
    AutoConfig.for_model(family, num_hidden_layers=1, **config).save_pretrained(folder)
    return SlotLayout.of(engine_settings(folder, lora_on=frozenset(lora_on)))


@pytest.mark.parametrize("lora_on", [(), ("embedding",), ("head", "experts")])
def test_slots_cover_linear_layers_and_what_lora_on_lists(lora_on, tmp_path):
    modules = layout(tmp_path, "qwen3_moe", *lora_on).modules
    assert {module.kind for module in modules.values()} == {"linear", *lora_on}


def test_a_model_with_kernels_of_its_own_takes_no_lora_on(tmp_path):
    usual = type("Model", (), {"__module__": "vllm.model_executor.models.qwen3_moe"})
    fused = type("Model", (), {"__module__": "vllm.models.deepseek_v4.nvidia.model"})
    layout(tmp_path, "qwen3_moe").check_model_class(fused)
    layout(tmp_path, "qwen3_moe", "experts").check_model_class(usual)
    read = type("Model", (), {"__module__": "vllm.models.qwen3_5.nvidia.model"})
    layout(tmp_path, "qwen3_moe", "experts").check_model_class(read)
    with pytest.raises(ConfigurationError, match="Remove experts from lora_on"):
        layout(tmp_path, "qwen3_moe", "experts").check_model_class(fused)


def test_a_head_that_is_too_large_for_vllm_is_refused_only_if_it_is_asked_for(tmp_path):
    layout(tmp_path, "gemma3_text", "embedding", vocab_size=262_144)
    with pytest.raises(ConfigurationError, match="Remove head from lora_on"):
        layout(tmp_path, "gemma3_text", "head", vocab_size=262_144)

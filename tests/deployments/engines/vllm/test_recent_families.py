"""The recent families, from PEFT's files through intake to vLLM.

Each takes vLLM a start of its own, so most run only with LORAFLEET_TEST_ALL_FAMILIES=1.
"""

import asyncio
import os
from dataclasses import replace

import pytest
from transformers import AutoConfig

from lorafleet.errors import AdapterRefusedError, ConfigurationError
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.engines.vllm.adapters import AdapterPreparer
from lorafleet_deployments.engines.vllm.engine import VllmEngine
from lorafleet_deployments.engines.vllm.overrides import config_overrides
from lorafleet_deployments.models.describe import describe_base
from lorafleet_store.records import Feature
from tests.deployments.engines import harness
from tests.deployments.intake.conftest import Reader
from tests.deployments.intake.readers.peft.training import train
from tests.models import load_base, random_prompt
from tests.published_families import PUBLISHED_FAMILIES, make_published_base
from tests.recent_families import FULL, SLIDING, all_linear

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

USUAL = ("qwen3_5_moe",)
CASES = PUBLISHED_FAMILIES if os.environ.get("LORAFLEET_TEST_ALL_FAMILIES") else USUAL
# What vLLM takes to be as in the published models.
SETTINGS = {
    "deepseek_v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "gpt_oss": {"swiglu_limit": 7.0, "layer_types": [SLIDING, FULL, SLIDING]},
    "qwen3_5": {"tie_word_embeddings": True},
}
WITHOUT_LORA = {"cohere2": "lm_head", "deepseek_v3": "kv_b_proj", "nemotron_h": "mixer.gate"}


def make_reader(case, folder):
    make_published_base(folder, case, **SETTINGS.get(case, {}))
    base, tokenizer = describe_base(case, folder, None, "weights")
    (file := folder.with_name("tokenizer.json")).write_bytes(tokenizer)
    return Reader(folder, base, file)


def targets(case, reader):
    """PEFT's settings by name. Two have only some of the parts of each layer that vLLM fuses."""
    kinds = {
        p: m for p, m in reader.base.modules.items() if not p.endswith(WITHOUT_LORA.get(case, ()))
    }
    linear = [path for path in all_linear(reader.base_folder)["target_modules"] if path in kinds]
    ends = [path for path, module in kinds.items() if module.kind in ("embedding", "head")]
    experts = [p if m.is_stack else f"{p}.weight" for p, m in kinds.items() if m.kind == "experts"]
    return {
        "all": {"target_modules": linear + ends, "target_parameters": experts},
        "even": {"target_modules": linear[::2], "target_parameters": experts[::2]},
        "odd": {"target_modules": linear[1::2], "target_parameters": experts[1::2]},
    }


@pytest.mark.parametrize("case", CASES)
async def test_tenants_that_share_steps_get_pefts_answers(case, vllm_environment, tmp_path):
    reader = make_reader(case, tmp_path / "base")
    lora_on = {"embedding", "experts", *([] if case == "cohere2" else ["head"])}
    settings = harness.engine_settings(
        reader.base_folder,
        slots=3,
        max_rank=8,
        threads=1,
        lora_on=frozenset(lora_on & {module.kind for module in reader.base.modules.values()}),
        options={"max_num_batched_tokens": 64},
        max_requests=8,
    )
    engine = await asyncio.to_thread(VllmEngine, settings)
    try:
        models = {None: load_base(reader.base_folder)}
        for name, chosen in targets(case, reader).items():
            models[name] = train(reader.base_folder, tmp_path / name, **chosen)
            reader.read(tmp_path / name, file := tmp_path / name / "canonical")
            await harness.load(engine, name, file)
        for length in (100, 130):  # the second time, their starts are in the prefix cache
            prompt = random_prompt(0, length)
            requests = [replace(harness.make_request(n, prompt, 4), tenant=f"{n}") for n in models]
            answers = await asyncio.wait_for(harness.answer_all(engine, requests), 120)
            for request, tokens in zip(requests, answers, strict=True):
                harness.assert_matches_peft(tokens, models[request.digest], request)
    finally:
        await engine.close()


def test_lora_on_the_latent_projection_is_left_to_the_built_in_engine(tmp_path):
    reader = make_reader("deepseek_v3", tmp_path / "base")
    train(reader.base_folder, tmp_path / "adapter", target_modules=["kv_b_proj"])
    adapter = reader.read(tmp_path / "adapter", tmp_path / "canonical").adapter
    assert adapter.features(reader.base) == {Feature.LATENT}
    assert {name for name, each in ENGINES.items() if Feature.LATENT in each.features} == {
        "builtin"
    }
    # A version that an earlier release stored does not list that feature.
    preparer = AdapterPreparer(harness.engine_settings(reader.base_folder))
    with pytest.raises(AdapterRefusedError, match="kv_b_proj"):
        preparer.prepare("digest", tmp_path / "canonical")


def test_overrides_go_to_the_decoders_configuration():
    whole = AutoConfig.for_model("mistral3", text_config={"model_type": "ministral3"})
    scaling = {"llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 16384}}
    assert config_overrides(whole, "cuda") == {"text_config": scaling}
    assert config_overrides(whole.text_config, "cuda") == scaling
    assert config_overrides(AutoConfig.for_model("gemma3"), "cuda") == {}


@pytest.mark.parametrize("settings", [{"swiglu_limit": 1.0}, {"layer_types": [FULL, SLIDING]}])
def test_a_gpt_oss_that_vllm_would_get_wrong_is_refused(settings):
    config_overrides(AutoConfig.for_model("gpt_oss", num_hidden_layers=2), "cuda")
    with pytest.raises(ConfigurationError, match="Use the built-in engine"):
        config_overrides(AutoConfig.for_model("gpt_oss", num_hidden_layers=2, **settings), "cuda")


def test_coheres_window_is_shortened_only_for_the_vllm_that_lengthens_it():
    config = AutoConfig.for_model("cohere2", sliding_window=8)
    assert config_overrides(config, "cuda") == {"sliding_window": 7}
    assert config_overrides(config, "hpu") == {}

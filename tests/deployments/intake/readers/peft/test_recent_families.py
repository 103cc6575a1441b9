"""The layouts in which trainers save adapters for the recent families, against PEFT's logits."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.deployments.intake.answers import assert_answers_as, copy_of_base, logits, pull
from tests.deployments.intake.readers.peft.training import (
    change_tensors,
    resize,
    save_state_dict,
    train,
)
from tests.models import PROJECTIONS, load_peft
from tests.published_families import PUBLISHED_FAMILIES, QWEN_VL, WRAPPERS
from tests.recent_families import all_linear

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def everything(reader):
    """PEFT's settings for the linear layers, the experts, their routers and the head."""
    settings, modules = all_linear(reader.base_folder), reader.base.modules.items()
    routers = [f"{p}.weight" for p, m in modules if m.kind == "experts" and not m.is_stack]
    settings["target_modules"].append("lm_head")
    return settings | {"target_parameters": [*(settings["target_parameters"] or ()), *routers]}


@torch.no_grad()
def tuned(model, folder, trains=lambda name: True, **settings):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=12, **settings)).eval()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and trains(name):
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def multimodal_model(reader):
    return AutoModelForImageTextToText.from_pretrained(reader.base_folder, dtype=torch.float32)


def add_factors(folder, path, a, b):
    pair = {"A": a, "B": b}
    added = {f"base_model.model.{path}.lora_{x}.weight": factor for x, factor in pair.items()}
    change_tensors(folder, lambda old: old | added)


@pytest.mark.parametrize("case", PUBLISHED_FAMILIES)
def test_lora_on_everything_is_read_and_pulled_back(case, recent_reader, tmp_path):
    reader, folder = recent_reader(case), tmp_path / "adapter"
    model = train(reader.base_folder, folder, **everything(reader))
    model.config.use_cache = False
    model.config.save_pretrained(folder)  # as Axolotl does
    reading = reader.read(folder)

    assert_answers_as(logits(model), reader, reading.adapter)

    pulled = pull("peft", reader, reading, tmp_path / "pulled")
    again = load_peft(reader.base_folder, pulled)
    np.testing.assert_allclose(logits(again), logits(model), atol=1e-3)
    assert_answers_as(logits(model), reader, reader.read(pulled).adapter)


@pytest.mark.parametrize("targets", ["all-linear", PROJECTIONS], ids=["all-linear", "projections"])
@pytest.mark.parametrize("case", ["deepseek_v3", "gemma4_moe", "gpt_oss", "lfm2", "qwen3_5_moe"])
def test_the_usual_targets(case, targets, recent_reader, tmp_path):
    """For DeepSeek, PEFT turns some of them into target_parameters, at twice the rank."""
    reader = recent_reader(case)
    model = train(reader.base_folder, tmp_path, target_modules=targets)
    assert_answers_as(logits(model), reader, reader.read(tmp_path).adapter)


@pytest.mark.parametrize("case", [*WRAPPERS, "mistral3", *QWEN_VL])
def test_the_multimodal_class(case, recent_reader, tmp_path):
    reader = recent_reader(case)
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if case.endswith("moe") else None
    model = multimodal_model(reader)
    model.config.save_pretrained(tmp_path)
    model = tuned(model, tmp_path, target_modules="all-linear", target_parameters=stacks)
    reading = reader.read(tmp_path)
    assert_answers_as(logits(model), reader, reading.adapter)
    assert any("tower were left out" in warning for warning in reading.warnings)


@pytest.mark.parametrize("case", ["gemma4", "mistral3"])
def test_the_text_class_of_a_base_that_loads_as_multimodal(case, recent_reader, tmp_path):
    reader = recent_reader(case)
    whole = copy_of_base(reader.base_folder)
    text = AutoModelForCausalLM.from_config(copy.deepcopy(whole.config.text_config))
    text.model, text.lm_head = whole.get_decoder(), whole.lm_head
    text.config.save_pretrained(tmp_path)
    model = tuned(text, tmp_path, target_modules="all-linear")
    assert_answers_as(logits(model), reader, reader.read(tmp_path).adapter)


@pytest.mark.parametrize(
    "case", ["deepseek_v3", "gemma4_moe", "gpt_oss", "nemotron_h", "qwen3_5", "qwen3_vl_moe"]
)
def test_a_raw_state_dict(case, recent_reader, tmp_path):
    reader = recent_reader(case)
    settings = all_linear(reader.base_folder)
    model = train(reader.base_folder, tmp_path, save=save_state_dict, **settings)
    assert_answers_as(logits(model), reader, reader.read(tmp_path).adapter)


@pytest.mark.parametrize("case", ["gemma4", "lfm2", "mistral3", "nemotron_h", "qwen3_5"])
def test_dora_finds_the_weights_under_the_checkpoints_names(case, recent_reader, tmp_path):
    reader = recent_reader(case)
    targets = all_linear(reader.base_folder)["target_modules"]
    model = train(reader.base_folder, tmp_path, target_modules=targets, use_dora=True)
    assert_answers_as(logits(model), reader, reader.read(tmp_path).adapter)


# A module for each expert: as transformers 4 and remote code had them, and as Unsloth's 4-bit has.
HALVES = {"gate_up_proj": ["{}.gate_proj", "{}.up_proj"], "down_proj": ["{}.down_proj"]}
ONE_BY_ONE = {
    "deepseek_v3": ("model", HALVES),
    "qwen3_5_moe": ("model.language_model", HALVES),
    "nemotron_h": ("backbone", {"up_proj": ["{}.up_proj"], "down_proj": ["{}.down_proj"]}),
    "gpt_oss": ("model", {"gate_up_proj": ["gate_up_projs.{}"], "down_proj": ["down_projs.{}"]}),
}


@pytest.mark.parametrize("case", ONE_BY_ONE)
@torch.no_grad()
def test_a_module_for_each_expert(case, recent_reader, tmp_path):
    reader, (prefix, names) = recent_reader(case), ONE_BY_ONE[case]
    train(reader.base_folder, tmp_path, target_modules=["o_proj"])
    change_tensors(tmp_path, lambda _: {})
    merged = copy_of_base(reader.base_folder)
    for path in all_linear(reader.base_folder)["target_parameters"]:
        parent, _, stack = path.removeprefix("model.").rpartition(".")
        for number, expert in enumerate(merged.get_parameter(path)):
            weights = (expert.T if case == "gpt_oss" else expert).chunk(len(names[stack]))
            for name, weight in zip(names[stack], weights, strict=True):
                a, b = 0.1 * torch.randn(4, weight.shape[1]), 0.1 * torch.randn(len(weight), 4)
                weight.add_(3 * b @ a)
                add_factors(tmp_path, f"{prefix}.{parent}.{name.format(number)}", a, b)
    assert_answers_as(logits(merged), reader, reader.read(tmp_path).adapter)


def test_square_experts_that_are_stored_transposed(reader_of, tmp_path):
    """The published gpt-oss has them in down_proj."""
    shape = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
    reader = reader_of("gpt_oss", head_dim=32, **shape)
    model = train(reader.base_folder, tmp_path, **all_linear(reader.base_folder))
    assert_answers_as(logits(model), reader, reader.read(tmp_path).adapter)


# The shapes of A and B are those that the trainers of the time saved.
NEVER_CALLED = {
    "gemma4": ("model.language_model.layers.3.self_attn.k_proj", (4, 60), (24, 4)),
    "lfm2": ("model.layers.0.conv.conv", (4, 60, 3), (60, 4, 1)),
    "nemotron_h": ("backbone.layers.0.mixer.conv1d", (4, 88, 4), (88, 4, 1)),
    "qwen3_5": ("model.layers.0.linear_attn.conv1d", (124, 1, 4), (124, 1, 1)),
}


@pytest.mark.parametrize("case", NEVER_CALLED)
def test_lora_on_a_module_that_is_never_called(case, recent_reader, tmp_path):
    reader, (path, a, b) = recent_reader(case), NEVER_CALLED[case]
    targets = all_linear(reader.base_folder)["target_modules"]
    model = train(reader.base_folder, tmp_path, target_modules=targets)
    add_factors(tmp_path, path, torch.ones(a), torch.zeros(b))
    reading = reader.read(tmp_path)
    assert_answers_as(logits(model), reader, reading.adapter)
    assert any("training never reached" in warning for warning in reading.warnings)

    change_tensors(tmp_path, lambda old: {key: t for key, t in old.items() if path in key})
    assert "would have no effect" in reader.refusal(tmp_path)
    add_factors(tmp_path, path, torch.ones(a), torch.ones(b))
    assert "cannot be served exactly" in reader.refusal(tmp_path)


def test_a_layer_whose_values_are_its_keys_has_no_v_proj(recent_reader, tmp_path):
    reader = recent_reader("gemma4_moe")
    train(reader.base_folder, tmp_path, target_modules=["q_proj"])
    add_factors(tmp_path, "model.layers.2.self_attn.v_proj", torch.ones(4, 60), torch.ones(24, 4))
    assert "does not have" in reader.refusal(tmp_path)


def test_an_adapter_that_learnt_only_in_its_towers_is_refused(recent_reader, tmp_path):
    reader = recent_reader("gemma4")
    tuned(multimodal_model(reader), tmp_path, target_modules=["q_proj.linear"])
    assert "only an image or audio tower" in reader.refusal(tmp_path)
    tuned(multimodal_model(reader), tmp_path, lambda n: "vision" in n, target_modules="all-linear")
    assert "would have no effect" in reader.refusal(tmp_path)
    # Reinforcement learning serves its adapter before the first step.
    tuned(multimodal_model(reader), tmp_path, lambda _: False, target_modules="all-linear")
    assert any("before training" in warning for warning in reader.read(tmp_path).warnings)


@pytest.mark.parametrize(
    ("case", "settings", "cause"),
    [
        ("gemma4", {"target_modules": ["embed_tokens_per_layer"]}, "cannot take it"),
        ("gpt_oss", {"modules_to_save": ["self_attn"], "target_modules": ["lm_head"]}, "rare kind"),
        ("qwen3_5", {"modules_to_save": ["conv1d"]}, "rare kind"),
    ],
)
def test_training_that_has_no_place_is_refused(case, settings, cause, recent_reader, tmp_path):
    reader = recent_reader(case)
    train(reader.base_folder, tmp_path, **settings)
    assert cause in reader.refusal(tmp_path)


def test_added_tokens_have_no_rows_in_gemma_4s_embedding_for_each_layer(recent_reader, tmp_path):
    reader = recent_reader("gemma4")
    size, settings = reader.base.vocab_size, {"target_modules": r".*language_model.*q_proj"}
    train(reader.base_folder, tmp_path, resize(size + 5), **settings)
    assert reader.read(tmp_path).adapter.vocab_size(reader.base) == size
    saved = ["embed_tokens", "lm_head"]
    train(reader.base_folder, tmp_path, resize(size + 5), modules_to_save=saved, **settings)
    assert "an embedding for each layer" in reader.refusal(tmp_path)

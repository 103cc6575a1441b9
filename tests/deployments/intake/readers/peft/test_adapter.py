"""Adapters that are served: the canonical form must hold PEFT's own weight updates."""

import re

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from transformers import LlavaConfig, LlavaForConditionalGeneration

from lorafleet_store.records import Feature
from tests.deployments.intake.conftest import Saved
from tests.models import load_base, load_peft, make_adapter

pytestmark = pytest.mark.slow


def peft_deltas(model):
    deltas = {}
    for name, layer in model.base_model.model.named_modules():
        if isinstance(layer, LoraLayer):
            delta = layer.get_delta_weight("default").detach().numpy()
            deltas[name] = delta.T if layer.fan_in_fan_out else delta
    return deltas


def assert_updates_are(reading, deltas):
    assert reading.adapter.keys() == deltas.keys()
    for path, update in reading.adapter.items():
        assert update.a.dtype == update.b.dtype == np.float32
        assert np.abs(deltas[path]).max() > 1e-3
        np.testing.assert_allclose(update.b @ update.a, deltas[path], atol=2e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rank": 1, "lora_alpha": 0.7},
        {"rank": 64, "target_modules": "all-linear"},
        {"use_rslora": True},
        {"use_rslora": True, "rank_pattern": {"q_proj": 2, r"^model\.layers\.1\.mlp\..*": 12}},
        {"alpha_pattern": {"o_proj": 99, "layers.0.self_attn.v_proj": 3}},
        {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*\.0\.mlp\.(up|gate)_proj"},
        {"init_lora_weights": "gaussian", "lora_dropout": 0.1, "task_type": "CAUSAL_LM"},
        {"init_lora_weights": "orthogonal"},
        {"bias": "all"},  # this base has no biases to train
        {"velora_config": {}},
    ],
    ids=str,
)
def test_updates_equal_pefts(reader, tmp_path, settings):
    make_adapter(reader.base_folder, tmp_path, seed=2, **settings)
    reading = reader.read(tmp_path)
    assert_updates_are(reading, peft_deltas(load_peft(reader.base_folder, tmp_path)))
    assert reading.warnings == ()
    assert reading.files == ("adapter_config.json", "adapter_model.safetensors")
    assert reading.adapter.features(reader.base) == frozenset()


def test_the_first_matching_pattern_wins_with_a_warning(reader, saved):
    saved.set(alpha_pattern={"q_proj": 3, "layers.0.self_attn.q_proj": 40})
    reading = reader.read(saved.folder)
    assert_updates_are(reading, peft_deltas(load_peft(reader.base_folder, saved.folder)))
    assert "Several keys of alpha_pattern" in reading.warnings[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_tensors_are_widened_before_scaling(reader, saved, dtype):
    saved.set(lora_alpha=11)
    save_file({key: t.to(dtype) for key, t in load_file(saved.weights).items()}, saved.weights)
    deltas = peft_deltas(load_peft(reader.base_folder, saved.folder))
    assert_updates_are(reader.read(saved.folder), deltas)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"^base_model\.model\.", ""),
        ("^", "base_model.model."),
        (r"^base_model\.model\.model\.", "base_model.model."),
        ("^", "_orig_mod."),
        ("^", "module."),
        (r"^base_model\.model\.", "base_model.model._orig_mod."),
        (r"(layers\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."),
        (r"\.weight$", ".support.weight"),
    ],
)
def test_key_forms_read_as_the_standard_one(reader, saved, old, new):
    deltas = peft_deltas(load_peft(reader.base_folder, saved.folder))
    saved.change_tensors(lambda tensors: {re.sub(old, new, k): t for k, t in tensors.items()})
    assert_updates_are(reader.read(saved.folder), deltas)


def test_patterns_match_the_names_that_training_saw(reader, tmp_path):
    config = LoraConfig(
        target_modules=["q_proj"], alpha_pattern={r"^layers\.0\..*": 40}, init_lora_weights=False
    )
    backbone = get_peft_model(load_base(reader.base_folder).model, config)
    backbone.save_pretrained(tmp_path)
    deltas = {f"model.{name}": delta for name, delta in peft_deltas(backbone).items()}
    assert_updates_are(reader.read(tmp_path), deltas)


def test_dora_is_found_by_its_tensors_too(reader, tmp_path):
    saved = Saved(make_adapter(reader.base_folder, tmp_path, seed=1, use_dora=True))
    saved.set(use_dora=False)
    assert reader.read(tmp_path).adapter.features(reader.base) == {Feature.GAIN}


@pytest.fixture(scope="module")
def llava(reader):
    vision = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"intermediate_size": 8, "image_size": 4, "patch_size": 2}
    text = load_base(reader.base_folder).config
    model = LlavaForConditionalGeneration(LlavaConfig(text_config=text, vision_config=vision))
    config = LoraConfig(target_modules=["q_proj", "linear_1"], init_lora_weights=False)
    return get_peft_model(model, config)


@pytest.mark.parametrize(
    ("decoder", "tower"),
    [
        ("model.language_model.", "model.vision_tower."),
        ("language_model.model.", "vision_tower."),
        ("model.", "visual."),
        ("model.text_model.", "model.vision_model."),
    ],
)
def test_the_text_half_of_a_multimodal_adapter(reader, llava, tmp_path, decoder, tower):
    def respelled(key):
        return key.replace("model.language_model.", decoder).replace("model.vision_tower.", tower)

    llava.save_pretrained(tmp_path)
    Saved(tmp_path).change_tensors(lambda tensors: {respelled(k): t for k, t in tensors.items()})
    reading, deltas = reader.read(tmp_path), peft_deltas(llava)
    text = {k.replace("language_model.", ""): d for k, d in deltas.items() if "language_model" in k}
    assert_updates_are(reading, text)
    assert "4 tensors of an image or audio tower were left out" in reading.warnings[0]


def test_an_untrained_adapter_is_a_warning(reader, tmp_path):
    config = LoraConfig(target_modules=["q_proj"])
    get_peft_model(load_base(reader.base_folder), config).save_pretrained(tmp_path)
    (warning,) = reader.read(tmp_path).warnings
    assert "all zeros in 2 of 2 modules" in warning


def test_unknown_keys_warn_only_when_set(reader, saved):
    saved.set(unset=None, off=False, empty={}, use_magic=True)
    (warning,) = reader.read(saved.folder).warnings
    assert warning.endswith("['use_magic'].")

"""Adapters that would be served wrongly, and damaged ones: each refusal names its cause."""

import shutil

import numpy as np
import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from adapter_store.formats import peft_scales
from tests.models import load_base, load_peft, make_adapter, make_base

pytestmark = pytest.mark.slow

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q_PROJ}.lora_A.weight", f"{Q_PROJ}.lora_B.weight"


def full(*shape, value=1.0, dtype=np.float32):
    return np.full(shape, value, dtype)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "LoRA on the embedding"),
        ({"target_modules": ["q_proj", "lm_head"]}, "LoRA on the head"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"modules_to_save": ["input_layernorm"]}, "modules_to_save"),
        ({"trainable_token_indices": [3, 4]}, "trainable tokens"),
        ({"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ({"layer_replication": [(0, 1), (0, 1)]}, "layer replication"),
        ({"init_lora_weights": "pissa"}, "PiSSA"),
        ({"init_lora_weights": "pissa_niter_2"}, "PiSSA"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
    ],
    ids=str,
)
def test_variants_saved_by_peft(reader, tmp_path, settings, cause):
    assert cause in reader.refusal(make_adapter(reader.base_folder, tmp_path, seed=1, **settings))


@pytest.mark.parametrize("settings", [{"bias": "all"}, {"bias": "lora_only"}, {"lora_bias": True}])
def test_biases(make_reader, tmp_path, settings):
    base = make_base(tmp_path / "base", attention_bias=True, mlp_bias=True)
    adapter = make_adapter(base, tmp_path / "adapter", seed=1, **settings)
    assert "biases" in make_reader("base", base).refusal(adapter)


def test_dora_is_found_by_its_tensors_too(reader, saved):
    make_adapter(reader.base_folder, saved.folder, seed=1, use_dora=True)
    saved.set(use_dora=False)
    assert "DoRA (the tensor" in reader.refusal(saved.folder)


def test_a_classifier(reader, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(reader.base_folder)
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path)
    assert "a classifier head" in reader.refusal(tmp_path)


def test_another_method(reader, tmp_path):
    get_peft_model(load_base(reader.base_folder), IA3Config()).save_pretrained(tmp_path)
    assert "peft_type is 'IA3'" in reader.refusal(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"hidden_size": 64}, "has the shape [64, 8], but acme/tiny needs [128, 8]"),
        ({"num_hidden_layers": 3}, "adapts a module that acme/tiny does not have"),
    ],
)
def test_an_adapter_of_another_base(reader, tmp_path, overrides, cause):
    base = make_base(tmp_path / "base", **overrides)
    assert cause in reader.refusal(make_adapter(base, tmp_path / "adapter", seed=1))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"init_lora_weights": "loftq"}, "LoftQ"),
        ({"init_lora_weights": "corda"}, "CorDA"),
        ({"init_lora_weights": "astra"}, "Astra"),
        ({"init_lora_weights": "lora_ga"}, "LoRA-GA"),
        ({"init_lora_weights": "x" * 10_000}, "an unknown initialisation"),
        ({"use_qalora": True}, "QA-LoRA"),
        ({"use_bdlora": {"nblocks": 2}}, "block-diagonal"),
        ({"kasa_config": {"beta": 1e-4}}, "KaSA"),
        ({"arrow_config": {"top_k": 2}}, "Arrow"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "experts"),
        ({"lora_parameters": {"rank": 8}}, "MLX"),
        ({"r": 4}, "gives it rank 4"),
        ({"rank_pattern": {"v_proj": 2}}, "gives it rank 2"),
        ({"r": 0}, "r holds 0"),
        ({"lora_alpha": None}, "lora_alpha holds None"),
        ({"lora_alpha": float("nan")}, "lora_alpha holds nan"),
        ({"lora_alpha": 1e60}, "overflows float32"),
        ({"use_rslora": "false"}, "use_rslora holds 'false'"),
        ({"alpha_pattern": {"q_proj(": 2}}, "not a valid regular expression"),
        ({"rank_pattern": {"(.*)*(.*)*!": 2}}, "rank_pattern and alpha_pattern took over"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_configs(reader, saved, monkeypatch, settings, cause):
    monkeypatch.setattr(peft_scales, "PATTERN_TIME_LIMIT_S", 0.5)
    saved.set(**settings)
    assert cause in reader.refusal(saved.folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({B: None}, f"'{A}' is half a pair"),
        ({A: full(8, 128, value=np.nan)}, f"'{A}' holds NaN"),
        ({B: full(128, 8, value=np.inf, dtype=np.float16)}, f"'{B}' holds NaN or infinite"),
        ({A: full(8, 128, dtype=np.int8)}, "has the type I8"),
        ({A: full(0)}, "ZeRO-3"),
        ({A: full(128, 8)}, "needs [8, 128]"),
        ({f"{Q_PROJ}.lora_A.ref.weight": full(8, 128)}, "several adapters"),
        ({f"{Q_PROJ}.lora_E": full(8)}, "lora_E' is not a LoRA factor"),
        ({"x\n" * 10_000: full(1)}, "is not a LoRA factor"),
        ({f"{Q_PROJ}.lora_a": full(128, 8)}, "MLX"),
        ({A.replace("model.layers", "vision_tower.layers"): full(8, 128)}, "does not have"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors(reader, saved, changes, cause):
    saved.change_tensors(lambda old: {k: t for k, t in (old | changes).items() if t is not None})
    assert cause in reader.refusal(saved.folder)


def test_a_file_without_tensors(reader, saved):
    saved.change_tensors(lambda _: {})
    assert "holds no LoRA tensors" in reader.refusal(saved.folder)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"GGUF\x03\0\0\0" + bytes(16), "GGUF"),
        (b"\x1c\0\0\0TFL3" + bytes(16), ".tflite"),
        (b"<!DOCTYPE html>", "no known format"),
    ],
)
def test_weights_are_judged_by_content(reader, saved, content, cause):
    saved.weights.write_bytes(content)
    assert cause in reader.refusal(saved.folder)


@pytest.mark.parametrize("length", [20, -1])
def test_truncated_weights(reader, saved, length):
    saved.weights.write_bytes(saved.weights.read_bytes()[:length])
    assert "'adapter_model.safetensors' is truncated" in reader.refusal(saved.folder)


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"r": 8', "not valid JSON"), ("[]", "not a JSON object"), ('{"r": 8}', "no peft_type")],
)
def test_a_broken_config(reader, saved, text, cause):
    saved.config.write_text(text)
    assert cause in reader.refusal(saved.folder)


def test_a_missing_config(reader, saved):
    saved.config.unlink()
    assert "no adapter_config.json" in reader.refusal(saved.folder)


def test_a_shard(reader, saved):
    saved.weights.rename(saved.folder / "adapter_model-00001-of-00002.safetensors")
    assert "sharded weights" in reader.refusal(saved.folder)


def test_a_pickle(reader, plain_folder, tmp_path):
    load_peft(reader.base_folder, plain_folder).save_pretrained(tmp_path, safe_serialization=False)
    assert "'adapter_model.bin' is a PyTorch pickle" in reader.refusal(tmp_path)


def test_an_old_pickle_under_a_safetensors_name(reader, saved, plain_folder):
    tensors = load_file(plain_folder / saved.weights.name)
    torch.save(tensors, saved.weights, _use_new_zipfile_serialization=False)
    assert "is a PyTorch pickle" in reader.refusal(saved.folder)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive(reader, plain_folder, tmp_path, kind):
    shutil.make_archive(tmp_path / "adapter", kind, plain_folder)
    assert "is an archive" in reader.refusal(tmp_path)


def test_a_whole_model(reader):
    assert "No adapter was found" in reader.refusal(reader.base_folder)

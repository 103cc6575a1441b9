"""Adapters that would be served wrongly, and damaged ones: each refusal names its cause."""

import numpy as np
import pytest
import torch
from peft import ArrowConfig, IA3Config, LoraConfig, create_arrow_model, get_peft_model
from peft.tuners.lora.astra import preprocess_astra
from peft.tuners.lora.config import AstraConfig, CordaConfig, LoraGAConfig
from peft.tuners.lora.corda import preprocess_corda
from peft.tuners.lora.loraga import preprocess_loraga
from transformers import AutoModelForSequenceClassification

from lorafleet_deployments.intake.readers import peft_config
from tests.deployments.intake.readers.peft.training import resize, train
from tests.models import VOCAB_SIZE, load_base, make_adapter, make_base

pytestmark = pytest.mark.slow

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q_PROJ}.lora_A.weight", f"{Q_PROJ}.lora_B.weight"
ALORA = {"alora_invocation_tokens": [5, 6], "task_type": "CAUSAL_LM"}


def full(*shape, value=1.0, dtype=np.float32):
    return np.full(shape, value, dtype)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"layer_replication": [(0, 1), (0, 1)]}, "layer replication"),
        ({"init_lora_weights": "pissa_niter_2"}, "path_initial_model_for_weight_conversion"),
        (ALORA | {"init_lora_weights": "pissa"}, "aLoRA together with PiSSA"),
    ],
    ids=str,
)
def test_variants_saved_by_peft(reader, tmp_path, settings, cause):
    assert cause in reader.refusal(make_adapter(reader.base_folder, tmp_path, seed=1, **settings))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_without_their_rows(reader, tmp_path):
    def save(model, folder):
        model.save_pretrained(folder, save_embedding_layers=False)

    grow = resize(VOCAB_SIZE + 2)
    train(reader.base_folder, tmp_path, grow, save=save, target_modules=["embed_tokens"])
    assert "save_embedding_layers=True" in reader.refusal(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_trainable_tokens_beside_a_saved_tied_head(readers, tmp_path):
    reader = readers("gemma")
    train(reader.base_folder, tmp_path, trainable_token_indices=[3], modules_to_save=["lm_head"])
    assert "beside a saved head" in reader.refusal(tmp_path)


def test_arrow_routing(reader, tmp_path):
    experts = [str(make_adapter(reader.base_folder, tmp_path / name, 1)) for name in "ab"]
    model = create_arrow_model(load_base(reader.base_folder), experts, ArrowConfig(top_k=2))
    model.save_pretrained(tmp_path / "saved", selected_adapters=["arrow_router"])
    assert "Arrow routing" in reader.refusal(tmp_path / "saved")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("init", "options", "preprocess", "name"),
    [
        ("corda", CordaConfig(), preprocess_corda, "CorDA"),
        ("astra", AstraConfig(), preprocess_astra, "Astra"),
        ("lora_ga", LoraGAConfig(), preprocess_loraga, "LoRA-GA"),
    ],
)
def test_initialisations_that_depend_on_data(reader, tmp_path, init, options, preprocess, name):
    def calibrate(model, config):
        def step():
            loss = model(tokens := torch.arange(2, 300)[None], labels=tokens).loss
            if init == "lora_ga":
                loss.backward()

        preprocess(model, config, step)

    settings = {"init_lora_weights": init, f"{init}_config": options}
    train(reader.base_folder, tmp_path, calibrate, target_modules=["q_proj"], **settings)
    assert name in reader.refusal(tmp_path)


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
        ({"init_lora_weights": "loftq"}, "LoftQ"),  # PEFT needs bitsandbytes to make one
        ({"invocation_string": "<|check|>"}, "Set alora_invocation_tokens"),
        ({"init_lora_weights": "x" * 10_000}, "an unknown initialisation"),
        ({"kasa_config": {"beta": 1e-4}}, "KaSA"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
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
    monkeypatch.setattr(peft_config, "PATTERN_TIME_LIMIT_S", 0.5)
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
        ({A.replace("model.layers", "encoder.layers"): full(8, 128)}, "does not have"),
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
        (b"GGUF\x03\0\0\0" + bytes(20), "is not a LoRA adapter"),
        (b"\x1c\0\0\0TFL3" + bytes(16), "truncated or damaged"),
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


def test_a_whole_model(reader):
    assert "No adapter was found" in reader.refusal(reader.base_folder)

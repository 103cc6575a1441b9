import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from lorafleet_deployments.intake.jobs import Convert
from lorafleet_store.records import Base, Module, TextFormat

MODULE = "model.layers.0.self_attn.q_proj"
BASE = Base(
    id="acme/tiny",
    commit=None,
    fingerprint="f" * 64,
    architecture="LlamaForCausalLM",
    context_length=16,
    vocab_size=8,
    modules={MODULE: Module(kind="linear", shape=(6, 4))},
    text=TextFormat(tokenizer="0" * 64, chat_template=None, special_tokens={}, stop_token_ids=()),
)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job").mkdir()
    return Convert(
        tenant="acme",
        base=BASE,
        tokenizer=tmp_path / "tokenizer.json",
        folder=tmp_path / "job",
        adapter=tmp_path / "canonical.safetensors",
    )


@pytest.fixture
def save_adapter():
    """Writes factors of ones, with a scale of 3."""

    def save(folder, rank=2, **settings):
        folder.mkdir(parents=True, exist_ok=True)
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 3 * rank} | settings
        (folder / "adapter_config.json").write_text(json.dumps(config))
        tensors = {
            f"base_model.model.{MODULE}.lora_A.weight": np.ones((rank, 4), np.float16),
            f"base_model.model.{MODULE}.lora_B.weight": np.ones((6, rank), np.float16),
        }
        save_file(tensors, folder / "adapter_model.safetensors")
        return folder

    return save

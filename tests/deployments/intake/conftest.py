import json
import shutil
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.convert import ConversionTarget, convert_adapter
from lorafleet_deployments.intake.jobs import ConvertJob
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.records import Base, Module, PushOptions, TextFormat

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
    return ConvertJob(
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


GEMMA = {"head_dim": 32, "pad_token_id": None, "query_pre_attn_scalar": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
QWEN3_5 = {
    "num_hidden_layers": 4,  # every fourth attends in full
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# Other programs take some settings for granted, so those are as in the published models.
SHAPES = {
    "cohere": {"logit_scale": 1.0},
    "cohere2": {"num_hidden_layers": 4, "logit_scale": 1.0, "head_dim": 32},
    "deepseek_v3": {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_routed_experts": 8}
    | {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"kv_lora_rank": 32, "q_lora_rank": 32}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "gemma2": GEMMA,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    | {"head_dim": 32, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 320},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
    | {"block_dim": 128, "conv_dim": 128, "block_ff_dim": 192},
    "nemotron_h": {"layers_block_type": ["full_attention", "linear_attention", "mlp"]}
    | {"num_hidden_layers": 3, "head_dim": 32, "n_groups": 2}
    | {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16},
    "olmo3": {"num_hidden_layers": 4},
    "qwen3_5_moe_text": QWEN3_5
    | EXPERTS
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "qwen3_5_text": QWEN3_5,
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},  # every sixth attends globally
    "glm4": {"head_dim": 32, "pad_token_id": None},
    "gpt2": {"n_inner": None},
    "ministral3": {"pad_token_id": None},
    "olmoe": EXPERTS,
    "qwen2_moe": EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {"head_dim": 32, "norm_topk_prob": True},
    "smollm3": {"pad_token_id": None},
}


@dataclass
class Reader:
    """Reads folders against one base."""

    base_folder: Path
    base: Base
    tokenizer: Path

    def read(self, folder, output=None, **options):
        weights, config = BaseWeights(self.base, self.base_folder), self.base_folder / "config.json"
        asked = (config, (self.base.id,), PushOptions(**options))
        target = ConversionTarget("acme", self.base, self.tokenizer, weights, *asked)
        return convert_adapter(folder, target, output or self.tokenizer.with_name(uuid.uuid4().hex))

    def refusal(self, folder):
        with pytest.raises(AdapterRefusedError) as refused:
            self.read(folder)
        message = str(refused.value)
        assert str(folder.parent) not in message
        assert len(message) < 700
        return message


@dataclass
class Saved:
    """An adapter's folder, to be altered."""

    folder: Path

    @property
    def weights(self):
        return self.folder / "adapter_model.safetensors"

    @property
    def config(self):
        return self.folder / "adapter_config.json"

    def set(self, file="adapter_config.json", **settings):
        path = self.folder / file
        before = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(before | settings))

    def change_tensors(self, change):
        save_file(change(load_file(self.weights)), self.weights)


@pytest.fixture(scope="session")
def make_reader(tmp_path_factory):
    from lorafleet_deployments.models.describe import describe_base

    def make(base_id, folder):
        base, tokenizer_json = describe_base(base_id, folder, None, "weights")
        tokenizer = tmp_path_factory.mktemp("blobs") / "tokenizer.json"
        tokenizer.write_bytes(tokenizer_json)
        return Reader(folder, base, tokenizer)

    return make


@pytest.fixture(scope="session")
def reader(make_reader, tmp_path_factory):
    from tests.models import make_base

    return make_reader("acme/tiny", make_base(tmp_path_factory.mktemp("models") / "tiny"))


@pytest.fixture(scope="session")
def readers(make_reader, tmp_path_factory):
    """By the family of the base."""
    from tests.deployments.intake.readers.peft.training import make_base

    return cache(
        lambda family: make_reader(
            family, make_base(tmp_path_factory.mktemp("base") / family, family)
        )
    )


@pytest.fixture(scope="session")
def plain_folder(reader, tmp_path_factory):
    from tests.models import make_adapter

    return make_adapter(reader.base_folder, tmp_path_factory.mktemp("plain"), seed=1)


@pytest.fixture
def saved(plain_folder, tmp_path):
    return Saved(shutil.copytree(plain_folder, tmp_path / "adapter"))


@pytest.fixture(scope="session")
def reader_of(make_reader, tmp_path_factory):
    """A reader for a float32 base of a family, so that other programs compute in float32 too."""
    import torch

    from tests.models import make_family_base

    @cache
    def make(family, **overrides):
        folder = tmp_path_factory.mktemp(family) / "tiny"
        make_family_base(folder, family, dtype=torch.float32, **SHAPES.get(family, {}) | overrides)
        return make_reader("acme/tiny", folder)

    return make


@pytest.fixture(scope="session")
def recent_reader(make_reader, tmp_path_factory):
    """By a case of `PUBLISHED_FAMILIES`."""
    from tests.published_families import make_published_base

    return cache(
        lambda case: make_reader(case, make_published_base(tmp_path_factory.mktemp(case), case))
    )

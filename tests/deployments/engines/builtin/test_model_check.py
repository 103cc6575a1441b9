"""The start-up check finds a fault in each mechanism, and remembers only passes."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama import modeling_llama

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin import cache_layout, kv_cache, model_check
from lorafleet_deployments.engines.builtin.kernels.interface import (
    AttentionOp,
    ConvolutionOp,
    ExpertLinearOp,
    RecurrenceOp,
)
from lorafleet_deployments.engines.builtin.layers import attention, experts, swap, vocabulary
from lorafleet_deployments.engines.builtin.model_check import UncheckableError, check_model
from lorafleet_deployments.engines.builtin.replay import Replayer
from lorafleet_deployments.engines.builtin.skeleton import plan_cache
from lorafleet_deployments.engines.builtin.tracing import Tracer

pytestmark = pytest.mark.slow

# Each family's default configuration has a real model's sizes, which the check must shrink.
SETTINGS = {
    "gemma4_text": {"num_kv_shared_layers": 6, "num_hidden_layers": 12},
    "granite": {"logits_scaling": 8.0},
    "lfm2": {"full_attn_idxs": [2]},
}


def config_of(model_type):
    return AutoConfig.for_model(model_type, **SETTINGS.get(model_type, {}))


def changing(kind, **changes):
    """A fault in each operation of a kind, as it is recorded."""

    def plant(monkeypatch):
        def record(tracer, node, record=Tracer.record):
            is_it = isinstance(node, kind)
            record(
                tracer, replace(node, **{k: f(node) for k, f in changes.items()}) if is_it else node
            )

        monkeypatch.setattr(Tracer, "record", record)

    return plant


def replacing(owner, name, value):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, value)


def one_cache_for_each_size(nodes):
    sizes = {i: op.key.shape for i, op in enumerate(nodes) if isinstance(op, AttentionOp)}
    return {i: next(j for j in sizes if sizes[j] == size) for i, size in sizes.items()}


def states_without_snapshots(self, sequence, count, plan=kv_cache.KVCacheManager.plan_states):
    return [(0, sequence.cache.state), *plan(self, sequence, count)[1:]]


def one_state_for_all(self, sequence, count):
    state = range(self.pool.num_blocks - self.spec.state_blocks, self.pool.num_blocks)
    return [(0, state), (count, state)]


FAULTS = {
    "no window": (
        "gemma3_text",
        changing(AttentionOp, params=lambda op: op.params._replace(window=None)),
    ),
    "no soft cap": (
        "gemma2",
        changing(AttentionOp, params=lambda op: op.params._replace(cap=None)),
    ),
    "no sinks": ("gpt_oss", changing(AttentionOp, sinks=lambda _: None)),
    "no experts' biases": ("gpt_oss", changing(ExpertLinearOp, bias=lambda _: None)),
    "another layer's keys": (
        "gemma4_text",
        replacing(cache_layout, "_find_owners", one_cache_for_each_size),
    ),
    "no per-layer embeddings": (
        "gemma4_text",
        replacing(
            vocabulary.TokenTable, "forward", lambda self, x: torch.zeros_like(self._table[x])
        ),
    ),
    "no logit multiplier": (
        "granite",
        replacing(vocabulary.LMHead, "learn_transform", lambda *_: None),
    ),
    "a small logit multiplier": (
        "cohere2",
        replacing(vocabulary.LMHead, "learn_transform", lambda *_: None),
    ),
    "no latent LoRA": (
        "deepseek_v3",
        replacing(attention.LatentProjection, "add_update", lambda *_: None),
    ),
    "no experts' LoRA": (
        "qwen3_moe",
        replacing(experts.ExpertProjections, "add_update", lambda *_: None),
    ),
    "a router that is not found": ("glm4_moe", replacing(swap, "Router", lambda *_: None)),
    "a convolution backwards": (
        "lfm2",
        changing(ConvolutionOp, weight=lambda op: op.weight.flip(0)),
    ),
    "no convolution state": ("lfm2", replacing(swap, "replace_mixer_functions", lambda *_: None)),
    "no delta rule": ("qwen3_5_text", changing(RecurrenceOp, is_delta_rule=lambda _: False)),
    "a state that sequences share": (
        "nemotron_h",
        replacing(kv_cache.KVCacheManager, "plan_states", one_state_for_all),
    ),
    "a prefix without its state": (
        "qwen3_5_text",
        replacing(kv_cache.KVCacheManager, "plan_states", states_without_snapshots),
    ),
}


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in FAULTS.values()}))
def test_a_family_passes_at_its_real_sizes(model_type, tmp_path):
    check_model(config_of(model_type), passes=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch, tmp_path):
    model_type, plant = FAULTS[fault]
    plant(monkeypatch)
    with pytest.raises(ConfigurationError, match="failed its check"):
        check_model(config_of(model_type), passes=tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_argument_that_attention_does_not_apply_is_named(monkeypatch):
    def forward(self, *arguments, forward=modeling_llama.LlamaAttention.forward, **options):
        return forward(self, *arguments, **options, position_bias_of_2028=torch.zeros(1))

    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", forward)
    with pytest.raises(ConfigurationError, match="the argument 'position_bias_of_2028'"):
        check_model(config_of("llama"))


def test_rotary_angles_may_be_complex_numbers():
    check_model(AutoConfig.for_model("deepseek_v2", num_experts_per_tok=6))


@pytest.mark.parametrize("method", ["__init__", "run"])
def test_any_error_in_the_engine_is_a_refusal(monkeypatch, method):
    monkeypatch.setattr(Replayer, method, Mock(side_effect=IndexError("planted")))
    with pytest.raises(ConfigurationError, match=r"failed its check.*planted"):
        check_model(config_of("llama"))


def test_a_model_that_cannot_be_made_small_is_refused():
    with pytest.raises(UncheckableError, match="no small form"):
        check_model(AutoConfig.for_model("llama", head_dim=2**20))


def test_a_pass_is_remembered_for_that_configuration_alone(monkeypatch, tmp_path):
    check_model(config_of("llama"), passes=tmp_path)
    monkeypatch.setattr(model_check, "find_fault", lambda *_, **__: "planted")
    check_model(config_of("llama"), passes=tmp_path)
    with pytest.raises(ConfigurationError, match="planted"):
        check_model(AutoConfig.for_model("llama", hidden_act="gelu"), passes=tmp_path)


def test_a_mask_beyond_the_miniatures_vocabulary_is_found_in_the_whole_model(monkeypatch):
    def forward(self, forward=modeling_llama.LlamaForCausalLM.forward, **inputs):
        output = forward(self, **inputs)
        output.logits[..., 1000:] = -torch.inf
        return output

    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", forward)
    config = AutoConfig.for_model("llama", num_hidden_layers=1)
    check_model(config)
    with pytest.raises(ConfigurationError, match="masks or shifts"):
        plan_cache(config, model_check.SETTINGS)

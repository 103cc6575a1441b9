"""Adapters made by PEFT itself, with every trainable parameter moved as training would move it."""

import json
import re

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from tests.deployments.intake.answers import copy_of_base
from tests.models import VOCAB_SIZE, make_family_base

WEIGHTS = "adapter_model.safetensors"
PADDED_SIZE = VOCAB_SIZE + 16
OVERRIDES = {
    "llama": {"attention_bias": True},
    "gemma": {"vocab_size": PADDED_SIZE},
    "qwen3_moe": {"moe_intermediate_size": 64},
}


def make_base(folder, family):
    if family != "phi3, split":
        return make_family_base(folder, family, **OVERRIDES.get(family, {}))
    # Phi-3's weights in a Llama, much as Unsloth mirrors them.
    fused = load_file(make_family_base(folder, "phi3") / "model.safetensors")
    split = {}
    for key, tensor in fused.items():
        if "qkv_proj" in key:
            parts = zip(["q_proj", "k_proj", "v_proj"], tensor.split([128, 64, 64]), strict=True)
            split |= {key.replace("qkv_proj", name): part.clone() for name, part in parts}
        elif "gate_up_proj" in key:
            parts = zip(["gate_proj", "up_proj"], tensor.chunk(2), strict=True)
            split |= {key.replace("gate_up_proj", name): part.clone() for name, part in parts}
        else:
            split[key] = tensor.clone()
    make_family_base(folder, "llama", rms_norm_eps=1e-5)
    save_file(split, folder / "model.safetensors")
    return folder


def train(base, folder, before=None, after=None, save=None, **settings):
    """Returns the model that was saved. `before` and `after` get it around PEFT's wrapping."""
    model = copy_of_base(base)
    torch.manual_seed(0)
    defaults = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    config = LoraConfig(**defaults | settings)
    if before:
        before(model, config)
    model = get_peft_model(model, config).eval()
    if after:
        after(model, folder)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    (save or type(model).save_pretrained)(model, folder)
    return model


def resize(size):
    return lambda model, _: model.resize_token_embeddings(size, mean_resizing=False)


def change_config(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def change_tensors(folder, change):
    changed = change(load_file(folder / WEIGHTS))
    save_file({key: t.contiguous().clone() for key, t in changed.items()}, folder / WEIGHTS)


def drop_tensors(folder, pattern):
    change_tensors(folder, lambda old: {k: t for k, t in old.items() if not re.search(pattern, k)})


def save_state_dict(model, folder):
    """As a hand-written loop does: the whole model, with the adapter's name in its keys."""
    model.peft_config["default"].save_pretrained(folder)
    save_file({key: t.clone() for key, t in model.state_dict().items()}, folder / WEIGHTS)

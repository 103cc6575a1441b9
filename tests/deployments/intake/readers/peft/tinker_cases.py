"""Tinker's downloads, each with a model whose weights have had B A added by hand."""

import json

import torch
from safetensors.torch import save_file

from lorafleet_store.records import Feature
from tests.deployments.intake.answers import copy_of_base
from tests.deployments.intake.readers.peft.cases import Case, without
from tests.deployments.intake.readers.peft.training import WEIGHTS

RANK, ALPHA = 4, 12
CONFIG = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": "all-linear"}
# The factor that faces the hidden state: A on the way into the experts, and B on the way out.
AS_TINKER_SHARES = {"w1": "A", "w3": "A", "w2": "B"}


def weights_by_tinkers_name(model):
    """Views of the model's own weights, as [..., outputs, inputs]."""
    is_gpt_oss = model.config.model_type == "gpt_oss"
    is_nemotron = model.config.model_type == "nemotron_h"
    found = {}
    for path, weight in model.model.named_parameters():
        parent, _, name = path.removesuffix(".weight").rpartition(".")
        if name == "gate_up_proj":
            halves = (weight.mT[:, 0::2], weight.mT[:, 1::2]) if is_gpt_oss else weight.chunk(2, 1)
            found[f"{parent}.w1"], found[f"{parent}.w3"] = halves
        elif parent.endswith(".experts") and name == "down_proj":
            found[f"{parent}.w2"] = weight.mT if is_gpt_oss else weight
        elif parent.endswith(".experts") and name == "up_proj":
            found[f"{parent}.w1"] = weight
        elif name == "in_proj" and is_nemotron:
            parts = weight.split(model.model.get_submodule(parent).intermediate_size)
            found[f"{parent}.gate_proj"], found[f"{parent}.x_proj"] = parts[:2]
        elif name == "in_proj_qkv":
            layer = model.model.get_submodule(parent)
            parts = weight.split([layer.key_dim, layer.key_dim, layer.value_dim])
            found |= {f"{parent}.in_proj_{x}": part for x, part in zip("qkv", parts, strict=True)}
        elif "_proj" in name and weight.ndim == 2 and not name.endswith("_bias"):
            parent = parent.replace("self_attn", "attn") if is_gpt_oss else parent
            found[f"{parent}.{name}"] = weight
    return found


def download(shared=AS_TINKER_SHARES, head="unembed_tokens"):
    @torch.no_grad()
    def make(base, folder):
        model, tensors = copy_of_base(base), {}
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # if it was tied
        torch.manual_seed(0)
        for path, weight in (weights_by_tinkers_name(model) | {head: model.lm_head.weight}).items():
            *experts, outputs, inputs = weight.shape
            pair = {
                "A": 0.1 * torch.randn(*experts, RANK, inputs),
                "B": 0.05 * torch.randn(*experts, outputs, RANK),
            }
            if factor := shared.get(path.rpartition(".")[2]):
                pair[factor] = pair[factor][:1]
            weight += ALPHA / RANK * pair["B"] @ pair["A"]
            tensors |= {f"base_model.model.model.{path}.lora_{x}.weight": pair[x] for x in pair}
        for key in [key for key in tensors if ".w1." in key]:  # empty where there is no third
            tensors.setdefault(key.replace(".w1.", ".w3."), torch.empty(0))
        folder.mkdir(parents=True)
        save_file(tensors, folder / WEIGHTS)
        (folder / "adapter_config.json").write_text(json.dumps(CONFIG))
        return model

    return make


ON_BOTH = {Feature.EXPERTS, Feature.HEAD}
TINKER_TIED = {
    "Tinker": Case(download(), without("unembed_tokens"), {Feature.HEAD}),
    "Tinker, exported": Case(
        download(head="embed_tokens"), without("embed_tokens"), {Feature.HEAD}
    ),
}
TINKER_EXPERTS = {
    "Tinker": Case(download(), without("w3"), ON_BOTH),
    "Tinker, with nothing shared": Case(download(shared={}), without("w2"), ON_BOTH),
}

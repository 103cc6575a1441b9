"""Adapters of each kind that PEFT can save for a mixture of experts."""

from functools import partial

import torch
from safetensors.torch import load_file

from lorafleet_store.records import Feature
from tests.deployments.intake.readers.peft.cases import Case, peft, without
from tests.deployments.intake.readers.peft.training import (
    WEIGHTS,
    change_config,
    change_tensors,
    save_state_dict,
    train,
)
from tests.models import load_base, load_peft

EXPERTS = ["experts.down_proj", "experts.gate_up_proj"]  # not in the module's order


def as_before_0_19(model, _):
    """PEFT then took every stack to be transposed."""
    for layer in model.model.layers:
        layer.mlp.experts.is_transposed = True


def save_as_0_18(model, folder):
    for layer in model.base_model.model.model.layers:
        layer.mlp.experts.get_base_layer().is_transposed = False
    model.save_pretrained(folder)
    change_config(folder, peft_version="0.18.1")


def save_grouped(has_axis=False, **marks):
    """As Unsloth's kernels ran: each expert's columns of B side by side."""

    def save(model, folder):
        model.save_pretrained(folder)
        change_config(folder, **marks)
        count = model.config.num_local_experts

        def regrouped(b):
            join = torch.stack if has_axis else torch.cat
            return join([b[:, expert::count] for expert in range(count)], dim=1)

        change_tensors(
            folder, lambda old: {k: regrouped(t) if "lora_B" in k else t for k, t in old.items()}
        )

    return save


def one_by_one(block, gate, up, down):
    """What transformers 4 gave PEFT to adapt. PEFT converts such a file when it loads it."""

    def make(base, folder):
        train(base, folder, target_modules=["q_proj"])
        change_config(folder, target_modules=["q_proj", "gate", gate, up, down])
        count, hidden, inner = load_base(base).model.layers[0].mlp.experts.down_proj.shape
        sizes = {"gate": (count, hidden)}
        for expert in range(count):
            sizes[f"experts.{expert}.{down}"] = (hidden, inner)
            sizes |= {f"experts.{expert}.{name}": (inner, hidden) for name in (gate, up)}
        tensors = load_file(folder / WEIGHTS)
        for layer in range(2):
            for name, (outputs, inputs) in sizes.items():
                path = f"base_model.model.model.layers.{layer}.{block}.{name}"
                tensors[f"{path}.lora_A.weight"] = 0.1 * torch.randn(4, inputs)
                tensors[f"{path}.lora_B.weight"] = 0.05 * torch.randn(outputs, 4)
        change_tensors(folder, lambda _: tensors)
        return load_peft(base, folder)

    return make


stacked = partial(peft, target_modules=[], target_parameters=EXPERTS)
ON_EXPERTS = {Feature.EXPERTS}
MIXTRAL = {
    "both stacks and the router": Case(
        stacked(
            target_parameters=[*EXPERTS, "gate.weight"],
            rank_pattern={"gate_up_proj": 3},
            alpha_pattern={"gate.weight": 30},
        ),
        without(alpha_pattern={}),
        ON_EXPERTS,
    ),
    "the inner stack alone": Case(
        stacked(target_parameters=["gate_up_proj"]), without(r"\.1\."), ON_EXPERTS
    ),
    "Unsloth, marked": Case(
        stacked(save=save_grouped(lora_B_layout="grouped_by_expert")),
        without(lora_B_layout="rank_major"),
        ON_EXPERTS,
    ),
    "Unsloth, marked in auto_mapping": Case(
        stacked(save=save_grouped(auto_mapping={"lora_B_layout": "grouped_by_expert"})),
        without(auto_mapping={"lora_B_layout": "rank_major", "unsloth_fixed": True}),
        ON_EXPERTS,
    ),
    "Unsloth, with an axis for the experts": Case(
        stacked(save=save_grouped(has_axis=True, lora_B_layout="grouped_by_expert")),
        without(r"\.1\."),
        ON_EXPERTS,
    ),
    "Unsloth, unmarked": Case(
        stacked(save=save_grouped(auto_mapping={"unsloth_fixed": True})),
        without(auto_mapping=None),
        ON_EXPERTS,
    ),
    "one by one": Case(one_by_one("block_sparse_moe", "w1", "w3", "w2"), without("w3"), ON_EXPERTS),
    "a raw state_dict": Case(stacked(save=save_state_dict), without(r"\.1\..*lora"), ON_EXPERTS),
}
# Here gate_up_proj is square, and down_proj is not.
QWEN3_MOE = {
    "both stacks": Case(stacked(), without(peft_version="0.18.0"), ON_EXPERTS),
    "PEFT 0.18": Case(
        stacked(before=as_before_0_19, save=save_as_0_18),
        without(peft_version="0.19.0"),
        ON_EXPERTS,
    ),
    "one by one": Case(
        one_by_one("mlp", "gate_proj", "up_proj", "down_proj"), without("up_proj"), ON_EXPERTS
    ),
}

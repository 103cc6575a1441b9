"""Puts the stand-ins into a transformers model."""

from typing import Any

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lorafleet_deployments.engines.builtin.layers.experts import Experts, Router
from lorafleet_deployments.engines.builtin.layers.layer import Context
from lorafleet_deployments.engines.builtin.layers.linear import Linear
from lorafleet_deployments.engines.builtin.layers.norms import Norm, is_norm
from lorafleet_deployments.engines.builtin.layers.vocabulary import Embedding, Head


def swap_layers(model: Any, context: Context) -> None:
    """Only in the text decoder, which ends up on the kernels' device."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    packed_head = context.kernels.pack_weight(head.weight)
    is_tied = embedding.weight is head.weight
    packed_table = packed_head if is_tied else context.kernels.pack_weight(embedding.weight)
    cap = getattr(model.config, "final_logit_softcapping", None)
    model.set_input_embeddings(Embedding(embedding, packed_table, context))
    model.set_output_embeddings(Head(head, packed_head, cap, context))
    _swap_children(model.get_decoder(), context)
    model.get_decoder().to(context.kernels.device)


def _swap_children(parent: nn.Module, context: Context) -> None:
    for name, child in list(parent.named_children()):
        if stand_in := _stand_in(name, child, context):
            setattr(parent, name, stand_in)
        else:
            _swap_children(child, context)


def _stand_in(name: str, module: Any, context: Context) -> nn.Module | None:
    if isinstance(module, nn.Linear):
        return Linear(module.weight, module.bias, context)
    if isinstance(module, Conv1D):
        return Linear(module.weight.T, module.bias, context)
    if isinstance(module, nn.Embedding):  # of positions
        return module.to(context.kernels.dtype)
    if isinstance(module, NewGELUActivation):  # the same function, in one operation
        return nn.GELU(approximate="tanh")
    if is_norm(module):
        return Norm(module, context)
    if type(module).__name__.endswith("TopKRouter"):
        return Router(module, context)
    if name == "experts":
        return Experts(module, context)
    return None

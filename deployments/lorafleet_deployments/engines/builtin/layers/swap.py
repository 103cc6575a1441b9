"""Puts our layers in a transformers model, and traces it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels
from lorafleet_deployments.engines.builtin.layers.attention import PAGED_ATTENTION, LatentProjection
from lorafleet_deployments.engines.builtin.layers.base import (
    AdaptableLayer,
    LayerContext,
    Quantization,
)
from lorafleet_deployments.engines.builtin.layers.experts import Experts, Router
from lorafleet_deployments.engines.builtin.layers.linear import Linear
from lorafleet_deployments.engines.builtin.layers.mixers import replace_mixer_functions
from lorafleet_deployments.engines.builtin.layers.norm import Norm, find_form
from lorafleet_deployments.engines.builtin.layers.vocabulary import Embedding, LMHead, TokenTable
from lorafleet_deployments.engines.builtin.quantized_tensor import QuantizedTensor, widen
from lorafleet_deployments.engines.builtin.support import summarize_error, unsupported
from lorafleet_deployments.engines.builtin.tracing import Call, Trace, Tracer


@dataclass(frozen=True)
class TracedModel:
    """All that the engine keeps of a model."""

    trace: Trace
    head: LMHead
    layers: dict[str, AdaptableLayer]  # by path
    num_modules: int
    takes_added_tokens: bool


@torch.no_grad()  # under inference mode, torch would not break its composite operations down
def trace_model(
    model: Any, kernels: AnyKernels, quantization: Quantization | None = None
) -> TracedModel:
    """Swap our layers into a model's text decoder and head, and record one token. Spoils it."""
    context, stored = LayerContext(kernels, quantization), model.dtype
    try:
        decoder, head = model.get_decoder(), _swap_vocabulary(model, context)
        _swap_children(decoder, context)
        _prepare_rest(decoder, stored, context)
        inputs = {"input_ids": context.tracer.ids, "position_ids": context.tracer.positions}
        with context.tracer:
            output = decoder(**inputs, use_cache=False)
        trace = context.tracer.finish(output[0])
        decoder.forward = lambda *_, **__: output
        head.learn_transform(lambda: model(**inputs, use_cache=False).logits)
    except (ConfigurationError, torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # a model's code raises anything at layers that it does not expect
        cause = summarize_error(error)
        raise unsupported(f"this model's code, which fails on its layers ({cause})") from error
    modules = dict(model.named_modules())
    layers = {p: m for p, m in modules.items() if isinstance(m, AdaptableLayer) and m.shape}
    has_tables = any(isinstance(module, TokenTable) for module in modules.values())
    return TracedModel(trace, head, layers, context.num_modules, not has_tables)


def _swap_vocabulary(model: Any, context: LayerContext) -> LMHead:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    packed_head = context.load_table(head.weight)
    is_tied = embedding.weight is head.weight
    packed_table = packed_head if is_tied else context.load_table(embedding.weight)
    model.set_input_embeddings(Embedding(embedding, packed_table, context))
    model.set_output_embeddings(ours := LMHead(head, packed_head, context))
    return ours


def _swap_children(parent: Any, context: LayerContext) -> None:
    for name, child in list(parent.named_children()):
        if isinstance(child, AdaptableLayer):
            continue
        if name == "kv_b_proj" and hasattr(parent, "expand_kv") and child.bias is None:
            parent.kv_b_proj = LatentProjection(parent, context)
        elif replacement := _replacement_for(child, context):
            setattr(parent, name, replacement)
        else:
            _swap_children(child, context)


def _replacement_for(module: Any, context: LayerContext) -> nn.Module | None:
    name, weight = type(module).__name__, getattr(module, "weight", None)
    if name.endswith("Router") and isinstance(weight, Tensor):
        return Router(module, context)
    if isinstance(module, nn.Linear):
        return Linear(module.weight, module.bias, context)
    if isinstance(module, Conv1D):
        return Linear(module.weight.T, module.bias, context)
    if isinstance(module, nn.Embedding) and hasattr(module, "scalar_embed_scale"):
        return TokenTable(module, context)
    if isinstance(module, NewGELUActivation):  # the same function, in one operation
        return nn.GELU(approximate="tanh")
    if "Norm" in name and (form := find_form(module)):
        return Norm(module, form, context)
    if hasattr(module, "_apply_gate") and not getattr(module, "has_post_expert_norm", True):
        return Experts(module, context)
    return None


def _prepare_rest(decoder: Any, stored: torch.dtype, context: LayerContext) -> None:
    """Make the modules that stay transformers' own ready to be traced, on the device."""
    kernels = context.kernels
    for module in decoder.modules():
        module.layer_context = context  # for `paged_attention`, which is given only its module
        if hasattr(module, "config"):
            module.config._attn_implementation = PAGED_ATTENTION
        replace_mixer_functions(module, context)
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.forward = partial(_record_rotary, context.tracer, module.forward)
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, QuantizedTensor):  # only our own layers can multiply by it
                setattr(module, name, nn.Parameter(widen(weight).to(kernels.dtype), False))
        # Not the frequencies and other buffers that are computed in float32, whatever is stored.
        for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
            is_narrowed = tensor.dtype == stored and (
                stored != torch.float32 or isinstance(tensor, nn.Parameter)
            )
            tensor.data = tensor.data.to(kernels.device, kernels.dtype if is_narrowed else None)


def _record_rotary(tracer: Tracer, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Record a rotary embedding as one call, since some kinds branch on the positions."""
    leaves, structure = tree_flatten((args, kwargs))
    inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    with tracer.paused():
        result = forward(*args, **kwargs)
        outputs = [each.clone() for each in tree_leaves(result)]

    def run(_: Any, *rows: Tensor) -> None:
        # Hidden states are [1, tokens, size], and positions are [..., tokens].
        given = (
            x.movedim(0, -1)[..., 0, :] if not x.is_floating_point() else x[None, :, 0, 0]
            for x in rows
        )
        filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        new_args, new_kwargs = tree_unflatten(filled, structure)
        for y, values in zip(
            rows[len(inputs) :], tree_leaves(forward(*new_args, **new_kwargs)), strict=True
        ):
            y.copy_(values.reshape(y.shape))

    tracer.declare(*outputs)
    tracer.record(Call(run, [x[None] for x in (*inputs, *outputs)]))
    return outputs[0] if isinstance(result, Tensor) else tuple(outputs)

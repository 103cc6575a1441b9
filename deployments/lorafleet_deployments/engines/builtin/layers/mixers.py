"""Convolutions and linear attention, which keep a state for each sequence.

transformers writes these as functions that are meant to be replaced by kernels. A module whose code
calls one gets a copy of that code which calls ours, under the same name and signature.
"""

import inspect
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from lorafleet_deployments.engines.builtin.kernels.interface import (
    ConvolutionOp,
    NormOp,
    RecurrenceOp,
)
from lorafleet_deployments.engines.builtin.layers.base import LayerContext, as_row

L2_EPSILON = 1e-6


def replace_mixer_functions(module: nn.Module, context: LayerContext) -> None:
    """Make a module's `forward` call our functions, if it calls any of theirs."""
    forward = inspect.unwrap(type(module).forward)
    if names := REPLACEMENTS.keys() & set(forward.__code__.co_names):
        scope = forward.__globals__ | {name: partial(REPLACEMENTS[name], context) for name in names}
        copy = FunctionType(
            forward.__code__, scope, None, forward.__defaults__, forward.__closure__
        )
        copy.__kwdefaults__ = forward.__kwdefaults__
        module.forward = MethodType(copy, module)


def _convolve(
    context: LayerContext, conv1d: Any, x: Tensor, *_: Any, activation: str | None = None, **__: Any
) -> Tensor:
    """x is [1, channels, 1]."""
    row, y = as_row(x, -1), context.tracer.new(1, x.shape[1])
    bias = None if conv1d.bias is None else context.load_vector(conv1d.bias)
    context.tracer.record(ConvolutionOp(row, y, context.load_vector(conv1d.weight[:, 0].T), bias))
    return (ACT2FN[activation](y) if activation else y).view(x.shape)


def _gated_delta_rule(
    context: LayerContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """The tensors are [1, 1, heads, ...], and g is the logarithm of the decay."""
    scale = query.shape[-1] ** -0.5
    if use_qk_l2norm_in_kernel:
        query, key = _to_length(context, query, scale), _to_length(context, key, 1)
    else:
        query = query * scale
    return _recur(context, query, key, value, g, beta, is_delta_rule=True), None


def _mamba2_scan(
    context: LayerContext,
    mixer: Any,
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    """The tensors are [1, 1, ...], with their heads or groups end to end."""
    dt = nn.functional.softplus(dt.float() + mixer.dt_bias).clamp(*mixer.time_step_limit)
    x = x.view(1, 1, mixer.num_heads, -1)
    c, b = (each.view(1, 1, mixer.n_groups, -1) for each in (c, b))
    y = _recur(context, c, b, x, dt * -mixer.A_log.float().exp(), dt, is_delta_rule=False)
    return y.add(x * mixer.D[:, None]).flatten(2)


def _to_length(context: LayerContext, x: Tensor, length: float) -> Tensor:
    """Scale each head to that length, which is an RMS norm."""
    row, size = as_row(x, -1, x.shape[-1]), x.shape[-1]
    y = context.tracer.new(*row.shape, dtype=torch.float32)
    weight = torch.full([size], length * size**-0.5, device=x.device)
    context.tracer.record(NormOp(row, y, weight, None, L2_EPSILON / size))
    return y


def _recur(context: LayerContext, *tensors: Tensor, is_delta_rule: bool) -> Tensor:
    query, key, value = (as_row(x, -1).view(1, -1, x.shape[-1]) for x in tensors[:3])
    log_decay, beta = (as_row(x, value.shape[1]) for x in tensors[3:])
    y = context.tracer.new(*value.shape)
    context.tracer.record(RecurrenceOp(query, key, value, log_decay, beta, y, is_delta_rule))
    return y[None]


REPLACEMENTS: dict[str, Any] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
}

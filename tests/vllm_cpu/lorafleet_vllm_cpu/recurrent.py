"""Convolutions, Mamba 2 and the gated delta rule, a token at a time over vLLM's state caches."""

import torch
from torch.nn.functional import silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention


def convolve_next(x, states, weight, bias, activation, places, *_):
    places = places.flatten()
    window = torch.cat([states[places], x.reshape(*x.shape[:2], 1)], dim=-1)
    states[places] = window[..., 1:]
    y = (window * weight).sum(-1) + (0 if bias is None else bias)
    return (silu(y) if activation else y).view(x.shape)


def _mamba_step(state, x, dt, a, b, c, d):
    """`state` is [heads, width, size], and `b` and `c` have a row for each group of heads."""
    b, c = (each.repeat_interleave(len(state) // len(each), 0)[:, None] for each in (b, c))
    state.mul_((dt * a).exp()[:, None, None]).add_((dt[:, None] * x)[..., None] * b)
    return (state * c).sum(-1) + d.view(len(x), -1) * x


def mamba_scan(out, states, x, dt, a, b, c, d, z, starts):
    assert z is None
    for state, start, end in zip(states, starts, starts[1:], strict=False):
        for t in range(start, end):
            out[t] = _mamba_step(state, x[t], dt[t], a, b[t], c[t], d)


def mamba_next(states, x, dt, a, b, c, d, z, dt_bias, _softplus, sources, targets, _null, out, *_):
    assert z is None
    targets = sources if targets is None else targets
    for t, (source, target) in enumerate(zip(sources.flatten(), targets.flatten(), strict=True)):
        state, step = states[source].clone(), softplus(dt[t] + dt_bias)[:, 0]
        out[t] = _mamba_step(state, x[t], step, a[:, 0, 0], b[t], c[t], d)
        states[target] = state


def delta_gates(A_log, a, b, dt_bias):  # noqa: N803
    return -A_log.exp() * softplus(a + dt_bias), b.sigmoid()


def delta_scan(query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **_):
    """The states are [place, head, key feature, value feature]."""
    q, k = (
        (x * (x.square().sum(-1, True) + 1e-6).rsqrt()).repeat_interleave(
            g.shape[1] // x.shape[1], 1
        )
        for x in (query[0], key[0])
    )
    out = torch.empty_like(value)
    for place, start, end in zip(initial_state_indices, cu_seqlens, cu_seqlens[1:], strict=False):
        state = initial_state[int(place)]
        for t in range(start, end):
            state *= g[t].exp()[:, None, None]
            error = value[0, t] - torch.einsum("hk,hkv->hv", k[t], state)
            state += torch.einsum("hk,h,hv->hkv", k[t], beta[t], error)
            out[0, t] = torch.einsum("hk,hkv->hv", q[t], state) * q.shape[-1] ** -0.5
    return out, None


def delta_next(A_log, dt_bias, q, k, v, a, b, initial_state_source, **others):  # noqa: N803
    out, _ = delta_scan(q, k, v, *delta_gates(A_log, a, b, dt_bias), initial_state_source, **others)
    return out.transpose(0, 1)


def delta_layer(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: gdn_attention.LayerNameType,
) -> None:
    """vLLM's own entry takes only bfloat16, for the sake of its kernels. torch reads the types."""
    context, name = get_forward_context(), gdn_attention._resolve_layer_name(layer_name)
    if context.attn_metadata is not None:
        layer, metadata = context.no_compile_layers[name], context.attn_metadata[name]
        gdn_attention._cpu_gdn_attention_nonspec(layer, metadata, mixed_qkv, b, a, core_attn_out)


REPLACEMENTS = {
    "causal_conv1d_update_cpu_vec": convolve_next,
    "mamba_chunk_scan_fwd_cpu": mamba_scan,
    "selective_state_update_cpu": mamba_next,
    "fused_gdn_gating_cpu": delta_gates,
    "chunk_gated_delta_rule_cpu": delta_scan,
    "fused_sigmoid_gating_delta_rule_update_cpu": delta_next,
}

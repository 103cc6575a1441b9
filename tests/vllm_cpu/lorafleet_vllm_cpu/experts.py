"""A mixture of experts in plain torch, with the factors that vLLM's LoRA layer holds for it."""

import torch
from torch.nn.functional import gelu, linear, silu
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin


class Experts(LoRAExpertsMixin, CPUUnquantizedExperts):
    def process_weights_after_loading(self, layer):
        """The weights stay as they are."""

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **others):
        assert not others["apply_router_weight_on_input"]
        if others["expert_map"] is not None:
            topk_ids = others["expert_map"][topk_ids]  # -1 for another rank's
        output.zero_()
        for expert in range(len(w1)):
            rows, choices = (topk_ids == expert).nonzero(as_tuple=True)
            x = hidden_states[rows]
            bias1, bias2 = (b if b is None else b[expert] for b in (self.w1_bias, self.w2_bias))
            inner = linear(x, w1[expert], bias1)
            if activation == MoEActivation.SWIGLUOAI:  # its weights alternate, and its slots do not
                inner = torch.cat([inner[:, 0::2], inner[:, 1::2]], dim=1)
            x = _activate(activation, inner + self._update("w13", x, rows, expert))
            y = linear(x, w2[expert], bias2) + self._update("w2", x, rows, expert)
            output.index_add_(0, rows, y * topk_weights[rows, choices, None].to(y.dtype))

    def _update(self, name, x, rows, expert):
        if (lora := self._lora_context) is None:
            return 0
        slots = lora.punica_wrapper.token_lora_indices[rows]
        is_on = (slots >= 0) & (lora.adapter_enabled[slots] == 1)
        factors = (getattr(lora, f"{name}_lora_{factor}_stacked") for factor in "ab")
        parts = [
            torch.einsum("ti,tri,tor->to", x, a[slots, expert], b[slots, expert])
            for a, b in zip(*factors, strict=True)
        ]
        return torch.cat(parts, dim=1).where(is_on[:, None], 0)


def _activate(activation, inner):
    if activation == MoEActivation.RELU2_NO_MUL:
        return inner.relu().square()
    gate, up = inner.chunk(2, dim=1)
    if activation == MoEActivation.SWIGLUOAI:
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    if activation == MoEActivation.GELU_TANH:
        return gelu(gate, approximate="tanh") * up
    assert activation == MoEActivation.SILU
    return silu(gate) * up

"""A mixture of experts in plain torch, with the factors that vLLM's LoRA layer holds for it."""

import torch
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin


class Experts(LoRAExpertsMixin, CPUUnquantizedExperts):
    def process_weights_after_loading(self, layer):
        """The weights stay as they are."""

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **others):
        assert activation == MoEActivation.SILU
        assert self.w1_bias is None
        assert not others["apply_router_weight_on_input"]
        if others["expert_map"] is not None:
            topk_ids = others["expert_map"][topk_ids]  # -1 for another rank's
        output.zero_()
        for expert in range(len(w1)):
            rows, choices = (topk_ids == expert).nonzero(as_tuple=True)
            x = hidden_states[rows]
            gate, up = (x @ w1[expert].T + self._update("w13", x, rows, expert)).chunk(2, dim=1)
            x = torch.nn.functional.silu(gate) * up
            y = x @ w2[expert].T + self._update("w2", x, rows, expert)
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

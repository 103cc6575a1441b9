"""A mixture of experts. The model's own code chooses the experts and applies the activation."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.kernels.interface import ExpertLinearOp, LoraWeights
from lorafleet_deployments.engines.builtin.layers.base import (
    AdaptableLayer,
    LayerContext,
    as_row,
    lora_weights,
)
from lorafleet_deployments.engines.builtin.layers.linear import Linear
from lorafleet_deployments.engines.builtin.lora_batch import AdapterBuilder, LoraBatch
from lorafleet_deployments.engines.builtin.tracing import Call
from lorafleet_store.tensors.module_update import ModuleUpdate


class ExpertProjections(AdaptableLayer):
    """The same projection of every expert. Each expert's LoRA has an index of its own."""

    kind = "experts"

    def __init__(self, weights: Tensor, bias: Tensor | None, context: LayerContext) -> None:
        """`weights` is [experts, out, in]."""
        super().__init__()
        self.shape = weights.shape
        self._bias = None if bias is None else context.load_vector(bias)
        self._index = context.next_index(len(weights))
        self._packed = context.load_weight(weights, self._index)
        self._context = context

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        stacked = lora_weights(update)
        lora = [
            LoraWeights(*(None if part is None else part[expert] for part in stacked))
            for expert in range(self.shape[0])
        ]
        weights = None if update.replacement is None else torch.from_numpy(update.replacement)
        self.add_weights(lora, weights, builder)

    def add_weights(
        self, lora: list[LoraWeights], replacement: Tensor | None, builder: AdapterBuilder
    ) -> None:
        builder.lora.update(enumerate(lora, self._index))
        builder.has_expert_lora = True
        if replacement is not None:
            builder.overrides[self._index] = self._context.kernels.pack_experts(replacement)

    def forward(self, x: Tensor, expert_ids: Tensor) -> Tensor:
        """Multiply [1, choices, in], each choice by its own expert."""
        tracer, (_, width, depth) = self._context.tracer, self.shape
        x, expert_ids = as_row(x.to(self._context.kernels.dtype), -1, depth), as_row(expert_ids, -1)
        y = tracer.new(*expert_ids.shape, width)
        tracer.record(self._operation(x, expert_ids, y))
        tracer.record(Call(self._apply_overrides, [x, expert_ids, y], layer=self._index))
        return y

    def _operation(self, x: Tensor, expert_ids: Tensor, y: Tensor) -> ExpertLinearOp:
        return ExpertLinearOp(x, expert_ids, y, self._packed, self._index, self._bias)

    def _apply_overrides(self, batch: LoraBatch, *tensors: Tensor) -> None:
        for rows, weights in batch.overrides_of(self._index):
            op = replace(self._operation(*(each[rows] for each in tensors)), weights=weights)
            segments = batch.select(rows).segments
            self._context.kernels.compile([op]).run(range(1), len(op.x), segments, None)


class Experts(nn.Module):
    """Stands in for a module that has transformers' interface for experts."""

    def __init__(self, original: Any, context: LayerContext) -> None:
        super().__init__()
        self._first = "gate_up_proj" if original.has_gate else "up_proj"
        for name in (self._first, "down_proj"):
            weights = getattr(original, name)
            bias = getattr(original, f"{name}_bias") if original.has_bias else None
            weights = weights.mT if original.is_transposed else weights
            self.add_module(name, ExpertProjections(weights, bias, context))
            delattr(original, name)  # its activation is all that is still needed of it
        self._activate = original._apply_gate if original.has_gate else original.act_fn.forward

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        inputs = hidden_states.reshape(1, 1, -1).expand(1, top_k_index.numel(), -1)
        inner = self._activate(self.get_submodule(self._first)(inputs, top_k_index))
        outputs: Tensor = self.get_submodule("down_proj")(inner, top_k_index)
        # Additions in a fixed order, which the kernels do with no return to Python.
        first, *rest = (outputs * top_k_weights.reshape(1, -1, 1)).unbind(1)
        return sum(rest, first).to(hidden_states.dtype).view(hidden_states.shape)


class Router(Linear):
    """A router whose own code multiplies by a bare weight. This layer takes that product over."""

    is_quantizable = False  # it is small, and a slight error changes which experts run

    def __init__(self, original: Any, context: LayerContext) -> None:
        super().__init__(original.weight, None, context)
        self.kind = "linear" if isinstance(original, nn.Linear) else "experts"
        del original.weight
        original.weight = _WeightOf(super().forward, self.weight)
        self.original = original

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.original(*arguments, **options)


class _WeightOf:
    """Stands for a weight. `linear` with it calls a layer, and casting it changes nothing."""

    def __init__(self, multiply: Any, like: Tensor) -> None:
        self.multiply, self.dtype, self.device = multiply, like.dtype, like.device

    def to(self, *_: Any, **__: Any) -> Self:
        return self

    type = float = to

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any, options: Any = None) -> Any:
        if function is not nn.functional.linear:
            return NotImplemented
        x, weight, *rest = arguments
        bias = rest[0] if rest else (options or {}).get("bias")
        y = weight.multiply(x).to(x.dtype)
        return y if bias is None else y + bias

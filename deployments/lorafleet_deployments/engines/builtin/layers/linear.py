"""Linear layers with LoRA."""

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.interface import LinearOp
from lorafleet_deployments.engines.builtin.layers.base import (
    AdaptableLayer,
    LayerContext,
    as_row,
    lora_weights,
)
from lorafleet_deployments.engines.builtin.lora_batch import AdapterBuilder, LoraBatch
from lorafleet_deployments.engines.builtin.tracing import Call
from lorafleet_store.tensors.module_update import ModuleUpdate


class Linear(AdaptableLayer):
    is_quantizable = True

    def __init__(self, weight: Tensor, bias: Tensor | None, context: LayerContext) -> None:
        """`weight` is [out, in]."""
        super().__init__()
        self.kind, self.shape = "linear", weight.shape
        # Models read its dtype and device, to cast their activations to.
        self.weight = context.tracer.new(0)
        self._bias = None if bias is None else context.load_vector(bias)
        self._index = context.next_index()
        self._packed = context.load_weight(weight, self._index if self.is_quantizable else None)
        self._context = context

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        builder.lora[self._index] = lora_weights(update)
        if update.replacement is not None:
            weight = torch.from_numpy(update.replacement)
            builder.overrides[self._index] = self._context.kernels.pack_weight(weight)

    def forward(self, x: Tensor) -> Tensor:
        (width, depth), tracer = self.shape, self._context.tracer
        row, y = as_row(x.to(self.weight.dtype), depth), tracer.new(1, width)
        tracer.record_linear(row, LinearOp(y, self._packed, self._index, self._bias))
        tracer.record(Call(self._apply_overrides, [row, y], layer=self._index))
        return y.view(*x.shape[:-1], width)

    def _apply_overrides(self, batch: LoraBatch, x: Tensor, y: Tensor) -> None:
        """Recompute the rows whose adapters have their own weight."""
        for rows, weight in batch.overrides_of(self._index):
            segments = batch.select(rows).segments
            y[rows] = self._context.kernels.lora_linear(x[rows], weight, self._index, segments)
            if self._bias is not None:
                y[rows] += self._bias

"""Norms: of whole rows, or of each attention head."""

from typing import Any

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.batch import Batch
from lorafleet_deployments.engines.builtin.layers.layer import Context, Parts, Replaceable
from lorafleet_store.formats.update import Update


class Norm(Replaceable):
    def __init__(self, original: Any, context: Context) -> None:
        super().__init__()
        self.kind, self.shape = "norm", original.weight.shape
        self.epsilon = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self._offset = _weight_offset(original)
        self.weight = context.vector(original.weight) + self._offset
        bias = getattr(original, "bias", None)
        self.bias = None if bias is None else context.vector(bias)
        self.is_centred = isinstance(original, nn.LayerNorm)
        self._normalise = _layer_norm if self.is_centred else context.kernels.rms_norm
        self.number = context.new_number()
        self._context = context

    def take(self, update: Update, parts: Parts) -> None:
        weight, bias, vector = self.weight, self.bias, self._context.vector
        if update.replacement is not None:
            weight = vector(torch.from_numpy(update.replacement)) + self._offset
        if update.bias_delta is not None:
            bias = vector(torch.from_numpy(update.bias_delta)) + (0 if bias is None else bias)
        parts.own[self.number] = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        y = self._compute(x, self.weight, self.bias)
        axis = _rows_axis(x, len(self._context.batch.adapters))
        self.amend(x.transpose(1, axis), y.transpose(1, axis), self._context.batch)
        return y

    def amend(self, x: Tensor, y: Tensor, batch: Batch) -> None:
        for rows, own in batch.owners:
            if self.number in own:
                y[:, rows] = self._compute(x[:, rows], *own[self.number])

    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self._normalise(x, weight, self.epsilon)
        return y if bias is None else y.add_(bias)


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or type(module).__name__.endswith("RMSNorm")


def _rows_axis(x: Tensor, num_rows: int) -> int:
    """Some models put the heads first, in a view of the rows' memory."""
    axes = [axis for axis in range(1, x.dim() - 1) if x.shape[axis] == num_rows]
    return max(axes, key=x.stride)


def _layer_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return nn.functional.layer_norm(x.float(), weight.shape, weight, eps=epsilon).to(x.dtype)


def _weight_offset(norm: Any) -> int:
    """1 for a norm that scales by 1 + weight, as Gemma's does. Only its code says so, so ask it."""
    if isinstance(norm, nn.LayerNorm):
        return 0
    zeros = torch.zeros_like(norm.weight)
    return int(torch.func.functional_call(norm, {"weight": zeros}, zeros + 1).any())

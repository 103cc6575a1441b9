"""Linear layers, which are also the pieces of the head, the router and the experts."""

from typing import Any

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.batch import Batch
from lorafleet_deployments.engines.builtin.kernels.interface import Terms
from lorafleet_deployments.engines.builtin.layers.layer import (
    Context,
    Parts,
    Replaceable,
    as_tensor,
)
from lorafleet_store.formats.update import Update


class Linear(Replaceable):
    def __init__(self, weight: Tensor, bias: Tensor | None, context: Context) -> None:
        """`weight` is [out, in]."""
        super().__init__()
        self.kind, self.shape = "linear", weight.shape
        self.weight = context.kernels.pack_weight(weight)
        self.bias = None if bias is None else context.vector(bias)
        self.number = context.new_number()
        self._context = context

    def take(self, update: Update, parts: Parts) -> None:
        parts.terms[self.number] = terms_of(update)
        if update.replacement is not None:
            weight = torch.from_numpy(update.replacement)
            parts.own[self.number] = self._context.kernels.pack_weight(weight)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """`batch` describes the rows of x, where they are not the whole step's."""
        batch = batch or self._context.batch
        y = self._multiply(x, self.weight, batch)
        self.amend(x, y, batch)
        return y

    def amend(self, x: Tensor, y: Tensor, batch: Batch) -> None:
        for rows, own in batch.owners:
            if self.number in own:
                y[..., rows, :] = self._multiply(
                    x[..., rows, :], own[self.number], batch.select(rows)
                )

    def _multiply(self, x: Tensor, weight: Any, batch: Batch) -> Tensor:
        y = self._context.kernels.lora_linear(x, weight, self.number, batch.segments)
        return y if self.bias is None else y.add_(self.bias)


def terms_of(update: Update) -> Terms:
    return Terms(*map(as_tensor, (update.a, update.b, update.gain, update.bias_delta)))

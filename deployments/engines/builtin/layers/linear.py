"""Linear layers, which are also the pieces of the head, the router and the experts."""

import torch
from torch import Tensor

from adapter_store.formats.canonical import Update
from adapter_store.records import Module
from deployments.engines.builtin.batch import Batch
from deployments.engines.builtin.kernels.interface import Terms
from deployments.engines.builtin.layers.layer import Context, Parts, Site, as_tensor


class Linear(Site):
    def __init__(self, weight: Tensor, bias: Tensor | None, context: Context) -> None:
        """`weight` is [out, in]."""
        super().__init__()
        self.module = Module(kind="linear", shape=weight.shape)
        self._weight = context.kernels.pack_weight(weight)
        self._bias = None if bias is None else bias.float().clone()
        self._number = context.new_number()
        self._context = context

    def take(self, update: Update, parts: Parts) -> None:
        parts.terms[self._number] = terms_of(update)
        if update.replacement is not None:
            weight = torch.from_numpy(update.replacement)
            parts.own[self._number] = self._context.kernels.pack_weight(weight)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """`batch` describes the rows of x, where they are not the whole step's."""
        multiply, number = self._context.kernels.lora_linear, self._number
        batch = batch or self._context.batch
        y = multiply(x, self._weight, number, batch.segments)
        for rows, own in batch.owners:
            if number in own:
                segments = batch.select(rows).segments
                y[..., rows, :] = multiply(x[..., rows, :], own[number], number, segments)
        return y if self._bias is None else y.add_(self._bias)


def terms_of(update: Update) -> Terms:
    return Terms(*map(as_tensor, (update.a, update.b, update.gain, update.bias_delta)))

"""Mixtures of experts. The choice of experts stays transformers' own."""

from typing import Any

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.batch import Batch
from lorafleet_deployments.engines.builtin.layers.layer import Context, Parts, Site
from lorafleet_deployments.engines.builtin.layers.linear import Linear
from lorafleet_store.formats.update import Update


class Router(Linear):
    """A router multiplies by its weight and then chooses. Given the identity, it only chooses."""

    def __init__(self, original: Any, context: Context) -> None:
        super().__init__(original.weight, None, context)
        self.kind = "experts"
        original.hidden_dim = len(original.weight)
        identity = torch.eye(original.hidden_dim).to(context.kernels.device, context.kernels.dtype)
        original.weight = nn.Parameter(identity, requires_grad=False)
        self._choose = original.forward

    def forward(self, x: Tensor, batch: Batch | None = None) -> Any:
        return self._choose(super().forward(x, batch))


class Projections(Site):
    """The same projection of every expert. Each is a linear layer with a number of its own."""

    def __init__(self, weights: Tensor, context: Context) -> None:
        super().__init__()
        self.kind, self.shape = "experts", weights.shape
        self.by_expert = [Linear(weight, None, context) for weight in weights]

    def take(self, update: Update, parts: Parts) -> None:
        stacked = {part: values for part, values in vars(update).items() if values is not None}
        for expert, linear in enumerate(self.by_expert):
            linear.take(Update(**{part: values[expert] for part, values in stacked.items()}), parts)


class Experts(nn.Module):
    def __init__(self, original: Any, context: Context) -> None:
        super().__init__()
        self.gate_up_proj = Projections(original.gate_up_proj, context)
        self.down_proj = Projections(original.down_proj, context)
        self._activate = original.act_fn.forward
        self._context = context

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """x is [rows, hidden]. The others are [rows, experts for each token]."""
        y = torch.zeros_like(x)
        for expert in chosen.unique().tolist():  # rising, so a row's sum ignores its neighbours
            rows, places = torch.where(chosen == expert)
            batch = self._context.batch.select(rows.tolist())
            gate, up = self.gate_up_proj.by_expert[expert].forward(x[rows], batch).chunk(2, dim=-1)
            output = self.down_proj.by_expert[expert].forward(self._activate(gate) * up, batch)
            y.index_add_(0, rows, output.mul_(shares[rows, places, None]))
        return y

"""RMS norms and layer norms, with or without a gate.

No configuration says which form a model's norm has, so `find_form` tries each against its code.
"""

from inspect import signature
from itertools import product
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.kernels.interface import NormOp
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.layers.base import AdaptableLayer, LayerContext, as_row
from lorafleet_deployments.engines.builtin.lora_batch import AdapterBuilder, LoraBatch
from lorafleet_deployments.engines.builtin.tracing import Call
from lorafleet_store.tensors.module_update import ModuleUpdate

Gate = Literal["before", "after"]  # where the gate's SiLU multiplies: the input, or the output
PROBE_WIDTH = 8  # for a norm that has no weight, and so takes any width


class NormForm(NamedTuple):
    epsilon: float
    group_size: int | None  # of the values that are normalised together, if not the last dimension
    is_centred: bool
    weight_offset: int  # 1 for a norm that scales by 1 + weight, as Gemma's does
    gate: Gate | None


class Norm(AdaptableLayer):
    """A norm of whole rows, or of each head or group. One without a weight takes no updates."""

    kind = "norm"

    def __init__(self, original: Any, form: NormForm, context: LayerContext) -> None:
        super().__init__()
        weight, bias = _vectors_of(original).get("weight"), _vectors_of(original).get("bias")
        self.shape = () if weight is None else weight.shape
        # Models read its dtype and device, to cast their activations to.
        self.weight = context.tracer.new(0)
        self._scale = (
            None if weight is None else context.load_vector(weight.float() + form.weight_offset)
        )
        self._bias = None if bias is None else context.load_vector(bias)
        self._form, self._index, self._context = form, context.next_index(), context

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        scale, bias = self._scale, self._bias
        if update.replacement is not None:
            scale = torch.from_numpy(update.replacement) + self._form.weight_offset
        if update.bias_delta is not None:
            bias = torch.from_numpy(update.bias_delta) + (0 if bias is None else bias.cpu())
        builder.overrides[self._index] = scale, bias

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        form, tracer = self._form, self._context.tracer
        if gate is not None and form.gate == "before":
            x = x * nn.functional.silu(gate)
        row = as_row(x, -1, form.group_size or x.shape[-1])
        y = tracer.new(*row.shape, dtype=x.dtype)
        scale = torch.ones(row.shape[2], device=x.device) if self._scale is None else self._scale
        tracer.record(_operation(form, row, y, scale, self._bias))
        tracer.record(Call(self._apply_overrides, [row, y], layer=self._index))
        y = y.view(x.shape)
        return nn.functional.silu(gate) * y if gate is not None and form.gate == "after" else y

    def _apply_overrides(self, batch: LoraBatch, x: Tensor, y: Tensor) -> None:
        for rows, vectors in batch.overrides_of(self._index):
            program = self._context.kernels.compile(
                [_operation(self._form, x[rows], y[rows], *vectors)]
            )
            program.run(range(1), rows.stop - rows.start, None, None)


def _operation(form: NormForm, x: Tensor, y: Tensor, scale: Tensor, bias: Tensor | None) -> NormOp:
    shape = (-1,) if scale.numel() == x.shape[2] else x.shape[1:]
    bias = None if bias is None else bias.view(shape)
    return NormOp(x, y, scale.view(shape), bias, form.epsilon, form.is_centred)


def find_form(norm: Any) -> NormForm | None:
    """Return the form that gives what a module does on random values, or None if none does."""
    names = ("eps", "variance_epsilon", "epsilon")
    epsilon = next((getattr(norm, name) for name in names if hasattr(norm, name)), None)
    vectors, num_inputs = _vectors_of(norm), len(signature(norm.forward).parameters)
    if not isinstance(epsilon, float) or len(vectors) < len(norm.state_dict()) or num_inputs > 2:
        return None
    default = getattr(norm, "normalized_shape", (PROBE_WIDTH,))
    shape = vectors["weight"].shape if "weight" in vectors else default
    generator = torch.Generator().manual_seed(0)
    x, gate, weight, bias = torch.randn(4, *shape, generator=generator)
    x = (x + 1) * epsilon**0.5  # so that the place of epsilon matters
    given = {name: {"weight": weight, "bias": bias}[name] for name in vectors}
    try:
        expected = torch.func.functional_call(
            norm, given, (x[None, None], gate[None, None])[:num_inputs]
        )
    except (RuntimeError, TypeError, ValueError):
        return None

    gates: list[Gate | None] = ["before", "after"] if num_inputs == 2 else [None]
    for choices in product({None, getattr(norm, "group_size", None)}, (False, True), (0, 1), gates):
        form, silu = NormForm(epsilon, *choices), nn.functional.silu(gate)
        row = (x * silu if form.gate == "before" else x).view(1, -1, form.group_size or shape[-1])
        scale = given.get("weight", torch.ones(shape)) + form.weight_offset
        op = _operation(form, row, torch.empty_like(row), scale, given.get("bias"))
        ReferenceKernels().compile([op]).run(range(1), 1, [], [])
        found = op.y.view(shape) * (silu if form.gate == "after" else 1)
        if isinstance(expected, Tensor) and torch.allclose(found, expected.float(), atol=1e-4):
            return form
    return None


def _vectors_of(norm: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in norm.named_parameters() if name in ("weight", "bias")}

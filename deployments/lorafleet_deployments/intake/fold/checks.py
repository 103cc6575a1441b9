"""What a draft must be, whatever format it came from."""

from dataclasses import replace
from typing import Any

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ModuleTensors
from lorafleet_deployments.intake.refusals import PUSH_TO_ITS_BASE, has_shape, unsupported
from lorafleet_store.names import quoted
from lorafleet_store.records import Module
from lorafleet_store.tensors.canonical import Floats

MAX_RANK = 4096

FACTORS = {"a", "b"}
COPIES = {"weight", "bias"}  # of any module, since they may equal the base's
PARTS_OF_KIND = {
    "linear": {*FACTORS, *COPIES, "magnitude", "b_bias"},
    "head": {*FACTORS, *COPIES, "magnitude", "b_bias", "rows"},
    "embedding": {*FACTORS, *COPIES, "magnitude", "rows"},
    "experts": {*FACTORS, *COPIES, "magnitude", "b_bias"},
    "norm": COPIES,
    "other": COPIES,
}
FEATURE_OF_PART = {"magnitude": "DoRA", "b_bias": "a LoRA bias", "rows": "trainable tokens"}


def check_draft(draft: ModuleTensors, module: Module, base_id: str) -> None:
    """Goes by names and shapes alone, so that it costs nothing."""
    for part, tensor in draft.tensors.items():
        evidence = f"the tensor {quoted(tensor.key)}"
        if part not in PARTS_OF_KIND[module.kind]:
            feature = FEATURE_OF_PART.get(part, "LoRA")
            raise unsupported(f"{feature} on a kind of module that cannot take it", evidence)
        if part in (*FACTORS, "magnitude", "b_bias") and not (draft.a and draft.b):
            missing = "B" if draft.a else "A"
            raise AdapterRefusedError(
                f"The tensor {quoted(tensor.key)} is half a pair: its lora_{missing} is missing. "
                "Save the adapter again."
            )
        require_gathered(tensor, is_matrix=part in FACTORS)
    if draft.bias and not module.has_bias:
        raise AdapterRefusedError(
            f"The tensor {quoted(draft.bias.key)} is a bias that {base_id} does not have. "
            f"{PUSH_TO_ITS_BASE}"
        )
    expected = _shapes(draft, module)
    for part, tensor in draft.tensors.items():
        if tensor.shape != expected[part]:
            raise AdapterRefusedError(
                f"{has_shape(tensor.key, tensor.shape)}, but {base_id} needs "
                f"{list(expected[part])}. {PUSH_TO_ITS_BASE}"
            )
    if draft.a and module.is_stack and (draft.magnitude or draft.removal):
        feature = f"{draft.removal or 'DoRA'} on stacked experts"
        raise unsupported(feature, f"the tensor {quoted(draft.a.key)}")
    if draft.a and draft.a.shape[-2] > MAX_RANK:
        raise AdapterRefusedError(
            f"{has_shape(draft.a.key, draft.a.shape)}, and the limit on rank is {MAX_RANK}. "
            "Train at a lower rank."
        )


def require_gathered(tensor: LazyTensor, is_matrix: bool) -> None:
    if 0 in tensor.shape or (is_matrix and len(tensor.shape) < 2):
        raise AdapterRefusedError(
            f"{has_shape(tensor.key, tensor.shape)}, as in a ZeRO-3 or FSDP save that was not "
            "gathered. Gather the weights and save again."
        )


def _shapes(draft: ModuleTensors, module: Module) -> dict[str, tuple[int, ...]]:
    shapes = {
        "weight": module.shape,
        "bias": module.shape[:1],
        "rows": (len(draft.row_ids), module.shape[-1]),
    }
    if draft.a and draft.b:
        *experts, outputs, inputs = (
            module.shape[::-1] if module.kind == "embedding" else module.shape
        )
        rank = min(draft.a.shape[-2], draft.b.shape[-1])
        shapes["a"], shapes["b"] = (*experts, rank, inputs), (*experts, outputs, rank)
        shapes["magnitude"] = shapes["b_bias"] = (*experts, outputs)
    return shapes


def finite_only(draft: ModuleTensors) -> ModuleTensors:
    """The same draft, whose tensors refuse to be read as NaN or infinity."""
    guarded: dict[str, Any] = {part: _guarded(tensor) for part, tensor in draft.tensors.items()}
    return replace(draft, **guarded)


def _guarded(tensor: LazyTensor) -> LazyTensor:
    def checked(values: Floats) -> Floats:
        if not np.isfinite(values).all():
            raise AdapterRefusedError(
                f"The tensor {quoted(tensor.key)} holds NaN or infinite values, so training "
                "probably diverged. Push an earlier checkpoint."
            )
        return values

    whole = tensor.mapped(tensor.shape, checked)
    if read_rows := tensor.read_rows:
        return replace(whole, read_rows=lambda rows: checked(read_rows(rows)))
    return whole

"""Checks that an adapter fits its base, whatever format it came from.

All checks go by names and shapes alone, so they cost nothing.
"""

from dataclasses import replace

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold.module_map import ModuleMap, TargetModule
from lorafleet_deployments.intake.parsed_adapter import (
    LazyTensor,
    ParsedAdapter,
    ParsedModule,
    ResidualInit,
)
from lorafleet_deployments.intake.refusals import (
    PUSH_TO_ITS_BASE,
    SAME_CONFIG,
    SAVE_WITH_PEFT,
    has_shape,
    unsupported,
)
from lorafleet_deployments.models import bitsandbytes
from lorafleet_store.names import quoted
from lorafleet_store.records import VOCABULARY_KINDS, Base, Module

MAX_RANK = 4096

FACTORS = {"a", "b"}
COPIES = {"weight", "bias"}  # of any module, since they may equal the base's
# The fields of ParsedModule that each kind of module can take.
PARTS_OF_KIND = {
    "linear": {*FACTORS, *COPIES, "magnitude", "b_bias"},
    "head": {*FACTORS, *COPIES, "magnitude", "b_bias", "rows"},
    "embedding": {*FACTORS, *COPIES, "magnitude", "rows"},
    "experts": {*FACTORS, *COPIES, "magnitude", "b_bias"},
    "norm": COPIES,
    "other": COPIES,
}
FEATURE_OF_PART = {"magnitude": "DoRA", "b_bias": "a LoRA bias", "rows": "trainable tokens"}

TargetedModules = list[tuple[TargetModule, ParsedModule]]


def check_adapter(adapter: ParsedAdapter, base: Base) -> TargetedModules:
    """Returns each of the adapter's modules with its target in the base, or refuses it."""
    module_map, targeted = ModuleMap(base), []
    for path, parsed in adapter.modules.items():
        if not (target := module_map.find(path)):
            raise AdapterRefusedError(
                f"The tensor {_any_key(parsed)} adapts a module that {base.id} does not have. "
                f"{PUSH_TO_ITS_BASE}"
            )
        targeted.append((target, parsed))
    _require_no_overlap(targeted, base)
    targeted = _resize_vocabulary(targeted, base)
    for target, parsed in targeted:
        _check_module(parsed, target.module, base.id)
        _require_no_requantizing(parsed, target.module, base)
    for target, parsed in targeted:
        if target.module.kind in VOCABULARY_KINDS:
            _require_rows_in_range(parsed, target)
    if adapter.activation_tokens:
        _check_alora(adapter.activation_tokens, targeted, base)
    return targeted


def _require_no_overlap(targeted: TargetedModules, base: Base) -> None:
    """Refuses an adapter in which two modules change the same rows of the base."""
    taken = {}  # for each output of each expert
    for target, parsed in targeted:
        for path in target.paths:
            if path not in taken:
                taken[path] = np.zeros(base.modules[path].shape[:-1] or 1, bool)
            claimed = taken[path][target.experts, target.outputs or slice(None)]
            if claimed.any():
                raise AdapterRefusedError(
                    f"The tensor {_any_key(parsed)} and another adapt the same module, {path}, so "
                    f"the file holds several adapters. {SAVE_WITH_PEFT}"
                )
            claimed[:] = True


def _check_module(parsed: ParsedModule, module: Module, base_id: str) -> None:
    """Refuses tensors that the module cannot take, or that are incomplete or misshapen."""
    for part, tensor in parsed.tensors.items():
        evidence = f"the tensor {quoted(tensor.key)}"
        if part not in PARTS_OF_KIND[module.kind]:
            feature = FEATURE_OF_PART.get(part, "LoRA")
            raise unsupported(f"{feature} on a kind of module that cannot take it", evidence)
        if part in (*FACTORS, "magnitude", "b_bias") and not (parsed.a and parsed.b):
            missing = "B" if parsed.a else "A"
            raise AdapterRefusedError(
                f"The tensor {quoted(tensor.key)} is half a pair: its lora_{missing} is missing. "
                "Save the adapter again."
            )
        require_gathered(tensor, is_matrix=part in FACTORS)
    if parsed.bias and not module.has_bias:
        raise AdapterRefusedError(
            f"The tensor {quoted(parsed.bias.key)} is a bias that {base_id} does not have. "
            f"{PUSH_TO_ITS_BASE}"
        )
    expected = _expected_shapes(parsed, module)
    for part, tensor in parsed.tensors.items():
        if tensor.shape != expected[part]:
            raise AdapterRefusedError(
                f"{has_shape(tensor)}, but {base_id} needs "
                f"{list(expected[part])}. {PUSH_TO_ITS_BASE}"
            )
    if parsed.a and module.is_stack and (parsed.magnitude or parsed.residual_init):
        feature = f"{parsed.residual_init or 'DoRA'} on stacked experts"
        raise unsupported(feature, f"the tensor {quoted(parsed.a.key)}")
    if parsed.a and parsed.a.shape[-2] > MAX_RANK:
        raise AdapterRefusedError(
            f"{has_shape(parsed.a)}, and the limit on rank is {MAX_RANK}. Train at a lower rank."
        )


def _require_no_requantizing(parsed: ParsedModule, module: Module, base: Base) -> None:
    """Refuses OLoRA on a 4-bit weight, since PEFT quantizes what it leaves of that anew."""
    is_in_4_bits = base.quantization == bitsandbytes.METHOD and module.kind == "linear"
    if is_in_4_bits and parsed.residual_init is ResidualInit.OLORA and not parsed.weight:
        raise unsupported("OLoRA on a bitsandbytes base", f"the tensor {_any_key(parsed)}")


def require_gathered(tensor: LazyTensor, is_matrix: bool) -> None:
    """Refuses the empty or flat tensor that a sharded trainer saves in place of the whole."""
    if 0 in tensor.shape or (is_matrix and len(tensor.shape) < 2):
        raise AdapterRefusedError(
            f"{has_shape(tensor)}, as in a ZeRO-3 or FSDP save that was not "
            "gathered. Gather the weights and save again."
        )


def _expected_shapes(parsed: ParsedModule, module: Module) -> dict[str, tuple[int, ...]]:
    """Returns the shape that each field must have, at the rank of the factors."""
    shapes = {
        "weight": module.shape,
        "bias": module.shape[:1],
        "rows": (len(parsed.row_ids), module.shape[-1]),
    }
    if parsed.a and parsed.b:
        *experts, outputs, inputs = (
            module.shape[::-1] if module.kind == "embedding" else module.shape
        )
        rank = min(parsed.a.shape[-2], parsed.b.shape[-1])
        shapes["a"], shapes["b"] = (*experts, rank, inputs), (*experts, outputs, rank)
        shapes["magnitude"] = shapes["b_bias"] = (*experts, outputs)
    return shapes


def _check_alora(tokens: tuple[int, ...], targeted: TargetedModules, base: Base) -> None:
    """Refuses unknown invocation tokens, and features that aLoRA cannot be served with."""
    sizes = (
        target.module.shape[0] for target, _ in targeted if target.module.kind in VOCABULARY_KINDS
    )
    size = max(sizes, default=base.vocab_size)
    if not all(0 <= token < size for token in tokens):
        raise AdapterRefusedError(
            f"The invocation tokens {quoted(list(tokens))} are not all in the vocabulary of "
            f"{base.id}. {PUSH_TO_ITS_BASE}"
        )
    # These would be switched on with the factors, and the trainer applied them from the start.
    for target, parsed in targeted:
        obstacles = {
            "trained biases": parsed.bias,
            "DoRA": parsed.magnitude,
            str(parsed.residual_init): parsed.residual_init,
            "LoRA on the embedding": parsed.a and target.module.kind == "embedding",
            "a shortened vocabulary": size < base.vocab_size,
        }
        if obstacle := next(filter(obstacles.get, obstacles), None):
            raise unsupported(f"aLoRA together with {obstacle}", "its invocation tokens")


def _any_key(parsed: ParsedModule) -> str:
    """Returns the quoted key of one of a module's tensors, for a message."""
    return quoted(next((tensor.key for tensor in parsed.tensors.values()), ""))


# The vocabulary, which a trainer may add to or cut short


def _resize_vocabulary(targeted: TargetedModules, base: Base) -> TargetedModules:
    """Gives the embedding and the head the size that the trainer resized them to."""
    by_token = [
        (target, parsed) for target, parsed in targeted if target.module.kind in VOCABULARY_KINDS
    ]
    size = _trained_vocab_size(by_token, base)
    if size == base.vocab_size:
        return targeted
    seen = {target.paths[0] for target, _ in by_token}
    unseen = [
        (TargetModule(module, (path,)), ParsedModule())
        for path, module in base.modules.items()
        if module.kind in VOCABULARY_KINDS and path not in seen
    ]
    return [(_with_vocab_size(target, size), parsed) for target, parsed in targeted + unseen]


def _trained_vocab_size(targeted: TargetedModules, base: Base) -> int:
    """Returns the trainer's vocabulary size, from the tensors, since no config records it."""
    for target, parsed in targeted:
        factor, axis = (parsed.a, 1) if target.module.kind == "embedding" else (parsed.b, 0)
        for tensor, tokens_axis in [(parsed.weight, 0), (factor, axis)]:
            # Resizing to the tokenizer's length cuts off padding. Any shorter is another model's.
            if tensor and len(tensor.shape) == 2:
                size = tensor.shape[tokens_axis]
                return size if size >= (base.num_tokens or base.vocab_size) else base.vocab_size
    return max([base.vocab_size, *(row + 1 for _, parsed in targeted for row in parsed.row_ids)])


def _with_vocab_size(target: TargetModule, size: int) -> TargetModule:
    if target.module.kind not in VOCABULARY_KINDS:
        return target
    shape = (size, target.module.shape[1])
    return replace(target, module=target.module.model_copy(update={"shape": shape}))


def _require_rows_in_range(parsed: ParsedModule, target: TargetModule) -> None:
    size, (path,) = target.module.shape[0], target.paths
    if max(parsed.row_ids, default=0) >= size:
        raise AdapterRefusedError(
            f"The adapter trains a token beyond the {size} rows of its {path}. {SAME_CONFIG}"
        )

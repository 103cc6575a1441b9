"""Folds a whole adapter, one module at a time, into updates of the base's modules."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold.added_tokens import AddedTokens
from lorafleet_deployments.intake.fold.checks import TargetedModules
from lorafleet_deployments.intake.fold.module import fold_module
from lorafleet_deployments.intake.fold.module_map import TargetModule
from lorafleet_deployments.intake.refusals import SAVE_WITH_PEFT
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.records import VOCABULARY_KINDS, Base, Module
from lorafleet_store.tensors.canonical import ModuleShapes, file_order
from lorafleet_store.tensors.module_update import Floats, ModuleUpdate

MAX_FOLDED_BYTES = 16 * 2**30  # padding the experts to one rank can make much out of little


def fold_adapter(
    targeted: TargetedModules,
    added: AddedTokens,
    base: Base,
    weights: BaseWeights,
    warnings: list[str],
    shapes: ModuleShapes | None,
) -> Iterator[tuple[str, ModuleUpdate]]:
    """Yields the updates by the base's module path, without those that change nothing.

    With `shapes`, from `plain_shapes`, they come in the canonical file's order. Otherwise it is the
    base's, which keeps the embedding and the head from being in memory together.
    """
    size, changed, untrained = 0, 0, set()
    order = file_order(shapes) if shapes else base.modules
    for group in _group_by_base_module(targeted, order):
        parts = [(target, fold_module(parsed, target, base, weights)) for target, parsed in group]
        for path, update in _regroup(parts, base, weights):
            kind = base.modules[path].kind
            if added is AddedTokens.DROPPED and kind in VOCABULARY_KINDS:
                update = update.up_to_token(base.vocab_size, is_embedding=kind == "embedding")
            if nbytes := sum(t.nbytes for t in vars(update).values() if t is not None):
                size, changed = size + nbytes, changed + 1
                _require_within_limit(size)
                if update.b is not None and not update.b.any():
                    untrained.add(path)
                yield path, update
    if not changed:
        raise AdapterRefusedError(
            f"The adapter holds no LoRA tensors, and changes nothing in {base.id}. {SAVE_WITH_PEFT}"
        )
    if untrained:
        first = next(path for path in base.modules if path in untrained)
        warnings.append(
            f"lora_B is all zeros in {len(untrained)} of {changed} modules, such as "
            f"{first}, so LoRA adds nothing there. Was it saved before training?"
        )


def plain_shapes(targeted: TargetedModules) -> ModuleShapes | None:
    """Returns the shapes that folding will give, if the adapter is plain LoRA on whole modules.

    Any other adapter's shapes may depend on its values.
    """
    shapes: ModuleShapes = {}
    for target, parsed in targeted:
        is_whole = len(target.paths) == 1 and not target.outputs
        is_plain = parsed.tensors.keys() == {"a", "b"} and not parsed.residual_init
        if not (is_whole and is_plain) or target.module.kind in VOCABULARY_KINDS:
            return None
        shapes[target.paths[0]] = {part: tensor.shape for part, tensor in parsed.tensors.items()}
    return shapes


def _group_by_base_module(targeted: TargetedModules, order: Iterable[str]) -> list[TargetedModules]:
    """Groups the trainer's modules by the base's, in that order of their paths."""
    groups: dict[str, TargetedModules] = {path: [] for path in order}
    for target, parsed in sorted(targeted, key=lambda each: (each[0].outputs or slice(0, 0)).start):
        groups[target.paths[0]].append((target, parsed))
    return [group for group in groups.values() if group]


def _require_within_limit(size: int) -> None:
    if size > MAX_FOLDED_BYTES:
        raise AdapterRefusedError(
            f"In float32, the adapter is over the limit of {MAX_FOLDED_BYTES // 2**30} GiB. "
            "Train at a lower rank, or on fewer modules."
        )


# Layers that the trainer and the base fuse differently


PartialUpdates = list[tuple[TargetModule, ModuleUpdate]]


def _regroup(
    parts: PartialUpdates, base: Base, weights: BaseWeights
) -> Iterator[tuple[str, ModuleUpdate]]:
    """Splits or joins the updates of the trainer's modules into those of the base's, exactly.

    `parts` have the same `TargetModule.paths`, and do not overlap.
    """
    target, update = parts[0]
    if len(target.paths) > 1:
        yield from _split(update, target, base)
    elif target.outputs:
        yield target.paths[0], _join(parts, target.paths[0], base, weights)
    else:
        yield target.paths[0], update


def _split(
    update: ModuleUpdate, target: TargetModule, base: Base
) -> Iterator[tuple[str, ModuleUpdate]]:
    """Splits a fused module's update. The parts share A, and each takes its rows of all else."""
    by_output = {name: t for name, t in vars(update).items() if t is not None and name != "a"}
    experts, end = [slice(None)] * (len(target.module.shape) - 2), 0
    for path in target.paths:
        rows = slice(end, end := end + base.modules[path].shape[-2])
        own = {name: tensor[*experts, rows] for name, tensor in by_output.items()}
        yield path, ModuleUpdate(a=update.a, **own)


def _join(parts: PartialUpdates, path: str, base: Base, weights: BaseWeights) -> ModuleUpdate:
    """Joins the updates of a fused module's parts. Rows that none covers stay as they are."""
    module = base.modules[path]
    neutral: dict[str, Callable[[], Floats]] = {
        "gain": lambda: np.ones(module.shape[:-1], np.float32),
        "bias_delta": lambda: np.zeros(module.shape[:-1], np.float32),
        "replacement": lambda: weights.weight(path),
    }
    joined = _stack_factors(parts, module)
    for target, update in parts:
        for name, start in neutral.items():
            if (tensor := getattr(update, name)) is not None:
                if name not in joined:
                    joined[name] = start()
                inputs = [slice(None)] * (name == "replacement")
                joined[name][target.experts, target.outputs, *inputs] = tensor
    return ModuleUpdate(**joined)  # type: ignore[arg-type]


def _stack_factors(parts: PartialUpdates, module: Module) -> dict[str, Floats]:
    """Joins factors by stacking A and making B block-diagonal, for each expert by itself."""
    *experts, outputs, inputs = module.shape
    used = np.zeros(experts, int)
    placed = []
    for target, update in parts:
        if update.a is not None and update.b is not None:
            start = int(used[target.experts].max())
            used[target.experts] = end = start + update.a.shape[-2]
            placed.append((target, slice(start, end), update.a, update.b))
    if not placed:
        return {}
    a = np.zeros((*experts, used.max(), inputs), np.float32)
    b = np.zeros((*experts, outputs, used.max()), np.float32)
    for target, ranks, own_a, own_b in placed:
        a[target.experts, ranks, :] = own_a
        b[target.experts, target.outputs, ranks] = own_b
    return {"a": a, "b": b}

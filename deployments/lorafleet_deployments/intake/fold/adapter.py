"""Checks a whole adapter against its base, and then folds it one module at a time."""

from collections.abc import Callable, Iterator

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold import module
from lorafleet_deployments.intake.fold.checks import check_draft
from lorafleet_deployments.intake.fold.module import fold_module
from lorafleet_deployments.intake.fold.module_map import MappedModule, ModuleMap
from lorafleet_deployments.intake.parsed_adapter import ModuleTensors, ParsedAdapter
from lorafleet_deployments.intake.refusals import PUSH_TO_ITS_BASE, SAVE_WITH_PEFT, unsupported
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.names import quoted
from lorafleet_store.records import VOCABULARY_KINDS, Base, Module
from lorafleet_store.tensors.canonical import Floats, ModuleUpdate

# Splits and joins updates, from the trainer's modules to the base's. Both are exact.


Parts = list[tuple[MappedModule, ModuleUpdate]]


def regroup(parts: Parts, base: Base, weights: BaseWeights) -> Iterator[tuple[str, ModuleUpdate]]:
    """`parts` have the same `MappedModule.paths`, and do not overlap."""
    site, update = parts[0]
    if len(site.paths) > 1:
        yield from _split(update, site, base)
    elif site.outputs:
        yield site.paths[0], _join(parts, site.paths[0], base, weights)
    else:
        yield site.paths[0], update


def _split(
    update: ModuleUpdate, site: MappedModule, base: Base
) -> Iterator[tuple[str, ModuleUpdate]]:
    """The parts share A, and each takes its own rows of all else."""
    by_output = {name: t for name, t in vars(update).items() if t is not None and name != "a"}
    experts, end = [slice(None)] * (len(site.module.shape) - 2), 0
    for path in site.paths:
        rows = slice(end, end := end + base.modules[path].shape[-2])
        own = {name: tensor[*experts, rows] for name, tensor in by_output.items()}
        yield path, ModuleUpdate(a=update.a, **own)


def _join(parts: Parts, path: str, base: Base, weights: BaseWeights) -> ModuleUpdate:
    module = base.modules[path]
    neutral: dict[str, Callable[[], Floats]] = {
        "gain": lambda: np.ones(module.shape[:-1], np.float32),
        "bias_delta": lambda: np.zeros(module.shape[:-1], np.float32),
        "replacement": lambda: weights.weight(path),
    }
    joined = _stacked_factors(parts, module)
    for site, update in parts:
        for name, start in neutral.items():
            if (tensor := getattr(update, name)) is not None:
                if name not in joined:
                    joined[name] = start()
                inputs = [slice(None)] * (name == "replacement")
                joined[name][site.experts, site.outputs, *inputs] = tensor
    return ModuleUpdate(**joined)  # type: ignore[arg-type]


def _stacked_factors(parts: Parts, module: Module) -> dict[str, Floats]:
    """A is stacked and B is block-diagonal, for each expert by itself."""
    *experts, outputs, inputs = module.shape
    used = np.zeros(experts, int)
    placed = []
    for site, update in parts:
        if update.a is not None and update.b is not None:
            start = int(used[site.experts].max())
            used[site.experts] = end = start + update.a.shape[-2]
            placed.append((site, slice(start, end), update.a, update.b))
    if not placed:
        return {}
    a = np.zeros((*experts, used.max(), inputs), np.float32)
    b = np.zeros((*experts, outputs, used.max()), np.float32)
    for site, ranks, own_a, own_b in placed:
        a[site.experts, ranks, :] = own_a
        b[site.experts, site.outputs, ranks] = own_b
    return {"a": a, "b": b}


# Checks a whole adapter against its base, and then folds it one module at a time.


MAX_FOLDED_BYTES = 16 * 2**30  # padding the experts to one rank can make much out of little

Placed = list[tuple[MappedModule, ModuleTensors]]


def fold_adapter(
    saved: ParsedAdapter, base: Base, weights: BaseWeights, warnings: list[str]
) -> Iterator[tuple[str, ModuleUpdate]]:
    """The updates by the base's module path, without those that change nothing.

    Names and shapes are checked before any tensor is read, or the base's weights are asked for.
    """
    placed = _place(saved, base)
    if saved.activation_tokens:
        _check_activation(saved.activation_tokens, placed, base)
    size, changed, untrained = 0, 0, []
    for group in _grouped(placed, base):
        parts = [(site, fold_module(draft, site, base, weights)) for site, draft in group]
        for path, update in regroup(parts, base, weights):
            if held := sum(t.nbytes for t in vars(update).values() if t is not None):
                size, changed = size + held, changed + 1
                _require_within_limit(size)
                if update.b is not None and not update.b.any():
                    untrained.append(path)
                yield path, update
    if not changed:
        raise AdapterRefusedError(
            f"The adapter holds no LoRA tensors, and changes nothing in {base.id}. {SAVE_WITH_PEFT}"
        )
    if untrained:
        warnings.append(
            f"lora_B is all zeros in {len(untrained)} of {changed} modules, such as "
            f"{untrained[0]}, so LoRA adds nothing there. Was it saved before training?"
        )


def _place(saved: ParsedAdapter, base: Base) -> Placed:
    sites, placed = ModuleMap(base), []
    for path, draft in saved.drafts.items():
        if not (site := sites.find(path)):
            raise AdapterRefusedError(
                f"The tensor {_a_key(draft)} adapts a module that {base.id} does not have. "
                f"{PUSH_TO_ITS_BASE}"
            )
        placed.append((site, draft))
    _require_apart(placed, base)
    placed = module.with_one_vocabulary(placed, base)
    for site, draft in placed:
        check_draft(draft, site.module, base.id)
    for site, draft in placed:
        if site.module.kind in VOCABULARY_KINDS:
            module.require_rows(draft, site, base)
    return placed


def _require_apart(placed: Placed, base: Base) -> None:
    taken = {}  # for each output of each expert
    for site, draft in placed:
        for path in site.paths:
            if path not in taken:
                taken[path] = np.zeros(base.modules[path].shape[:-1] or 1, bool)
            claimed = taken[path][site.experts, site.outputs or slice(None)]
            if claimed.any():
                raise AdapterRefusedError(
                    f"The tensor {_a_key(draft)} and another adapt the same module, {path}, so "
                    f"the file holds several adapters. {SAVE_WITH_PEFT}"
                )
            claimed[:] = True


def _grouped(placed: Placed, base: Base) -> list[Placed]:
    """In the base's order, which keeps the embedding and the head from being in memory together."""
    groups: dict[str, Placed] = {path: [] for path in base.modules}
    for site, draft in sorted(placed, key=lambda each: (each[0].outputs or slice(0, 0)).start):
        groups[site.paths[0]].append((site, draft))
    return [group for group in groups.values() if group]


def _check_activation(tokens: tuple[int, ...], placed: Placed, base: Base) -> None:
    sizes = (site.module.shape[0] for site, _ in placed if site.module.kind in VOCABULARY_KINDS)
    size = max(sizes, default=base.vocab_size)
    if not all(0 <= token < size for token in tokens):
        raise AdapterRefusedError(
            f"The invocation tokens {quoted(list(tokens))} are not all in the vocabulary of "
            f"{base.id}. {PUSH_TO_ITS_BASE}"
        )
    # These would be switched on with the factors, and the trainer applied them from the start.
    for site, draft in placed:
        obstacles = {
            "trained biases": draft.bias,
            "DoRA": draft.magnitude,
            str(draft.removal): draft.removal,
            "LoRA on the embedding": draft.a and site.module.kind == "embedding",
            "a shortened vocabulary": size < base.vocab_size,
        }
        if obstacle := next(filter(obstacles.get, obstacles), None):
            raise unsupported(f"aLoRA together with {obstacle}", "its invocation tokens")


def _require_within_limit(size: int) -> None:
    if size > MAX_FOLDED_BYTES:
        raise AdapterRefusedError(
            f"In float32, the adapter is over the limit of {MAX_FOLDED_BYTES // 2**30} GiB. "
            "Train at a lower rank, or on fewer modules."
        )


def _a_key(draft: ModuleTensors) -> str:
    return quoted(next((tensor.key for tensor in draft.tensors.values()), ""))

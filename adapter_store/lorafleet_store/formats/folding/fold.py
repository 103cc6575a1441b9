"""Checks a whole adapter against its base, and then folds it one module at a time."""

from collections.abc import Iterator

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.base_weights import BaseWeights
from lorafleet_store.formats.draft import Draft, Saved
from lorafleet_store.formats.folding import vocabulary
from lorafleet_store.formats.folding.arithmetic import fold_module
from lorafleet_store.formats.folding.checks import check_draft
from lorafleet_store.formats.folding.regrouping import regroup
from lorafleet_store.formats.folding.sites import Site, Sites
from lorafleet_store.formats.messages import PUSH_TO_ITS_BASE, SAVE_WITH_PEFT, quoted, unsupported
from lorafleet_store.formats.update import Update
from lorafleet_store.records import BY_TOKEN, Base

MAX_FOLDED_BYTES = 16 * 2**30  # padding the experts to one rank can make much out of little

Placed = list[tuple[Site, Draft]]


def fold(
    saved: Saved, base: Base, weights: BaseWeights, warnings: list[str]
) -> Iterator[tuple[str, Update]]:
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


def _place(saved: Saved, base: Base) -> Placed:
    sites, placed = Sites(base), []
    for path, draft in saved.drafts.items():
        if not (site := sites.find(path)):
            raise AdapterRefusedError(
                f"The tensor {_a_key(draft)} adapts a module that {base.id} does not have. "
                f"{PUSH_TO_ITS_BASE}"
            )
        placed.append((site, draft))
    _require_apart(placed, base)
    placed = vocabulary.with_one_vocabulary(placed, base)
    for site, draft in placed:
        check_draft(draft, site.module, base.id)
    for site, draft in placed:
        if site.module.kind in BY_TOKEN:
            vocabulary.require_rows(draft, site, base)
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
    sizes = (site.module.shape[0] for site, _ in placed if site.module.kind in BY_TOKEN)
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


def _a_key(draft: Draft) -> str:
    return quoted(next((tensor.key for tensor in draft.tensors.values()), ""))

"""Splits and joins updates, from the trainer's modules to the base's. Both are exact."""

from collections.abc import Callable, Iterator

import numpy as np

from lorafleet_store.base_weights import BaseWeights
from lorafleet_store.formats.folding.sites import Site
from lorafleet_store.formats.update import Floats, Update
from lorafleet_store.records import Base, Module

Parts = list[tuple[Site, Update]]


def regroup(parts: Parts, base: Base, weights: BaseWeights) -> Iterator[tuple[str, Update]]:
    """`parts` have the same `Site.paths`, and do not overlap."""
    site, update = parts[0]
    if len(site.paths) > 1:
        yield from _split(update, site, base)
    elif site.outputs:
        yield site.paths[0], _join(parts, site.paths[0], base, weights)
    else:
        yield site.paths[0], update


def _split(update: Update, site: Site, base: Base) -> Iterator[tuple[str, Update]]:
    """The parts share A, and each takes its own rows of all else."""
    by_output = {name: t for name, t in vars(update).items() if t is not None and name != "a"}
    experts, end = [slice(None)] * (len(site.module.shape) - 2), 0
    for path in site.paths:
        rows = slice(end, end := end + base.modules[path].shape[-2])
        own = {name: tensor[*experts, rows] for name, tensor in by_output.items()}
        yield path, Update(a=update.a, **own)


def _join(parts: Parts, path: str, base: Base, weights: BaseWeights) -> Update:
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
    return Update(**joined)  # type: ignore[arg-type]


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

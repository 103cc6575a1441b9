"""Merges adapters into one version: exactly, or at a lower rank by SVD, TIES or DARE."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.random import Generator
from pydantic import Field, PositiveInt, model_validator

from lorafleet.errors import InvalidRequestError
from lorafleet.types import MergeMethod
from lorafleet_store.records import Record
from lorafleet_store.tensors import canonical
from lorafleet_store.tensors.canonical import CanonicalHeader, Floats, ModuleUpdate
from lorafleet_store.tensors.mix import ScaledAdapters, sum_updates, updates_by_module

# How a merge is to be made.


SETTINGS = {
    "sum": (),
    "svd": ("rank",),
    "ties": ("rank", "density"),
    "dare": ("rank", "density", "seed"),
}


class MergeRecipe(Record):
    method: MergeMethod = "sum"
    rank: PositiveInt | None = None  # None: the largest of the adapters'
    density: float = Field(0.5, gt=0, le=1)
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _nothing_in_vain(self) -> Self:
        for name, field in type(self).model_fields.items():
            is_used = name in ("method", *SETTINGS[self.method])
            if not is_used and getattr(self, name) != field.default:
                methods = [method for method, names in SETTINGS.items() if name in names]
                raise ValueError(
                    f"The method {self.method} takes no {name}. Leave it out, or choose "
                    + " or ".join(methods)
                )
        return self

    def __str__(self) -> str:
        given = self.model_dump(include=set(SETTINGS[self.method]), exclude_none=True)
        return ", ".join([self.method, *(f"{name} {value}" for name, value in given.items())])


# Merges that give up exactness for a lower rank, and how much they give up.
#
# TIES and DARE prune each module's whole weight update. Pruning its two factors would be cheaper,
# but their product then bears little relation to the sum.


LEAST_SKETCH = 128
POWER_STEPS = 3

Factors = tuple[Floats, Floats]  # A, and then B


def write_merge(
    adapters: ScaledAdapters, recipe: MergeRecipe, header: CanonicalHeader, output: Path
) -> float:
    """Returns its distance from the exact sum, over the size of that sum."""
    rank = recipe.rank or max(adapter.rank for adapter, _ in adapters)
    random = np.random.default_rng(recipe.seed)
    errors, sizes = [], []

    def merged() -> Iterator[tuple[str, ModuleUpdate]]:
        for module, updates in updates_by_module(adapters):
            update = exact = sum_updates(updates)
            if recipe.method != "sum" and exact.a is not None and exact.b is not None:
                terms = [(u.a, u.b) for u in updates if u.a is not None and u.b is not None]
                a, b = _merge(terms, recipe, rank, random)
                update = replace(exact, a=a, b=b)
                errors.append(_squared_size(*_side_by_side([(exact.a, exact.b), (a, -b)])))
                sizes.append(_squared_size(exact.a, exact.b))
            yield module, update

    try:
        with np.errstate(over="raise", invalid="raise"):
            canonical.write_canonical(header, merged(), output)
    except (FloatingPointError, np.linalg.LinAlgError):
        raise InvalidRequestError("The merge overflows float32. Use smaller scales.") from None
    return math.sqrt(max(sum(errors), 0) / sum(sizes)) if sum(sizes) > 0 else 0.0


def _merge(terms: Sequence[Factors], recipe: MergeRecipe, rank: int, random: Generator) -> Factors:
    if terms[0][0].ndim == 3:  # each expert by itself
        experts = ([(a[e], b[e]) for a, b in terms] for e in range(len(terms[0][0])))
        a, b = zip(*(_merge(expert, recipe, rank, random) for expert in experts), strict=True)
        return np.stack(a), np.stack(b)
    if recipe.method == "svd":
        return _cut(*_side_by_side(terms), rank)
    if recipe.method == "ties":
        update = _ties(terms, recipe.density)
    else:
        update = _dare(terms, recipe.density, random)
    return _cut(*_sketch(update, rank, random), rank)


def _ties(terms: Sequence[Factors], density: float) -> Floats:
    shape = (2, len(terms[0][1]), terms[0][0].shape[1])  # of the rises, and of the falls
    sums, counts = np.zeros(shape, np.float32), np.zeros(shape, np.uint8)
    for a, b in terms:
        update = b @ a
        place = min(update.size - int(density * update.size), update.size - 1)
        least = np.partition(np.abs(update), place, axis=None)[place]
        for side, is_kept in enumerate([update >= least, update <= -least]):
            is_kept &= update != 0
            sums[side] += update * is_kept
            counts[side] += is_kept
    rises = sums[0] >= -sums[1]
    sums /= np.maximum(counts, 1)
    mean: Floats = sums[0] * rises + sums[1] * ~rises
    return mean


def _dare(terms: Sequence[Factors], density: float, random: Generator) -> Floats:
    total = np.zeros((len(terms[0][1]), terms[0][0].shape[1]), np.float32)
    for a, b in terms:
        total += (b @ a) * (random.random(total.shape, np.float32) < density)
    return total / np.float32(density)


def _sketch(update: Floats, rank: int, random: Generator) -> Factors:
    """Factors that hold the update's strongest directions. A full SVD takes minutes a layer."""
    width = min(*update.shape, max(2 * rank, LEAST_SKETCH))
    basis = np.linalg.qr(update @ random.standard_normal((update.shape[1], width), np.float32)).Q
    for _ in range(POWER_STEPS):
        basis = np.linalg.qr(update @ np.linalg.qr(update.T @ basis).Q).Q
    return basis.T @ update, basis


def _cut(a: Floats, b: Floats, rank: int) -> Factors:
    """The nearest factors of that rank, without forming their product."""
    left, right = np.linalg.qr(b), np.linalg.qr(a.T)
    u, values, vt = np.linalg.svd(left.R @ right.R.T, full_matrices=False)
    return vt[:rank] @ right.Q.T, left.Q @ (u[:, :rank] * values[:rank])


def _side_by_side(terms: Sequence[Factors]) -> Factors:
    a, b = zip(*terms, strict=True)
    return np.concatenate(a, axis=-2), np.concatenate(b, axis=-1)


def _squared_size(a: Floats, b: Floats) -> float:
    """Of B A, in float64, since a good merge's error is a small difference of large terms."""
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    return float(((wide_b.mT @ wide_b) * (wide_a @ wide_a.mT)).sum())

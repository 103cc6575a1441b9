"""Merges adapters into one version: exactly, or at a lower rank by SVD, TIES or DARE.

TIES and DARE prune each module's whole weight update. Pruning its two factors would be cheaper, but
their product then bears little relation to the sum.
"""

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
from lorafleet_store.tensors.canonical import CanonicalHeader, write_canonical
from lorafleet_store.tensors.mix import ScaledAdapters, sum_updates, updates_by_module
from lorafleet_store.tensors.module_update import Floats, ModuleUpdate

METHOD_SETTINGS = {
    "sum": (),
    "svd": ("rank",),
    "ties": ("rank", "density"),
    "dare": ("rank", "density", "seed"),
}
MIN_SKETCH_WIDTH = 128
POWER_ITERATIONS = 3

Factors = tuple[Floats, Floats]  # A, and then B


class MergeRecipe(Record):
    """A merge's method and its settings."""

    method: MergeMethod = "sum"
    rank: PositiveInt | None = None  # None: the largest of the adapters'
    density: float = Field(0.5, gt=0, le=1)
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _reject_unused_settings(self) -> Self:
        for name, field in type(self).model_fields.items():
            is_used = name in ("method", *METHOD_SETTINGS[self.method])
            if not is_used and getattr(self, name) != field.default:
                methods = [method for method, names in METHOD_SETTINGS.items() if name in names]
                raise ValueError(
                    f"The method {self.method} takes no {name}. Leave it out, or choose "
                    + " or ".join(methods)
                )
        return self

    def __str__(self) -> str:
        given = self.model_dump(include=set(METHOD_SETTINGS[self.method]), exclude_none=True)
        return ", ".join([self.method, *(f"{name} {value}" for name, value in given.items())])


def write_merge(
    adapters: ScaledAdapters, recipe: MergeRecipe, header: CanonicalHeader, output: Path
) -> float:
    """Writes the merged adapter, and returns its error relative to the exact sum."""
    rank = recipe.rank or max(adapter.rank for adapter, _ in adapters)
    random = np.random.default_rng(recipe.seed)
    errors, norms = [], []

    def merged() -> Iterator[tuple[str, ModuleUpdate]]:
        for module, updates in updates_by_module(adapters):
            update = exact = sum_updates(updates)
            if recipe.method != "sum" and exact.a is not None and exact.b is not None:
                terms = [(u.a, u.b) for u in updates if u.a is not None and u.b is not None]
                a, b = _merge(terms, recipe, rank, random)
                update = replace(exact, a=a, b=b)
                errors.append(_squared_norm(*_concatenate([(exact.a, exact.b), (a, -b)])))
                norms.append(_squared_norm(exact.a, exact.b))
            yield module, update

    try:
        with np.errstate(over="raise", invalid="raise"):
            write_canonical(header, merged(), output)
    except (FloatingPointError, np.linalg.LinAlgError):
        raise InvalidRequestError("The merge overflows float32. Use smaller scales.") from None
    return math.sqrt(max(sum(errors), 0) / sum(norms)) if sum(norms) > 0 else 0.0


def _merge(terms: Sequence[Factors], recipe: MergeRecipe, rank: int, random: Generator) -> Factors:
    if terms[0][0].ndim == 3:  # each expert by itself
        experts = ([(a[e], b[e]) for a, b in terms] for e in range(len(terms[0][0])))
        a, b = zip(*(_merge(expert, recipe, rank, random) for expert in experts), strict=True)
        return np.stack(a), np.stack(b)
    if recipe.method == "svd":
        return _truncate(*_concatenate(terms), rank)
    if recipe.method == "ties":
        update = _ties(terms, recipe.density)
    else:
        update = _dare(terms, recipe.density, random)
    return _truncate(*_sketch(update, rank, random), rank)


def _ties(terms: Sequence[Factors], density: float) -> Floats:
    """Trims each update to its largest entries, elects signs, and averages those that agree."""
    shape = (2, len(terms[0][1]), terms[0][0].shape[1])  # positive entries, and negative ones
    sums, counts = np.zeros(shape, np.float32), np.zeros(shape, np.uint8)
    for a, b in terms:
        update = b @ a
        index = min(update.size - int(density * update.size), update.size - 1)
        threshold = np.partition(np.abs(update), index, axis=None)[index]
        for side, is_kept in enumerate([update >= threshold, update <= -threshold]):
            is_kept &= update != 0
            sums[side] += update * is_kept
            counts[side] += is_kept
    is_positive = sums[0] >= -sums[1]
    sums /= np.maximum(counts, 1)
    mean: Floats = sums[0] * is_positive + sums[1] * ~is_positive
    return mean


def _dare(terms: Sequence[Factors], density: float, random: Generator) -> Floats:
    """Drops entries of each update at random, and rescales their sum."""
    total = np.zeros((len(terms[0][1]), terms[0][0].shape[1]), np.float32)
    for a, b in terms:
        total += (b @ a) * (random.random(total.shape, np.float32) < density)
    return total / np.float32(density)


def _sketch(update: Floats, rank: int, random: Generator) -> Factors:
    """Returns factors that span the update's strongest directions, as in a randomized SVD.

    A full SVD takes minutes a layer.
    """
    width = min(*update.shape, max(2 * rank, MIN_SKETCH_WIDTH))
    basis = np.linalg.qr(update @ random.standard_normal((update.shape[1], width), np.float32)).Q
    for _ in range(POWER_ITERATIONS):
        basis = np.linalg.qr(update @ np.linalg.qr(update.T @ basis).Q).Q
    return basis.T @ update, basis


def _truncate(a: Floats, b: Floats, rank: int) -> Factors:
    """Returns the nearest factors of that rank, without forming their product."""
    left, right = np.linalg.qr(b), np.linalg.qr(a.T)
    u, values, vt = np.linalg.svd(left.R @ right.R.T, full_matrices=False)
    return vt[:rank] @ right.Q.T, left.Q @ (u[:, :rank] * values[:rank])


def _concatenate(terms: Sequence[Factors]) -> Factors:
    a, b = zip(*terms, strict=True)
    return np.concatenate(a, axis=-2), np.concatenate(b, axis=-1)


def _squared_norm(a: Floats, b: Floats) -> float:
    """Returns the squared Frobenius norm of B A.

    It uses float64, since a good merge's error is a small difference of large terms.
    """
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    return float(((wide_b.mT @ wide_b) * (wide_a @ wide_a.mT)).sum())

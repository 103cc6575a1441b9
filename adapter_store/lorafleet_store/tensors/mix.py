"""Mixes: exact weighted sums of adapters, whose factors are concatenated so that ranks add up.

Gateways check a mix and derive its digest from the versions' records alone. Replicas build its file
with `write_mix`.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lorafleet.errors import InvalidRequestError
from lorafleet_store.records import Base, Content, Feature, Version
from lorafleet_store.tensors.canonical import CanonicalAdapter, write_canonical
from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS, Floats, ModuleUpdate

# The others multiply or replace the base's weights, or apply to only part of a prompt.
ADDITIVE_FEATURES = {
    Feature.BIAS,
    Feature.CUT_VOCABULARY,
    Feature.EMBEDDING,
    Feature.HEAD,
    Feature.EXPERTS,
    Feature.LATENT,
}

ScaledAdapters = Sequence[tuple[CanonicalAdapter, float]]


class MixTerm(NamedTuple):
    """One version in a mix, and its scale."""

    version: Version
    scale: float


def mix_label(terms: Sequence[MixTerm]) -> str:
    """Returns a mix's name in replies and usage, such as `a@1*0.5+b@2*1`."""
    return "".join(f"+{version.label}*{scale:g}" for version, scale in terms)[1:]


def simplify_mix(terms: Sequence[MixTerm]) -> tuple[MixTerm, ...]:
    """Returns the same sum with each adapter once, sorted by name, and none scaled to 0."""
    in_order = sorted((term.version for term in terms), key=lambda v: (v.name, v.number))
    scales = _scales_by_digest(terms)
    return tuple(
        MixTerm(version, scale)
        for version in in_order
        if (scale := scales.pop(version.content.digest, 0))
    )


def _scales_by_digest(terms: Sequence[MixTerm]) -> dict[str, float]:
    """Returns the total scale of each digest."""
    scales: dict[str, float] = defaultdict(float)
    for version, scale in sorted(terms, key=lambda term: term.scale):
        scales[version.content.digest] += scale
    return scales


def check_mixable(terms: Sequence[MixTerm], base: Base) -> None:
    """Rejects versions that have no exact sum on this base."""
    tokenizers = {}
    for version, _ in terms:
        content = version.content
        if content.base != base.id:
            raise InvalidRequestError(
                f"{version.label} was made for {content.base}, not {base.id}. Mix adapters of "
                "one base."
            )
        if features := content.features - ADDITIVE_FEATURES:
            raise InvalidRequestError(
                f"{version.label} has {', '.join(sorted(features))}, which cannot be scaled or "
                "summed exactly. Call it by itself."
            )
        tokenizers[(content.text or base.text).tokenizer] = version.label
    if len(tokenizers) > 1:
        raise InvalidRequestError(
            f"{' and '.join(tokenizers.values())} have different tokenizers, so a prompt means "
            "something else to each. Mix adapters that share one. If a tokenizer.json is only the "
            "base's as it was published, push that adapter again without its tokenizer's files."
        )


def mix_content(terms: Sequence[MixTerm]) -> Content | None:
    """Describes the sum, with one digest however it was written. None if it cancels out."""
    mix = tuple(
        sorted((digest, scale) for digest, scale in _scales_by_digest(terms).items() if scale)
    )
    contents = {version.content.digest: version.content for version, _ in terms}
    parts = [contents[digest] for digest, _ in mix]
    if not parts:
        return None
    if [scale for _, scale in mix] == [1]:
        return parts[0]
    return Content(
        tenant=parts[0].tenant,
        base=parts[0].base,
        digest=hashlib.sha256(json.dumps(mix).encode()).hexdigest(),
        size_bytes=sum(part.size_bytes for part in parts),
        rank=sum(part.rank for part in parts),
        features=frozenset(feature for part in parts for feature in part.features),
        mix=mix,
    )


def write_mix(parts: Sequence[tuple[Path, float]], output: Path) -> None:
    """Writes the weighted sum of canonical files as a canonical file."""
    adapters = [(CanonicalAdapter(file), scale) for file, scale in parts]
    sums = ((module, sum_updates(updates)) for module, updates in updates_by_module(adapters))
    write_canonical(adapters[0][0].header, sums, output)


def updates_by_module(adapters: ScaledAdapters) -> Iterator[tuple[str, list[ModuleUpdate]]]:
    """Yields each module that any of the adapters changes, with their scaled updates."""
    for module in sorted({module for adapter, _ in adapters for module in adapter}):
        yield module, [_scaled(each[module], scale) for each, scale in adapters if module in each]


def sum_updates(updates: Sequence[ModuleUpdate]) -> ModuleUpdate:
    """Returns the exact sum of one module's updates."""
    a = [update.a for update in updates if update.a is not None]
    b = [update.b for update in updates if update.b is not None]
    deltas = [update.bias_delta for update in updates if update.bias_delta is not None]
    return ModuleUpdate(
        a=np.concatenate(a, axis=-2) if a else None,
        b=np.concatenate(b, axis=-1) if b else None,
        bias_delta=_keep_masked(np.sum(deltas, axis=0), deltas) if deltas else None,
    )


def _scaled(update: ModuleUpdate, scale: float) -> ModuleUpdate:
    try:
        with np.errstate(over="raise"):
            b, bias_delta = (
                None if part is None else part * np.float32(scale)
                for part in (update.b, update.bias_delta)
            )
    except FloatingPointError:
        raise InvalidRequestError(
            f"An adapter overflows float32 at the scale {scale:g}. Use a smaller one."
        ) from None
    if bias_delta is not None and update.bias_delta is not None:
        bias_delta = _keep_masked(bias_delta, [update.bias_delta])
    return ModuleUpdate(a=update.a, b=b, bias_delta=bias_delta)


def _keep_masked(result: Floats, deltas: Sequence[Floats]) -> Floats:
    """Keeps a masked token masked. A negative scale would otherwise make it the only choice."""
    return np.where(
        np.any(np.equal(deltas, MASKED_LOGIT_BIAS), axis=0), np.float32(MASKED_LOGIT_BIAS), result
    )

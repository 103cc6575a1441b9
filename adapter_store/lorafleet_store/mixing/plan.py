"""Whether versions have an exact sum, and what it would be, from their records alone."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from lorafleet.errors import InvalidRequestError
from lorafleet_store.records import Base, Content, Feature, Version

# The others multiply or replace the base's weights, or apply to only part of a prompt.
ADDITIVE = {Feature.BIAS, Feature.EMBEDDING, Feature.HEAD, Feature.EXPERTS}


class Term(NamedTuple):
    version: Version
    scale: float


def label(terms: Sequence[Term]) -> str:
    return "".join(f"+{version.label}*{scale:g}" for version, scale in terms)[1:]


def simplified(terms: Sequence[Term]) -> tuple[Term, ...]:
    """The same sum with each adapter once, in the order of their names, and none scaled to 0."""
    in_order = sorted((term.version for term in terms), key=lambda v: (v.name, v.number))
    scales = _scales(terms)
    return tuple(
        Term(version, scale)
        for version in in_order
        if (scale := scales.pop(version.content.digest, 0))
    )


def _scales(terms: Sequence[Term]) -> dict[str, float]:
    """By digest."""
    scales: dict[str, float] = defaultdict(float)
    for version, scale in sorted(terms, key=lambda term: term.scale):
        scales[version.content.digest] += scale
    return scales


def check_summable(terms: Sequence[Term], base: Base) -> None:
    tokenizers = {}
    for version, _ in terms:
        content = version.content
        if content.base != base.id:
            raise InvalidRequestError(
                f"{version.label} was made for {content.base}, not {base.id}. Mix adapters of "
                "one base."
            )
        if features := content.features - ADDITIVE:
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


def summed(terms: Sequence[Term]) -> Content | None:
    """The same sum has the same digest, however it was written. None if nothing is left of it."""
    mix = tuple(sorted((digest, scale) for digest, scale in _scales(terms).items() if scale))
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

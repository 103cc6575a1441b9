"""One module's update, in the shape that the trainer saw."""

from dataclasses import replace

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.base_weights import BaseWeights
from lorafleet_store.formats.draft import Draft, Stored
from lorafleet_store.formats.folding import vocabulary
from lorafleet_store.formats.folding.checks import finite_only
from lorafleet_store.formats.folding.copies import changed_rows, differs
from lorafleet_store.formats.folding.removals import removed
from lorafleet_store.formats.folding.sites import Site
from lorafleet_store.formats.messages import quoted, unsupported
from lorafleet_store.formats.update import Floats, Update
from lorafleet_store.records import BY_TOKEN, Base, Module


@np.errstate(all="ignore")  # the results are checked instead
def fold_module(draft: Draft, site: Site, base: Base, weights: BaseWeights) -> Update:
    draft, original = finite_only(draft), site.weight(weights)
    update = replace(_factors(draft, site, original), bias_delta=_bias_delta(draft, site, weights))
    if site.module.kind in BY_TOKEN:
        own = vocabulary.token_rows(draft, original, base.vocab_size)
        update = replace(update, replacement=own.replacement, row_ids=own.row_ids, rows=own.rows)
        return vocabulary.padded(update, site, base.vocab_size)
    if draft.weight and changed_rows(draft.weight, original).any():
        _require_changeable(site, draft.weight)
        return replace(update, replacement=draft.weight.read())
    return update


def _factors(draft: Draft, site: Site, original: Stored) -> Update:
    if not (draft.a and draft.b):
        return Update()
    a, b = draft.a.read(), _scaled(draft.b, draft.scale)
    if draft.removal and not draft.weight:  # a saved weight has had its part taken out already
        taken_a, taken_b = removed(draft.removal, original.read(), len(a), draft.scale)
        a, b = np.vstack([a, taken_a]), np.hstack([b, -taken_b])
    if not draft.magnitude:
        return Update(a, b)
    gain = draft.magnitude.read() / dora_norms(draft.weight or original, a, b, site.module)
    b *= gain[:, None]
    if not np.isfinite(b).all():
        raise AdapterRefusedError(
            f"DoRA's magnitude {quoted(draft.magnitude.key)} is divided by a norm of zero, or "
            "overflows. Push an earlier checkpoint."
        )
    return Update(a, b, gain)


def _scaled(tensor: Stored, scale: float) -> Floats:
    values = tensor.read() * np.float32(scale)
    if not np.isfinite(values).all():
        raise AdapterRefusedError(
            f"The tensor {quoted(tensor.key)} overflows float32 at the scale {scale:g}. "
            "Check the alpha or the scale that was saved with it."
        )
    return values


def dora_norms(weight: Stored, a: Floats, b: Floats, module: Module) -> Floats:
    """Of W + B A, for each output. An embedding's outputs are its columns."""
    squares = np.zeros(len(b))
    for rows, block in weight.blocks():
        if module.kind == "embedding":
            squares += np.square(block + (b @ a[:, rows]).T).sum(0, dtype=np.float64)
        else:
            squares[rows] = np.square(block + b[rows] @ a).sum(1, dtype=np.float64)
    return np.sqrt(squares).astype(np.float32)


def _bias_delta(draft: Draft, site: Site, weights: BaseWeights) -> Floats | None:
    delta = _scaled(draft.b_bias, draft.scale) if draft.b_bias else None
    if draft.bias:
        saved = draft.bias.read()
        original = site.bias(weights)[: len(saved)]
        original = np.pad(original, (0, len(saved) - len(original)))  # for added tokens
        if differs(saved, original).any():
            _require_changeable(site, draft.bias)
            return saved - original + (0 if delta is None else delta)
    return delta


def _require_changeable(site: Site, tensor: Stored) -> None:
    if site.module.kind == "other":
        feature = "a fully trained module of a rare kind, such as a table of positions"
        raise unsupported(feature, f"the tensor {quoted(tensor.key)}")

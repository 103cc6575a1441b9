"""Folds one module's tensors into an update, in the shape that the trainer saw."""

import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold.module_map import TargetModule
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ParsedModule, ResidualInit
from lorafleet_deployments.intake.refusals import unsupported
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.names import quoted
from lorafleet_store.records import VOCABULARY_KINDS, Base, Module
from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS, Floats, ModuleUpdate


@np.errstate(all="ignore")  # the results are checked instead
def fold_module(
    parsed: ParsedModule, target: TargetModule, base: Base, weights: BaseWeights
) -> ModuleUpdate:
    """Returns the update that a module's tensors amount to."""
    parsed, original = _with_finite_checks(parsed), target.weight(weights)
    update = replace(
        _fold_factors(parsed, target, original), bias_delta=_bias_delta(parsed, target, weights)
    )
    if target.module.kind in VOCABULARY_KINDS:
        own = _token_rows(parsed, original, base.vocab_size)
        update = replace(update, replacement=own.replacement, row_ids=own.row_ids, rows=own.rows)
        return _pad_vocabulary(update, target, base.vocab_size)
    if parsed.weight and _changed_rows(parsed.weight, original).any():
        _require_replaceable(target, parsed.weight)
        return replace(update, replacement=parsed.weight.read())
    return update


def _fold_factors(parsed: ParsedModule, target: TargetModule, original: LazyTensor) -> ModuleUpdate:
    """Returns A, B and DoRA's gain, with the scale and any residual initialisation folded in."""
    if not (parsed.a and parsed.b):
        return ModuleUpdate()
    a, b = parsed.a.read(), _read_scaled(parsed.b, parsed.scale)
    if (
        parsed.residual_init and not parsed.weight
    ):  # a saved weight has had its part taken out already
        taken_a, taken_b = _removed_factors(
            parsed.residual_init, original.read(), len(a), parsed.scale
        )
        a, b = np.vstack([a, taken_a]), np.hstack([b, -taken_b])
    if not parsed.magnitude:
        return ModuleUpdate(a, b)
    gain = parsed.magnitude.read() / dora_norms(parsed.weight or original, a, b, target.module)
    b *= gain[:, None]
    if not np.isfinite(b).all():
        raise AdapterRefusedError(
            f"DoRA's magnitude {quoted(parsed.magnitude.key)} is divided by a norm of zero, or "
            "overflows. Push an earlier checkpoint."
        )
    return ModuleUpdate(a, b, gain)


def _read_scaled(tensor: LazyTensor, scale: float) -> Floats:
    values = tensor.read() * np.float32(scale)
    if not np.isfinite(values).all():
        raise AdapterRefusedError(
            f"The tensor {quoted(tensor.key)} overflows float32 at the scale {scale:g}. "
            "Check the alpha or the scale that was saved with it."
        )
    return values


def dora_norms(weight: LazyTensor, a: Floats, b: Floats, module: Module) -> Floats:
    """Returns the norm of W + B A for each output. An embedding's outputs are its columns."""
    squares = np.zeros(len(b))
    for rows, block in weight.blocks():
        if module.kind == "embedding":
            squares += np.square(block + (b @ a[:, rows]).T).sum(0, dtype=np.float64)
        else:
            squares[rows] = np.square(block + b[rows] @ a).sum(1, dtype=np.float64)
    return np.sqrt(squares).astype(np.float32)


def _bias_delta(parsed: ParsedModule, target: TargetModule, weights: BaseWeights) -> Floats | None:
    """Returns what the adapter adds to the bias: LoRA's own, and any change to the base's."""
    delta = _read_scaled(parsed.b_bias, parsed.scale) if parsed.b_bias else None
    if parsed.bias:
        saved = parsed.bias.read()
        original = target.bias(weights)[: len(saved)]
        if not rows_differ(saved[: len(original)], original).any():
            original = saved[: len(original)]  # so that added tokens bring no rounding with them
        original = np.pad(original, (0, len(saved) - len(original)))
        if rows_differ(saved, original).any():
            _require_replaceable(target, parsed.bias)
            return saved - original + (0 if delta is None else delta)
    return delta


def _require_replaceable(target: TargetModule, tensor: LazyTensor) -> None:
    if target.module.kind == "other":
        feature = "a fully trained module of a rare kind, such as a table of positions"
        raise unsupported(feature, f"the tensor {quoted(tensor.key)}")


def _with_finite_checks(parsed: ParsedModule) -> ParsedModule:
    """Returns the same module, whose tensors refuse to be read as NaN or infinity."""
    guarded: dict[str, Any] = {
        part: _with_finite_check(tensor) for part, tensor in parsed.tensors.items()
    }
    return replace(parsed, **guarded)


def _with_finite_check(tensor: LazyTensor) -> LazyTensor:
    def checked(values: Floats) -> Floats:
        if not np.isfinite(values).all():
            raise AdapterRefusedError(
                f"The tensor {quoted(tensor.key)} holds NaN or infinite values, so training "
                "probably diverged. Push an earlier checkpoint."
            )
        return values

    whole = tensor.map(tensor.shape, checked)
    if read_rows := tensor.read_rows:
        return replace(whole, read_rows=lambda rows: checked(read_rows(rows)))
    return whole


# The embedding and the head, whose rows an adapter may change, add to or cut short


def _token_rows(parsed: ParsedModule, original: LazyTensor, base_size: int) -> ModuleUpdate:
    """Returns the rows that differ from the base's: singly if few, or else as a replacement."""
    hidden, replacement = original.shape[1], None
    ids, rows = np.empty(0, np.int64), np.empty((0, hidden), np.float32)
    if parsed.weight:
        changed = _changed_rows(parsed.weight, original)
        if changed[:base_size].mean() > 1 / 2:
            replacement = _file_backed_zeros((base_size, hidden))
            changed[:base_size] = False
        ids = np.flatnonzero(changed)
        rows = np.empty((len(ids), hidden), np.float32)
        for span, block in parsed.weight.blocks():
            first, last = np.searchsorted(ids, [span.start, span.stop])
            rows[first:last] = block[changed[span]]
            if replacement is not None:
                replacement[span] = block[: len(replacement[span])]
    if parsed.rows:  # `unique` keeps the first of two, so the trained rows lead
        ids, order = np.unique(np.concatenate([parsed.row_ids, ids]), return_index=True)
        rows = np.concatenate([parsed.rows.read(), rows])[order]
    whole = ModuleUpdate(replacement=replacement)
    return replace(whole, row_ids=ids, rows=rows) if len(ids) else whole


def _file_backed_zeros(shape: tuple[int, int]) -> Floats:
    """Returns zeros that the kernel can page out.

    Widened from 16 bits, an embedding may outweigh the whole adapter.
    """
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=shape)


def _pad_vocabulary(update: ModuleUpdate, target: TargetModule, base_size: int) -> ModuleUpdate:
    """Pads a shortened vocabulary to the base's size. Tokens that were cut are never chosen."""
    size = target.module.shape[0]
    if size >= base_size:
        return update
    end = (0, base_size - size)
    if target.module.kind == "embedding":
        return replace(update, a=None if update.a is None else np.pad(update.a, ((0, 0), end)))
    bias = np.zeros(size, np.float32) if update.bias_delta is None else update.bias_delta
    return replace(
        update,
        b=None if update.b is None else np.pad(update.b, (end, (0, 0))),
        gain=None if update.gain is None else np.pad(update.gain, end, constant_values=1),
        bias_delta=np.pad(bias, end, constant_values=MASKED_LOGIT_BIAS),
    )


# Telling what training changed from what a trainer merely saved again


def _changed_rows(saved: LazyTensor, original: LazyTensor) -> NDArray[np.bool_]:
    """Returns a mask of the rows that training changed, which include any that were added."""
    changed = np.ones(saved.shape[0], bool)
    for (rows, ours), (_, theirs) in zip(saved.blocks(), original.blocks(), strict=True):
        changed[rows][: len(theirs)] = rows_differ(ours[: len(theirs)], theirs)
    return changed


def rows_differ(saved: Floats, original: Floats) -> NDArray[np.bool_]:
    """Returns a mask of the rows that differ by more than rounding.

    A trainer that loads the base in 16 bits saves a rounded copy of it.
    """
    within_a_row = tuple(range(1, saved.ndim))
    changed: NDArray[np.bool_] = (saved != original).any(within_a_row)
    for rounded in (_to_bfloat16, _to_float16):
        if changed.any():
            changed &= (saved != rounded(original)).any(within_a_row)
    return changed


def _to_bfloat16(values: Floats) -> Floats:
    """Rounds to the nearest bfloat16, with ties to even, as torch does."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return rounded.view(np.float32)


def _to_float16(values: Floats) -> Floats:
    return values.astype(np.float16).astype(np.float32)


# Recomputing what PiSSA, OLoRA and KaSA take out of a weight


Doubles = NDArray[np.float64]

LANCZOS_TOLERANCE = 1e-7  # float32's rounding, which the trainer's own SVD did not get below
LANCZOS_BLOCK = 16


def _removed_factors(
    residual_init: ResidualInit, weight: Floats, rank: int, scale: float
) -> tuple[Floats, Floats]:
    """Returns, as A and B, the part that an initialisation took out of a weight.

    Each method projects the weight on a few vectors, so only those are sought.
    """
    if residual_init is ResidualInit.OLORA:
        # The first columns of Q depend on the first columns of the weight alone.
        left = np.linalg.qr(weight[:, :rank].astype(np.float64)).Q.astype(np.float32)
        return left.T @ weight, left * np.float32(scale)
    is_tall = weight.shape[0] >= weight.shape[1]
    tall = weight if is_tall else weight.T
    found = (
        _top_singular_vectors(tall, rank)
        if residual_init is ResidualInit.PISSA
        else _singular_vectors(tall)[:, :rank]
    )
    vectors = found.astype(np.float32)
    images = tall @ vectors
    return (vectors.T, images) if is_tall else (images.T, vectors)


def _singular_vectors(tall: Floats) -> Doubles:
    """Returns the right singular vectors, from the smallest up. Squaring needs float64."""
    wide = tall.astype(np.float64)
    return np.linalg.eigh(wide.T @ wide).eigenvectors


def _top_singular_vectors(tall: Floats, rank: int) -> Doubles:
    """Returns the right singular vectors of the `rank` largest singular values.

    It runs block Lanczos until that has converged. A whole SVD takes ten times as long.
    """
    size, width = tall.shape[1], max(LANCZOS_BLOCK, rank // 4)
    basis, projected = np.empty((size, 0)), np.empty((0, 0))
    block = np.random.default_rng(0).standard_normal((size, width))
    while basis.shape[1] + width <= size // 2:
        for _ in range(2):  # once leaves rounding errors, which grow
            block = np.linalg.qr(block - basis @ (basis.T @ block)).Q
        basis = np.hstack([basis, block])
        image = ((tall @ block.astype(np.float32)).T @ tall).T.astype(np.float64)
        projected = np.pad(projected, (0, width))
        projected[:, -width:] = basis.T @ image
        block = image - basis @ projected[:, -width:]
        if basis.shape[1] > rank:
            values, vectors = np.linalg.eigh(projected, UPLO="U")
            residuals = np.linalg.norm(block @ vectors[-width:, -rank:], axis=0)
            if (residuals <= LANCZOS_TOLERANCE * values[-rank:]).all():
                return np.asarray(basis @ vectors[:, -rank:])
    return _singular_vectors(tall)[:, -rank:]

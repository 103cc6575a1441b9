"""Folds one module's tensors into an update, in the shape that the trainer saw."""

import tempfile
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold.checks import finite_only
from lorafleet_deployments.intake.fold.module_map import MappedModule
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ModuleTensors, ResidualInit
from lorafleet_deployments.intake.refusals import SAME_CONFIG, unsupported
from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.names import quoted
from lorafleet_store.records import VOCABULARY_KINDS, Base, Module
from lorafleet_store.tensors.canonical import MASKED_LOGIT_BIAS, Floats, ModuleUpdate

# Tells what training changed from what a trainer merely saved again.


def changed_rows(saved: LazyTensor, original: LazyTensor) -> NDArray[np.bool_]:
    """Along the first axis. Rows that the original lacks count as changed."""
    changed = np.ones(saved.shape[0], bool)
    for (rows, ours), (_, theirs) in zip(saved.blocks(), original.blocks(), strict=True):
        changed[rows][: len(theirs)] = differs(ours[: len(theirs)], theirs)
    return changed


def differs(saved: Floats, original: Floats) -> NDArray[np.bool_]:
    """Row by row. A trainer that loads the base in 16 bits saves a rounded copy of it."""
    within_a_row = tuple(range(1, saved.ndim))
    changed: NDArray[np.bool_] = (saved != original).any(within_a_row)
    for rounded in (_to_bfloat16, _to_float16):
        if changed.any():
            changed &= (saved != rounded(original)).any(within_a_row)
    return changed


def _to_bfloat16(values: Floats) -> Floats:
    """To the nearest, and ties to even, as torch rounds."""
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return rounded.view(np.float32)


def _to_float16(values: Floats) -> Floats:
    return values.astype(np.float16).astype(np.float32)


# Recomputes what PiSSA, OLoRA and KaSA take out of a weight, as a pair of factors.


Doubles = NDArray[np.float64]

TOLERANCE = 1e-7  # float32's rounding, which the trainer's own SVD did not get below
LANCZOS_BLOCK = 16


def removed(
    removal: ResidualInit, weight: Floats, rank: int, scale: float
) -> tuple[Floats, Floats]:
    """A and B. Each method projects the weight on a few vectors, so only those are sought."""
    if removal is ResidualInit.FIRST_OF_QR:
        # The first columns of Q depend on the first columns of the weight alone.
        left = np.linalg.qr(weight[:, :rank].astype(np.float64)).Q.astype(np.float32)
        return left.T @ weight, left * np.float32(scale)
    is_tall = weight.shape[0] >= weight.shape[1]
    tall = weight if is_tall else weight.T
    found = _largest(tall, rank) if removal is ResidualInit.LARGEST else _all(tall)[:, :rank]
    vectors = found.astype(np.float32)
    images = tall @ vectors
    return (vectors.T, images) if is_tall else (images.T, vectors)


def _all(tall: Floats) -> Doubles:
    """The right singular vectors, from the smallest up. Squaring needs the doubled precision."""
    wide = tall.astype(np.float64)
    return np.linalg.eigh(wide.T @ wide).eigenvectors


def _largest(tall: Floats, rank: int) -> Doubles:
    """By block Lanczos, run until it has converged. A whole SVD takes ten times as long."""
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
            if (residuals <= TOLERANCE * values[-rank:]).all():
                return np.asarray(basis @ vectors[:, -rank:])
    return _all(tall)[:, -rank:]


# The embedding and the head, whose rows an adapter may change, add to or cut short.


def with_one_vocabulary(
    placed: list[tuple[MappedModule, ModuleTensors]], base: Base
) -> list[tuple[MappedModule, ModuleTensors]]:
    """Gives both modules the size that the trainer resized them to, which no config records."""
    ours = [(site, draft) for site, draft in placed if site.module.kind in VOCABULARY_KINDS]
    size = _size(ours, base)
    if size == base.vocab_size:
        return placed
    seen = {site.paths[0] for site, _ in ours}
    unseen = [
        (MappedModule(module, (path,)), ModuleTensors())
        for path, module in base.modules.items()
        if module.kind in VOCABULARY_KINDS and path not in seen
    ]
    return [(_resized(site, size), draft) for site, draft in placed + unseen]


def _size(placed: list[tuple[MappedModule, ModuleTensors]], base: Base) -> int:
    for site, draft in placed:
        factor, axis = (draft.a, 1) if site.module.kind == "embedding" else (draft.b, 0)
        for tensor, tokens_axis in [(draft.weight, 0), (factor, axis)]:
            # Resizing to the tokenizer's length cuts off padding. Any shorter is another model's.
            if tensor and len(tensor.shape) == 2:
                size = tensor.shape[tokens_axis]
                return size if size >= (base.num_tokens or base.vocab_size) else base.vocab_size
    return max([base.vocab_size, *(row + 1 for _, draft in placed for row in draft.row_ids)])


def _resized(site: MappedModule, size: int) -> MappedModule:
    if site.module.kind not in VOCABULARY_KINDS:
        return site
    shape = (size, site.module.shape[1])
    return replace(site, module=site.module.model_copy(update={"shape": shape}))


def require_rows(draft: ModuleTensors, site: MappedModule, base: Base) -> None:
    size, (path,) = site.module.shape[0], site.paths
    if max(draft.row_ids, default=0) >= size:
        raise AdapterRefusedError(
            f"The adapter trains a token beyond the {size} rows of its {path}. {SAME_CONFIG}"
        )
    added = size - base.vocab_size
    has_rows = draft.weight or sum(row >= base.vocab_size for row in draft.row_ids) == added
    if added > 0 and not (has_rows and (draft.bias or not site.module.has_bias)):
        raise AdapterRefusedError(
            f"The adapter has more tokens than the {base.vocab_size} of {base.id}, and no rows for "
            f"them in {path}. If this is its base, list the embedding and the head in "
            "modules_to_save, or save with save_embedding_layers=True."
        )


def token_rows(draft: ModuleTensors, original: LazyTensor, base_size: int) -> ModuleUpdate:
    """The rows that differ from the base's: one by one if they are few, or else as a whole."""
    hidden, replacement = original.shape[1], None
    ids, rows = np.empty(0, np.int64), np.empty((0, hidden), np.float32)
    if draft.weight:
        changed = changed_rows(draft.weight, original)
        if changed[:base_size].mean() > 1 / 2:
            replacement = _file_backed((base_size, hidden))
            changed[:base_size] = False
        ids = np.flatnonzero(changed)
        rows = np.empty((len(ids), hidden), np.float32)
        for span, block in draft.weight.blocks():
            first, last = np.searchsorted(ids, [span.start, span.stop])
            rows[first:last] = block[changed[span]]
            if replacement is not None:
                replacement[span] = block[: len(replacement[span])]
    if draft.rows:  # `unique` keeps the first of two, so the trained rows lead
        ids, order = np.unique(np.concatenate([draft.row_ids, ids]), return_index=True)
        rows = np.concatenate([draft.rows.read(), rows])[order]
    whole = ModuleUpdate(replacement=replacement)
    return replace(whole, row_ids=ids, rows=rows) if len(ids) else whole


def _file_backed(shape: tuple[int, int]) -> Floats:
    """Zeros that the kernel can page out: widened from 16 bits, they may outweigh the adapter."""
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=shape)


def padded(update: ModuleUpdate, site: MappedModule, base_size: int) -> ModuleUpdate:
    """A shortened vocabulary at the base's size. The tokens that were cut are never chosen."""
    size = site.module.shape[0]
    if size >= base_size:
        return update
    end = (0, base_size - size)
    if site.module.kind == "embedding":
        return replace(update, a=None if update.a is None else np.pad(update.a, ((0, 0), end)))
    bias = np.zeros(size, np.float32) if update.bias_delta is None else update.bias_delta
    return replace(
        update,
        b=None if update.b is None else np.pad(update.b, (end, (0, 0))),
        gain=None if update.gain is None else np.pad(update.gain, end, constant_values=1),
        bias_delta=np.pad(bias, end, constant_values=MASKED_LOGIT_BIAS),
    )


# One module's update, in the shape that the trainer saw.


@np.errstate(all="ignore")  # the results are checked instead
def fold_module(
    draft: ModuleTensors, site: MappedModule, base: Base, weights: BaseWeights
) -> ModuleUpdate:
    draft, original = finite_only(draft), site.weight(weights)
    update = replace(_factors(draft, site, original), bias_delta=_bias_delta(draft, site, weights))
    if site.module.kind in VOCABULARY_KINDS:
        own = token_rows(draft, original, base.vocab_size)
        update = replace(update, replacement=own.replacement, row_ids=own.row_ids, rows=own.rows)
        return padded(update, site, base.vocab_size)
    if draft.weight and changed_rows(draft.weight, original).any():
        _require_changeable(site, draft.weight)
        return replace(update, replacement=draft.weight.read())
    return update


def _factors(draft: ModuleTensors, site: MappedModule, original: LazyTensor) -> ModuleUpdate:
    if not (draft.a and draft.b):
        return ModuleUpdate()
    a, b = draft.a.read(), _scaled(draft.b, draft.scale)
    if draft.removal and not draft.weight:  # a saved weight has had its part taken out already
        taken_a, taken_b = removed(draft.removal, original.read(), len(a), draft.scale)
        a, b = np.vstack([a, taken_a]), np.hstack([b, -taken_b])
    if not draft.magnitude:
        return ModuleUpdate(a, b)
    gain = draft.magnitude.read() / dora_norms(draft.weight or original, a, b, site.module)
    b *= gain[:, None]
    if not np.isfinite(b).all():
        raise AdapterRefusedError(
            f"DoRA's magnitude {quoted(draft.magnitude.key)} is divided by a norm of zero, or "
            "overflows. Push an earlier checkpoint."
        )
    return ModuleUpdate(a, b, gain)


def _scaled(tensor: LazyTensor, scale: float) -> Floats:
    values = tensor.read() * np.float32(scale)
    if not np.isfinite(values).all():
        raise AdapterRefusedError(
            f"The tensor {quoted(tensor.key)} overflows float32 at the scale {scale:g}. "
            "Check the alpha or the scale that was saved with it."
        )
    return values


def dora_norms(weight: LazyTensor, a: Floats, b: Floats, module: Module) -> Floats:
    """Of W + B A, for each output. An embedding's outputs are its columns."""
    squares = np.zeros(len(b))
    for rows, block in weight.blocks():
        if module.kind == "embedding":
            squares += np.square(block + (b @ a[:, rows]).T).sum(0, dtype=np.float64)
        else:
            squares[rows] = np.square(block + b[rows] @ a).sum(1, dtype=np.float64)
    return np.sqrt(squares).astype(np.float32)


def _bias_delta(draft: ModuleTensors, site: MappedModule, weights: BaseWeights) -> Floats | None:
    delta = _scaled(draft.b_bias, draft.scale) if draft.b_bias else None
    if draft.bias:
        saved = draft.bias.read()
        original = site.bias(weights)[: len(saved)]
        original = np.pad(original, (0, len(saved) - len(original)))  # for added tokens
        if differs(saved, original).any():
            _require_changeable(site, draft.bias)
            return saved - original + (0 if delta is None else delta)
    return delta


def _require_changeable(site: MappedModule, tensor: LazyTensor) -> None:
    if site.module.kind == "other":
        feature = "a fully trained module of a rare kind, such as a table of positions"
        raise unsupported(feature, f"the tensor {quoted(tensor.key)}")

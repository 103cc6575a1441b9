"""The embedding and the head, whose rows an adapter may change, add to or cut short."""

import tempfile
from dataclasses import replace

import numpy as np

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.draft import Draft, Stored
from lorafleet_store.formats.folding.copies import changed_rows
from lorafleet_store.formats.folding.sites import Site
from lorafleet_store.formats.messages import SAME_CONFIG
from lorafleet_store.formats.update import NEVER, Floats, Update
from lorafleet_store.records import BY_TOKEN, Base


def with_one_vocabulary(placed: list[tuple[Site, Draft]], base: Base) -> list[tuple[Site, Draft]]:
    """Gives both modules the size that the trainer resized them to, which no config records."""
    ours = [(site, draft) for site, draft in placed if site.module.kind in BY_TOKEN]
    size = _size(ours, base)
    if size == base.vocab_size:
        return placed
    seen = {site.paths[0] for site, _ in ours}
    unseen = [
        (Site(module, (path,)), Draft())
        for path, module in base.modules.items()
        if module.kind in BY_TOKEN and path not in seen
    ]
    return [(_resized(site, size), draft) for site, draft in placed + unseen]


def _size(placed: list[tuple[Site, Draft]], base: Base) -> int:
    for site, draft in placed:
        factor, axis = (draft.a, 1) if site.module.kind == "embedding" else (draft.b, 0)
        for tensor, tokens_axis in [(draft.weight, 0), (factor, axis)]:
            # Resizing to the tokenizer's length cuts off padding. Any shorter is another model's.
            if tensor and len(tensor.shape) == 2:
                size = tensor.shape[tokens_axis]
                return size if size >= (base.num_tokens or base.vocab_size) else base.vocab_size
    return max([base.vocab_size, *(row + 1 for _, draft in placed for row in draft.row_ids)])


def _resized(site: Site, size: int) -> Site:
    if site.module.kind not in BY_TOKEN:
        return site
    shape = (size, site.module.shape[1])
    return replace(site, module=site.module.model_copy(update={"shape": shape}))


def require_rows(draft: Draft, site: Site, base: Base) -> None:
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


def token_rows(draft: Draft, original: Stored, base_size: int) -> Update:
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
    whole = Update(replacement=replacement)
    return replace(whole, row_ids=ids, rows=rows) if len(ids) else whole


def _file_backed(shape: tuple[int, int]) -> Floats:
    """Zeros that the kernel can page out: widened from 16 bits, they may outweigh the adapter."""
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=shape)


def padded(update: Update, site: Site, base_size: int) -> Update:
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
        bias_delta=np.pad(bias, end, constant_values=NEVER),
    )

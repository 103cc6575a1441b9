"""Decides what becomes of the tokens that an adapter adds, by whether it can do without them.

A frozen row does not settle that, since LoRA can learn to say a token whose row it never changed.
So each token needs a reason why no answer has it.
"""

from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.fold.checks import TargetedModules
from lorafleet_deployments.intake.fold.module_map import TargetModule
from lorafleet_deployments.intake.metadata.text_format import AdapterText
from lorafleet_deployments.intake.parsed_adapter import LazyTensor, ParsedModule
from lorafleet_deployments.intake.refusals import unsupported
from lorafleet_store.records import VOCABULARY_KINDS, Base

# How far from the mean a row may be, as a share of the usual distance. Rounding it to 16 bits moves
# it less, and any initialisation with noise moves it far more.
MEAN_TOLERANCE = 0.01


class AddedTokens(Enum):
    NONE = auto()
    NEEDED = auto()
    UNUSED = auto()  # they are stored, and an engine may leave them out
    DROPPED = auto()  # unused, and their rows were not all saved


def classify_added_tokens(targeted: TargetedModules, text: AdapterText, base: Base) -> AddedTokens:
    """Returns what becomes of the added tokens. Refuses needed ones that have no rows."""
    ends, size = _vocabulary(targeted, base)
    if size <= base.vocab_size:
        return AddedTokens.NONE
    lacking = [t.paths[0] for t, parsed in ends if not _has_added_rows(parsed, t, base)]
    table = _per_layer_embedding(base)
    if _are_unused(range(base.vocab_size, size), {t.module.kind: p for t, p in ends}, text):
        return AddedTokens.DROPPED if lacking or table else AddedTokens.UNUSED
    if table:
        feature = "added tokens on a base with an embedding for each layer"
        raise unsupported(feature, f"they have no rows in {table}")
    if lacking:
        raise AdapterRefusedError(
            f"The adapter has more tokens than the {base.vocab_size} of {base.id}, and no rows for "
            f"them in {lacking[0]}. If this is its base, list the embedding and the head in "
            "modules_to_save, or save with save_embedding_layers=True."
        )
    return AddedTokens.NEEDED


def require_rows_if_resized(targeted: TargetedModules, trained_size: int, base: Base) -> None:
    """Refuses an adapter whose tensors do not show that its vocabulary was resized."""
    if trained_size not in (base.vocab_size, _vocabulary(targeted, base)[1]):
        raise AdapterRefusedError(
            f"The model has {trained_size} tokens and {base.id} has {base.vocab_size}, but its "
            "embeddings were not sent. If it was resized, push the result of PEFT's "
            "get_peft_model_state_dict(model, save_embedding_layers=True), with its config."
        )


def require_only_base_tokens(targeted: TargetedModules, base: Base) -> None:
    """Refuses a push from memory that has rows for tokens of a tokenizer that it did not send."""
    ends, size = _vocabulary(targeted, base)
    known = base.num_tokens or base.vocab_size
    trains_others = any(row >= known for _, parsed in ends for row in parsed.row_ids)
    if trains_others or size not in (known, base.vocab_size):
        raise AdapterRefusedError(
            f"The adapter has rows for more than the {known} tokens of the tokenizer of {base.id}, "
            "and nothing says what they stand for. Give push() the tokenizer that it was trained "
            "with, as tokenizer=."
        )


def _vocabulary(targeted: TargetedModules, base: Base) -> tuple[TargetedModules, int]:
    """Returns the modules that have a row for each token, and how many rows that is."""
    ends = [(t, parsed) for t, parsed in targeted if t.module.kind in VOCABULARY_KINDS]
    return ends, max((target.module.shape[0] for target, _ in ends), default=base.vocab_size)


def _per_layer_embedding(base: Base) -> str | None:
    """Returns the path of Gemma 4's second table of tokens, to which no adapter can add."""
    return next((path for path in base.modules if path.endswith("embed_tokens_per_layer")), None)


def _has_added_rows(parsed: ParsedModule, target: TargetModule, base: Base) -> bool:
    num_added = target.module.shape[0] - base.vocab_size
    has_rows = parsed.weight or sum(row >= base.vocab_size for row in parsed.row_ids) == num_added
    return bool(has_rows and (parsed.bias or not target.module.has_bias))


def _are_unused(added: range, ends: dict[str, ParsedModule], text: AdapterText) -> bool:
    """Returns whether neither the adapter's chats nor its answers need any of these tokens."""
    for parsed in ends.values():
        if parsed.rows or parsed.trains_weight:
            return False
        if (parsed.magnitude or parsed.residual_init) and not parsed.weight:
            return False  # the missing rows had a part in the others' update
    if any(token in added for token in text.ids_in_use()):
        return False

    has_factors = any(parsed.a for parsed in ends.values())
    if has_factors and not text.tokenizer:
        return False  # they may have been trained, and nothing says what they are
    # Rows without a token only round the size up, and trainers leave the pad out of the loss.
    words = [token for token in text.new_tokens if token in added and token != text.pad_id]
    if not words:
        return True
    head = ends["head"]
    if has_factors or not head.weight:
        return False
    # A logit that is the mean of the others is never the largest, whatever the hidden state.
    places = [token - added.start for token in words]
    tensors = filter(None, (head.weight, head.bias))
    return all(_equal_to_mean(tensor, added.start)[places].all() for tensor in tensors)


@np.errstate(all="ignore")  # folding refuses values that are not finite
def _equal_to_mean(tensor: LazyTensor, num_old: int) -> NDArray[np.bool_]:
    """Returns a mask of the rows after the first `num_old` that are the mean of those."""
    total, squares, new = np.zeros(1), 0.0, []
    for rows, block in tensor.blocks():
        old, added = np.split(block.reshape(len(block), -1), [max(num_old - rows.start, 0)])
        total = total + old.sum(0, dtype=np.float64)
        squares += np.square(old).sum(dtype=np.float64)
        new.append(added.copy())  # a view would keep its whole block
    mean = total / num_old
    variance = squares / num_old - mean @ mean
    return np.asarray(np.square(np.concatenate(new) - mean).sum(1) <= MEAN_TOLERANCE**2 * variance)

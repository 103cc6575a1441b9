"""An adapter's maths for one module. It imports only numpy, so kernels' checks can use it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MASKED_LOGIT_BIAS = -1e4  # the head's bias_delta for a token that the trainer removed

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class ModuleUpdate:
    """What an adapter changes in one module: y = gain * (W x) + B A x + bias + bias_delta.

    The trainer's scale is folded into B, and each module has its own rank.

    `replacement` and `rows` apply first, and give the W of the equation. An embedding gives
    gain * W[t] + B A[:, t], before the model scales it. Added tokens have rows in both the
    embedding and the head, whose factors and vectors then cover them. A tied pair is two modules.
    """

    a: Floats | None = None  # [rank, in]; [rank, vocabulary] on an embedding; experts lead
    b: Floats | None = None  # [out, rank]
    gain: Floats | None = None  # [out]; [hidden] on an embedding
    bias_delta: Floats | None = None  # [out]
    replacement: Floats | None = None  # stands in for the module's weight, in its shape
    row_ids: NDArray[np.int64] | None = None  # [n], rising; those past W are added tokens
    rows: Floats | None = None  # [n, hidden]; stand in for those rows of W

    def up_to_token(self, size: int, is_embedding: bool) -> "ModuleUpdate":
        """Returns the update of an embedding or a head for its first `size` tokens alone."""
        parts = dict(vars(self))
        if self.row_ids is not None and self.rows is not None:
            count = np.searchsorted(self.row_ids, size)
            parts["row_ids"], parts["rows"] = (
                (self.row_ids[:count], self.rows[:count]) if count else (None, None)
            )
        for name in ("a",) if is_embedding else ("b", "gain", "bias_delta"):
            if parts[name] is not None:
                parts[name] = parts[name][:, :size] if is_embedding else parts[name][:size]
        return ModuleUpdate(**parts)


def num_kept_tokens(bias_delta: Floats) -> int:
    """Returns how many tokens the head's `bias_delta` has before those that the trainer removed."""
    return len(np.trim_zeros(bias_delta - MASKED_LOGIT_BIAS, "b"))

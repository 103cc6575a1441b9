"""What a recorded step is made of. Each tensor's first dimension is the step's rows.

Only attention looks at other rows than its own. A tensor's last dimension is contiguous.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

Function = Literal["add", "multiply", "silu", "gelu"]  # GELU by its tanh form
ROW_SLACK = 32  # values after each row of a product, which kernels may overwrite


@dataclass(frozen=True)
class Product:
    y: Tensor  # [rows, out]
    weight: Any  # packed
    module: int
    bias: Tensor | None = None


@dataclass(frozen=True)
class Products:
    """Linear layers that have one input, with each row's adapter."""

    x: Tensor  # [rows, in]
    products: list[Product]


@dataclass(frozen=True)
class Normalise:
    """RMS norm, or layer norm if it is centred."""

    x: Tensor  # [rows, groups, width]
    y: Tensor
    weight: Tensor
    bias: Tensor | None
    epsilon: float
    is_centred: bool = False


class Scoring(NamedTuple):
    """How an attention layer scores a key: cap * tanh(scale * q·k / cap), within its window."""

    scale: float
    cap: float | None = None
    window: int | None = None  # tokens, the query's own included


@dataclass(frozen=True)
class Attend:
    query: Tensor  # [rows, heads, size], with each row's heads end to end
    key: Tensor
    value: Tensor
    y: Tensor
    scoring: Scoring
    cache: Any


@dataclass(frozen=True)
class Map:
    """Element by element. A function of one value ignores `b`."""

    function: Function
    a: Tensor  # [rows, groups, width]
    b: Tensor
    y: Tensor


Operation = Products | Normalise | Attend | Map

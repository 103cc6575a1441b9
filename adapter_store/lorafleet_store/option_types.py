"""The ranges of the sampling options that both a request and a version's defaults may set.

This does not import pydantic, since engines import it, and their check on a GPU runs without that.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class Bounds:
    """Annotates a number with limits, which pydantic then enforces."""

    ge: float | None = None
    le: float | None = None
    lt: float | None = None

    def __get_pydantic_core_schema__(
        self, source: Any, handler: Callable[[Any], dict[str, Any]]
    ) -> dict[str, Any]:
        return handler(source) | {name: v for name, v in asdict(self).items() if v is not None}


Temperature = Annotated[float, Bounds(ge=0, le=100)]
TopK = Annotated[int, Bounds(ge=-1, lt=2**31)]  # 0 and -1 mean all, as other servers have it
Probability = Annotated[float, Bounds(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Bounds(ge=0.01, le=100)]

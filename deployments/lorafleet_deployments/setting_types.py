"""The kinds of value that settings take."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field


def _whole_size(value: Any) -> Any:
    """Pydantic reads as much as it can, so it would take 1,500MB for one byte."""
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"\d+(\.\d+)? ?([kmgt]i?)?b?", value, re.IGNORECASE):
        raise ValueError(f"write a size as 1500MB or 1.5GiB, not {value!r}")
    return value + "B" if value[-1] in "kKmMgGtTi" else value  # Kubernetes writes 200Gi


def _as_text(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError("put it in quotes, or YAML takes it for a number")
    return str(value).lower() if isinstance(value, bool) else value


Size = Annotated[ByteSize, BeforeValidator(_whole_size), Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Text = Annotated[str, BeforeValidator(_as_text)]

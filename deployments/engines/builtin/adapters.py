"""From a canonical file to the factors that the kernels pack, refusing what they don't apply."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from adapter_store.formats import canonical
from deployments.engines.builtin.kernels.interface import Factors
from lorafleet.errors import AdapterRefusedError


def read_factors(file: Path, shapes: Mapping[str, tuple[int, int]]) -> list[Factors | None]:
    """Return an entry for each of the base's linear layers, in the order of `shapes`."""
    adapter = canonical.Adapter(file)
    if adapter.header.activation_tokens:
        raise AdapterRefusedError("The built-in engine does not apply activation tokens.")
    factors = {
        module: _checked(module, update, shapes.get(module)) for module, update in adapter.items()
    }
    return [factors.get(module) for module in shapes]


def _checked(module: str, update: canonical.Update, shape: tuple[int, int] | None) -> Factors:
    for part, tensor in vars(update).items():
        if tensor is not None and part not in ("a", "b"):
            raise AdapterRefusedError(f"The built-in engine does not apply the {part} of {module}.")
    if shape is None:
        raise AdapterRefusedError(
            f"The built-in engine adapts only the decoder's linear layers, and {module} is not one."
        )
    a, b = update.a, update.b
    if a is None or b is None:
        raise AdapterRefusedError(f"{module} has only one of its two factors.")
    if a.ndim != 2 or not len(a) or a.shape[1] != shape[1] or b.shape != (shape[0], len(a)):
        raise AdapterRefusedError(
            f"The factors of {module} are {a.shape} and {b.shape}, which do not fit {shape}."
        )
    if a.dtype != np.float32 or b.dtype != np.float32:
        raise AdapterRefusedError(f"The factors of {module} are not float32.")
    return Factors(torch.from_numpy(a), torch.from_numpy(b))

"""The canonical form: one safetensors file, and the only thing that replicas load.

A module computes  y = gain * (W x) + B A x + b + bias_delta,  with the trainer's scale folded
into B. The header names the tenant, the base and the text format, so the file's SHA-256 is a
digest of everything that decides an answer.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from adapter_store.records import Base, Feature, Record, TextFormat
from lorafleet.errors import ConfigurationError

FORMAT_VERSION = 1

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Update:
    """What an adapter changes in one module. Each module has its own rank."""

    a: Floats | None = None  # [rank, in]; [rank, vocabulary] on an embedding; experts lead
    b: Floats | None = None  # [out, rank]
    gain: Floats | None = None  # [out]
    bias_delta: Floats | None = None  # [out]
    replacement: Floats | None = None  # stands in for W: a norm, an embedding or a head
    row_ids: NDArray[np.int64] | None = None  # [n]; ids past the vocabulary are added tokens
    rows: Floats | None = None  # [n, hidden]; stand in for those rows of W


# The factors carry PEFT's names, so that engines which read PEFT files take this one as it is.
SUFFIXES = {
    "a": ".lora_A.weight",
    "b": ".lora_B.weight",
    "gain": ".gain",
    "bias_delta": ".bias_delta",
    "replacement": ".replacement",
    "row_ids": ".row_ids",
    "rows": ".rows",
}
FEATURE_OF_FACTORS = {
    "embedding": Feature.EMBEDDING,
    "head": Feature.HEAD,
    "experts": Feature.EXPERTS,
}
FEATURE_OF_PART = {
    "gain": Feature.GAIN,
    "bias_delta": Feature.BIAS,
    "replacement": Feature.REPLACEMENT,
    "rows": Feature.ROWS,
}


class Header(Record):
    format_version: int = FORMAT_VERSION
    tenant: str
    base_fingerprint: str
    text: TextFormat | None = None  # None: the base's
    activation_tokens: tuple[int, ...] = ()  # it applies from their last occurrence onward


@dataclass(frozen=True)
class Adapter:
    header: Header
    updates: dict[str, Update] = field(repr=False)  # by the base's module path

    @property
    def rank(self) -> int:
        return max((u.a.shape[-2] for u in self.updates.values() if u.a is not None), default=0)

    def features(self, base: Base) -> frozenset[Feature]:
        found = {Feature.ACTIVATION} if self.header.activation_tokens else set()
        for module, update in self.updates.items():
            kind = base.modules[module].kind
            if update.a is not None and kind in FEATURE_OF_FACTORS:
                found.add(FEATURE_OF_FACTORS[kind])
            found.update(f for p, f in FEATURE_OF_PART.items() if getattr(update, p) is not None)
        return frozenset(found)


def write(adapter: Adapter, path: Path) -> None:
    """Equal adapters give equal bytes."""
    tensors = {
        module + suffix: np.ascontiguousarray(tensor)
        for module, update in adapter.updates.items()
        for part, suffix in SUFFIXES.items()
        if (tensor := getattr(update, part)) is not None
    }
    # One entry only: safetensors writes several in an order that changes from run to run.
    save_file(tensors, path, {"lorafleet": adapter.header.model_dump_json()})


def read(path: Path) -> Adapter:
    parts: dict[str, dict[str, Any]] = {}
    with safe_open(path, framework="numpy") as file:
        header = Header.model_validate_json(file.metadata()["lorafleet"])
        if header.format_version > FORMAT_VERSION:
            raise ConfigurationError(
                f"This adapter is stored in format {header.format_version}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade lorafleet."
            )
        for name in file.keys():  # noqa: SIM118 (not a mapping)
            part, suffix = next(item for item in SUFFIXES.items() if name.endswith(item[1]))
            parts.setdefault(name.removesuffix(suffix), {})[part] = file.get_tensor(name)
    return Adapter(header, {module: Update(**tensors) for module, tensors in parts.items()})

"""The canonical form of an adapter: one safetensors file, which is all that replicas load.

It holds a `ModuleUpdate` for each module. The header names the tenant, the base and the text
format, so the file's SHA-256 is a digest of everything that decides an answer.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field
from safetensors import SafetensorError

from lorafleet.errors import ConfigurationError, CorruptDataError
from lorafleet_store.records import (
    FEATURE_OF_FACTORS,
    LATENT_PROJECTION,
    VOCABULARY_KINDS,
    Base,
    Feature,
    Module,
    Record,
    TextFormat,
)
from lorafleet_store.tensors.module_update import ModuleUpdate, num_kept_tokens
from lorafleet_store.tensors.safetensors_io import (
    SafetensorsFile,
    TensorSpec,
    stream_safetensors,
    write_safetensors,
)

FORMAT_VERSION = 1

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
PARTS = {suffix: part for part, suffix in SUFFIXES.items()}
FEATURE_OF_PART = {
    "gain": Feature.GAIN,
    "bias_delta": Feature.BIAS,
    "replacement": Feature.REPLACEMENT,
    "rows": Feature.ROWS,
}

ModuleShapes = dict[str, dict[str, tuple[int, ...]]]  # by module, and then by part


class CanonicalHeader(Record):
    """The metadata of a canonical file."""

    format_version: int = FORMAT_VERSION
    tenant: str
    base_fingerprint: str
    text: TextFormat | None = None  # None: the base's
    activation_tokens: tuple[int, ...] = ()  # it applies from their last occurrence onward
    # It adds tokens, and needs none of them. Left out if false, so that older digests hold.
    has_unused_tokens: bool = Field(False, exclude_if=lambda value: not value)


class CanonicalAdapter(Mapping[str, ModuleUpdate]):
    """A canonical file's updates, by the base's module path. Each is read when asked for."""

    def __init__(self, path: Path, *, is_mapped: bool = False) -> None:
        self.shapes: ModuleShapes = {}
        try:
            self.file = SafetensorsFile(path, is_mapped=is_mapped)
            self.header = _parse_header(self.file.metadata["lorafleet"])
            for name, shape in self.file.shapes.items():
                start = name.rindex(".", 0, len(name.removesuffix(".weight")))
                self.shapes.setdefault(name[:start], {})[PARTS[name[start:]]] = shape
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise CorruptDataError(f"{path.name} is not a canonical adapter: {error!r}") from error

    def __getitem__(self, module: str) -> ModuleUpdate:
        return ModuleUpdate(**{part: self.read(module, part) for part in self.shapes[module]})

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)

    def __contains__(self, module: object) -> bool:
        return module in self.shapes

    def read(self, module: str, part: str) -> Any:
        """Reads one tensor. `part` is the name of a field of `ModuleUpdate`."""
        return self.file.read(module + SUFFIXES[part])

    @property
    def rank(self) -> int:
        """The largest rank among its modules."""
        return max((parts["a"][-2] for parts in self.shapes.values() if "a" in parts), default=0)

    def features(self, base: Base) -> frozenset[Feature]:
        """Returns what the adapter needs of an engine, beyond plain LoRA."""
        found = {Feature.ACTIVATION} if self.header.activation_tokens else set()
        for module, parts in self.shapes.items():
            kind = base.modules[module].kind
            if "a" in parts and kind in FEATURE_OF_FACTORS:
                found.add(FEATURE_OF_FACTORS[kind])
            if "a" in parts and module.endswith(LATENT_PROJECTION):
                found.add(Feature.LATENT)
            for part in parts.keys() & FEATURE_OF_PART.keys():
                resizing = self.resizing_feature(module, part, base.modules[module])
                found.add(resizing or FEATURE_OF_PART[part])
        return frozenset(found)

    def resizing_feature(self, path: str, part: str, module: Module) -> Feature | None:
        """Returns the feature of a tensor that only resizes the vocabulary, or else None."""
        size, has_unused = module.shape[0], self.header.has_unused_tokens
        if module.kind in VOCABULARY_KINDS and part in ("rows", "row_ids"):
            is_unused = has_unused and self.read(path, "row_ids").min() >= size
            return Feature.UNUSED_TOKENS if is_unused else None
        if module.kind == "head" and part == "bias_delta":
            delta = self.read(path, part)
            if (kept := num_kept_tokens(delta)) < size and not delta[:kept].any():
                return Feature.CUT_VOCABULARY
            if has_unused and not delta[:size].any():
                return Feature.UNUSED_TOKENS
        return None

    def vocab_size(self, base: Base) -> int:
        """Returns the size of the vocabulary, with the adapter's added tokens."""
        with_rows = (module for module, parts in self.shapes.items() if "row_ids" in parts)
        return max([base.vocab_size, *(int(self.read(m, "row_ids").max()) + 1 for m in with_rows)])


def file_order(modules: Iterable[str]) -> list[str]:
    """Sorts modules that have only factors as a canonical file does."""
    return sorted(modules, key=lambda module: module + SUFFIXES["a"])


def write_canonical(
    header: CanonicalHeader,
    updates: Iterable[tuple[str, ModuleUpdate]],
    path: Path,
    shapes: ModuleShapes | None = None,
) -> str:
    """Writes a canonical file, with one update in memory at a time, and returns its digest.

    Equal input gives equal bytes. It takes one pass instead of two if the updates have only
    factors, come in `file_order`, and their `shapes` are given.
    """
    tensors = (
        (module + suffix, tensor)
        for module, update in updates
        for part, suffix in SUFFIXES.items()
        if (tensor := getattr(update, part)) is not None
    )
    metadata = {"lorafleet": header.model_dump_json()}
    if not shapes:
        return write_safetensors(tensors, metadata, path)
    layout = [
        TensorSpec(module + SUFFIXES[part], np.dtype(np.float32), shape)
        for module, parts in shapes.items()
        for part, shape in parts.items()
    ]
    return stream_safetensors(layout, tensors, metadata, path)


def _parse_header(stored: str) -> CanonicalHeader:
    header = CanonicalHeader.model_validate_json(stored)
    if header.format_version > FORMAT_VERSION:
        raise ConfigurationError(
            f"This adapter is stored in format {header.format_version}, and this release "
            f"reads up to {FORMAT_VERSION}. Upgrade lorafleet."
        )
    return header

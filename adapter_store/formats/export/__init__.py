"""Writes a stored adapter back out, in a format that other programs load."""

from pathlib import Path
from typing import Literal

from adapter_store.base_weights import BaseWeights
from adapter_store.formats.canonical import Adapter
from adapter_store.records import Base
from lorafleet.errors import InvalidRequestError

Format = Literal["peft", "gguf", "litert"]


def export(
    format: Format,
    adapter: Adapter,
    base: Base,
    weights: BaseWeights,
    tokenizer: Path,
    folder: Path,
) -> None:
    """Fills the folder, or raises InvalidRequestError if the format cannot hold the adapter."""
    raise InvalidRequestError(f"There is no writer for {format}.")

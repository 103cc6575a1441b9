"""Writes a stored adapter back out, in a format that other programs load."""

from pathlib import Path
from typing import Literal

from lorafleet_store.base_weights import BaseWeights
from lorafleet_store.formats.canonical import Adapter
from lorafleet_store.records import Base

Format = Literal["peft", "gguf", "litert"]


def export(
    format: Format,
    adapter: Adapter,
    base: Base,
    weights: BaseWeights,
    tokenizer: Path,
    folder: Path,
) -> None:
    """Fills the folder, or raises InvalidRequestError if the format cannot hold the adapter.

    `tokenizer` is the tokenizer.json that the adapter uses. Neither that error nor
    WeightsNeededError leaves a file behind. Each writer's library is imported only when needed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    match format:
        case "peft":
            from lorafleet_store.formats.export import peft, text

            peft.write(adapter, base, weights, folder)
            if adapter.header.text:
                text.write(adapter.header.text, base.text, tokenizer, folder)
        case "gguf":
            from lorafleet_store.formats.export import llama_cpp

            llama_cpp.write(adapter, base, folder / "adapter.gguf")
        case "litert":
            from lorafleet_store.formats.export import litert

            litert.write(adapter, base, folder / "adapter.tflite")

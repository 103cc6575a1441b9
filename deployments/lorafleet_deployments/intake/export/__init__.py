"""Writes a stored adapter back out, in a format that other programs load."""

from pathlib import Path
from typing import Literal

from lorafleet_deployments.models.weights import BaseWeights
from lorafleet_store.records import Base
from lorafleet_store.tensors.canonical import CanonicalAdapter

ExportFormat = Literal["peft", "gguf", "litert"]


def export(
    format: ExportFormat,
    adapter: CanonicalAdapter,
    base: Base,
    weights: BaseWeights,
    tokenizer: Path,
    folder: Path,
) -> None:
    """Writes the adapter to `folder`. Raises InvalidRequestError if the format cannot hold it.

    `tokenizer` is the tokenizer.json that the adapter uses. Neither that error nor
    WeightsNeededError leaves a file behind. Each writer's library is imported only when needed.
    """
    folder.mkdir(parents=True, exist_ok=True)
    match format:
        case "peft":
            from lorafleet_deployments.intake.export import peft

            peft.write(adapter, base, weights, folder)
            if adapter.header.text:
                peft.write_text_files(adapter.header.text, base.text, tokenizer, folder)
        case "gguf":
            from lorafleet_deployments.intake.export import gguf

            gguf.write(adapter, base, folder / "adapter.gguf")
        case "litert":
            from lorafleet_deployments.intake.export import litert

            litert.write(adapter, base, folder / "adapter.tflite")

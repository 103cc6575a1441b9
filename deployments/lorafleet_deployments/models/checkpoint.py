"""Lists a base's stored tensors, whatever the format of its files. It does not import torch."""

from functools import partial
from pathlib import Path
from typing import Any

from lorafleet_deployments.models import bitsandbytes, gguf, mxfp4
from lorafleet_deployments.models.files import weight_files
from lorafleet_deployments.models.gguf.source import linked_files
from lorafleet_deployments.models.stored import PlainTensor, StoredTensor
from lorafleet_store.tensors.safetensors_io import SafetensorsFile

READABLE_METHODS = (bitsandbytes.METHOD, gguf.METHOD, mxfp4.METHOD)  # of quantization


def method_of(quantization_config: dict[str, Any]) -> str | None:
    """Returns the name of the method that a checkpoint states, if any."""
    is_modelopt = quantization_config.keys() & {"producer", "quantization"}  # its file names none
    method: str | None = quantization_config.get(
        "quant_method", "modelopt" if is_modelopt else None
    )
    return method


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors by the names that an unquantized checkpoint of transformers' has."""
    if linked_files(folder):
        from lorafleet_deployments.models.gguf import folder as gguf_folder  # slow to import

        return gguf_folder.stored_tensors(folder)
    shards = [SafetensorsFile(folder / name) for name in weight_files(folder)]
    files = {key: file for file in shards for key in file.shapes}
    quantized = bitsandbytes.take_weights(files) | mxfp4.take_weights(files)
    return quantized | {
        key: PlainTensor(file.dtype(key), file.shapes[key], partial(file.read_rows, key), file.path)
        for key, file in files.items()
    }

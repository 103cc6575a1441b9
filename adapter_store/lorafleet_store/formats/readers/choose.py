"""Chooses the reader of a weights file by its content, since names are often wrong."""

from collections.abc import Callable, Collection
from pathlib import PurePosixPath

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.containers.npz_file import open_npz
from lorafleet_store.formats.containers.sniff import Container, sniff
from lorafleet_store.formats.containers.tensors import open_tensors
from lorafleet_store.formats.draft import Saved, Stored
from lorafleet_store.formats.messages import SAVE_WITH_PEFT, quoted
from lorafleet_store.formats.readers import mlx, torchtune
from lorafleet_store.formats.readers.peft import adapter as peft
from lorafleet_store.formats.upload import Upload
from lorafleet_store.records import Base

Reader = Callable[[dict[str, Stored], Upload, PurePosixPath, Base], Saved]


def read_weights(upload: Upload, weights: PurePosixPath, base: Base) -> Saved:
    """Readers that need a library of their own are imported here, so that other pushes skip it."""
    path = upload.use(weights)
    match container := sniff(path):
        case Container.SAFETENSORS | Container.PICKLE:
            tensors = open_tensors(upload, weights)
            return _by_keys(tensors, weights)(tensors, upload, weights, base)
        case Container.NPZ:
            return mlx.read(open_npz(path), upload, weights, base)
        case Container.GGUF:
            from lorafleet_store.formats.readers import llama_cpp

            return llama_cpp.read(upload, weights, base)
        case Container.TFLITE:
            from lorafleet_store.formats.readers import litert

            return litert.read(path, base)
    remedy = "Unpack it and push the folder." if container == Container.ARCHIVE else SAVE_WITH_PEFT
    raise AdapterRefusedError(f"{quoted(str(weights))} is {container}. {remedy}")


def _by_keys(keys: Collection[str], weights: PurePosixPath) -> Reader:
    if any(key.endswith((".lora_a", ".lora_b")) for key in keys):
        return mlx.read
    if any(key.endswith((".lora_a.weight", ".lora_b.weight")) for key in keys):
        return torchtune.read
    # MLX saves a full fine-tune under an adapter's name, and its reader can say so.
    if weights.match("*adapters.safetensors") and not any("lora_" in key for key in keys):
        return mlx.read
    return peft.read

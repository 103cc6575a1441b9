"""Opens what torch.save wrote: weights only, never code.

It is apart from `tensor_files.py` because torch takes seconds to import.
"""

import pickle
import zipfile
from functools import partial
from pathlib import Path

import torch

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor
from lorafleet_deployments.intake.refusals import SAVE_WITH_PEFT, damaged, not_floats
from lorafleet_store.names import quoted
from lorafleet_store.tensors.module_update import Floats

FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
TENSOR_ATTRIBUTES = set(dir(torch.Tensor))
MAX_SHARING = 8  # tied weights share their bytes, but a stride of 0 repeats them without end


def open_pickle(path: Path) -> dict[str, LazyTensor]:
    """Returns a pickle's tensors by key. Refuses one that holds anything else."""
    tensors = _load(path)
    if not isinstance(tensors, dict) or not all(map(_is_named_tensor, dict.items(tensors))):
        raise AdapterRefusedError(
            f"{quoted(path.name)} holds something other than tensors by name. {SAVE_WITH_PEFT}"
        )
    size = sum(tensor.numel() * tensor.itemsize for tensor in dict.values(tensors))
    if size > MAX_SHARING * path.stat().st_size:
        raise _expansion_error(path)
    return {key: _lazy_tensor(key, tensor) for key, tensor in dict.items(tensors)}


def _load(path: Path) -> object:
    """Unpickles a file with torch's weights-only loader."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    try:
        if is_zip:
            _require_uncompressed(path)
        # Given a path, torch goes by its suffix, and a pickle may be called *.safetensors.
        if path.suffix == ".safetensors":
            with path.open("rb") as file:
                return torch.load(file, map_location="cpu", weights_only=True)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except (AdapterRefusedError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        raise AdapterRefusedError(
            f"{quoted(path.name)} is a pickle that holds more than weights, or is damaged, and "
            f"code is never run. {SAVE_WITH_PEFT}"
        ) from error
    except Exception as error:  # damage surfaces as any class, and torch's text may show the path
        raise damaged(path.name, type(error).__name__) from error


def _require_uncompressed(path: Path) -> None:
    """Refuses a zip that holds more than its size, since torch.save never compresses."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    is_compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
    if is_compressed or sum(member.file_size for member in members) > path.stat().st_size:
        raise _expansion_error(path)


def _expansion_error(path: Path) -> AdapterRefusedError:
    return AdapterRefusedError(
        f"{quoted(path.name)} expands beyond its own size, which torch.save's files of weights "
        f"do not. {SAVE_WITH_PEFT}"
    )


def _is_named_tensor(item: tuple[object, object]) -> bool:
    """Returns whether an item is a plain dense tensor under a string."""
    key, tensor = item
    return (
        isinstance(key, str)
        and isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and vars(tensor).keys().isdisjoint(TENSOR_ATTRIBUTES)  # a pickle can shadow its methods
    )


def _lazy_tensor(key: str, tensor: torch.Tensor) -> LazyTensor:
    def read_rows(rows: slice) -> Floats:
        if tensor.dtype not in FLOAT_TYPES:
            raise not_floats(key, str(tensor.dtype))
        part = tensor.detach()[rows]
        return part.to(torch.float32, copy=True, memory_format=torch.contiguous_format).numpy()

    return LazyTensor(key, tuple(tensor.shape), partial(read_rows, slice(None)), read_rows)

"""Detects the type of a weights file, and opens safetensors, pickle and .npz files.

Nothing here knows what a tensor's name means.
"""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.lib import format as npy
from safetensors import SafetensorError

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.parsed_adapter import LazyTensor
from lorafleet_deployments.intake.refusals import damaged, not_floats
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_store.names import quoted
from lorafleet_store.tensors.module_update import Floats
from lorafleet_store.tensors.safetensors_io import FLOAT_TYPES, SafetensorsFile

COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")

SHARD = re.compile(r"(?P<stem>.+)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.\w+)")
SHARD_INDEXES = ("adapter_model.safetensors.index.json", "model.safetensors.index.json")
ALL_SHARDS = "Push all the shards of one save."

MAX_NPZ_ARRAYS = 10_000
MAX_NPZ_EXPANSION = 10  # trained weights hardly compress


class FileType(StrEnum):
    """The kinds of file that hold tensors. The values appear in messages."""

    SAFETENSORS = "a safetensors file"
    PICKLE = "a PyTorch pickle"
    GGUF = "a llama.cpp GGUF file"
    TFLITE = "a LiteRT .tflite file"
    NPZ = "an MLX or NumPy .npz file"
    ARCHIVE = "an archive"
    UNKNOWN = "damaged, or in no known format"


def detect_file_type(path: Path) -> FileType:
    """Returns a file's type from its content, since names are often wrong."""
    with path.open("rb") as file:
        start = file.read(512)
    # First, because its header's length may begin with any of the signatures below.
    if start[4:9] == b"\0\0\0\0{":
        return FileType.SAFETENSORS
    if start.startswith(b"GGUF"):
        return FileType.GGUF
    if start[4:8] == b"TFL3":
        return FileType.TFLITE
    if start.startswith(b"PK"):  # a zip, whose first member's name follows
        if b"data.pkl" in start:
            return FileType.PICKLE
        return FileType.NPZ if b".npy" in start else FileType.ARCHIVE
    if start.startswith(COMPRESSION_SIGNATURES) or start[257:262] == b"ustar":
        return FileType.ARCHIVE
    return FileType.PICKLE if start.startswith(b"\x80") else FileType.UNKNOWN


# Safetensors files and pickles, whole or in shards


def open_tensors(upload: UploadedFiles, weights: PurePosixPath) -> dict[str, LazyTensor]:
    """Returns the tensors of a safetensors file or a pickle, sorted by key.

    Given any one shard, it opens them all.
    """
    files = _find_shards(upload, weights)
    tensors: dict[str, LazyTensor] = {}
    for file in files:
        found = _open_file(upload, file)
        if repeated := found.keys() & tensors.keys():
            raise AdapterRefusedError(
                f"The tensor {quoted(min(repeated))} is in two shards. {ALL_SHARDS}"
            )
        tensors |= found
    if SHARD.fullmatch(weights.name):
        _check_index(upload, weights.parent, tensors)
    return dict(sorted(tensors.items()))


def _find_shards(upload: UploadedFiles, weights: PurePosixPath) -> list[PurePosixPath]:
    """Returns all the shards that a file's name calls for, or the file itself if it is whole."""
    if not (name := SHARD.fullmatch(weights.name)):
        return [weights]
    stem, count, suffix = name.groups()
    numbers = range(1, int(count) + 1)
    shards = [weights.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in numbers]
    if missing := set(shards).difference(upload.files):
        raise AdapterRefusedError(f"The shard {quoted(str(min(missing)))} is missing. {ALL_SHARDS}")
    return shards


def _check_index(
    upload: UploadedFiles, folder: PurePosixPath, tensors: dict[str, LazyTensor]
) -> None:
    """Refuses shards that do not hold what their index lists, if there is one."""
    index = next((folder / name for name in SHARD_INDEXES if folder / name in upload.files), None)
    if index is None:
        return
    listed = upload.read_json(index).get("weight_map")
    if not isinstance(listed, dict) or listed.keys() != tensors.keys():
        raise AdapterRefusedError(
            f"{quoted(str(index))} does not list the tensors that the shards hold. {ALL_SHARDS}"
        )


def _open_file(upload: UploadedFiles, file: PurePosixPath) -> dict[str, LazyTensor]:
    path = upload.use(file)
    if detect_file_type(path) is FileType.PICKLE:
        # torch takes seconds to import.
        from lorafleet_deployments.intake.readers.torch_pickle import open_pickle

        return open_pickle(path)
    try:
        reader = SafetensorsFile(path)
    except (SafetensorError, ValueError) as error:
        raise damaged(file.name, str(error)) from error
    return {key: _safetensors_tensor(reader, key) for key in reader.shapes}


def _safetensors_tensor(reader: SafetensorsFile, key: str) -> LazyTensor:
    def read_rows(rows: slice) -> Floats:
        if reader.dtype(key) not in FLOAT_TYPES:
            raise not_floats(key, reader.dtype(key))
        return reader.read_rows(key, rows)

    return LazyTensor(key, reader.shapes[key], partial(read_rows, slice(None)), read_rows)


# NumPy's .npz, which old releases of MLX-LM save


def open_npz(path: Path) -> dict[str, LazyTensor]:
    """Returns the arrays of an .npz file, without believing its headers or unpickling it."""
    with _open_zip(path) as archive:
        members = archive.infolist()
        size = sum(member.file_size for member in members)
        if len(members) > MAX_NPZ_ARRAYS or size > MAX_NPZ_EXPANSION * path.stat().st_size:
            raise ValueError("it holds far more than an adapter of its size does")
        tensors = [_npz_tensor(path, archive, member) for member in members]
    return {tensor.key: tensor for tensor in tensors}


def _npz_tensor(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> LazyTensor:
    with archive.open(member) as file:
        if npy.read_magic(file) == (1, 0):
            shape, _, dtype = npy.read_array_header_1_0(file)
        else:
            shape, _, dtype = npy.read_array_header_2_0(file)
        if dtype.kind != "f" or math.prod(shape) * dtype.itemsize != member.file_size - file.tell():
            raise ValueError(f"{member.filename} is not an array of floats")
    return LazyTensor(
        member.filename.removesuffix(".npy"), shape, partial(_read_npz_array, path, member)
    )


def _read_npz_array(path: Path, member: zipfile.ZipInfo) -> Floats:
    with _open_zip(path) as archive, archive.open(member) as file, np.errstate(over="ignore"):
        return np.asarray(npy.read_array(file, allow_pickle=False), np.float32)


@contextmanager
def _open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    """Opens a zip, and refuses it as damaged at any error."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            yield archive
    except Exception as error:  # zipfile, its decompressors and NumPy's parser share no class
        raise damaged(path.name, str(error)) from error

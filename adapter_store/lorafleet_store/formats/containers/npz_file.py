"""Opens a tenant's .npz file without believing its headers, and never as a pickle."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from lorafleet_store.formats.draft import Stored
from lorafleet_store.formats.messages import damaged
from lorafleet_store.formats.update import Floats

MAX_ARRAYS = 10_000
MAX_EXPANSION = 10  # trained weights hardly compress


def open_npz(path: Path) -> dict[str, Stored]:
    with _opened(path) as archive:
        members = archive.infolist()
        size = sum(member.file_size for member in members)
        if len(members) > MAX_ARRAYS or size > MAX_EXPANSION * path.stat().st_size:
            raise ValueError("it holds far more than an adapter of its size does")
        tensors = [_stored(path, archive, member) for member in members]
    return {tensor.key: tensor for tensor in tensors}


def _stored(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Stored:
    with archive.open(member) as file:
        if npy.read_magic(file) == (1, 0):
            shape, _, dtype = npy.read_array_header_1_0(file)
        else:
            shape, _, dtype = npy.read_array_header_2_0(file)
        if dtype.kind != "f" or math.prod(shape) * dtype.itemsize != member.file_size - file.tell():
            raise ValueError(f"{member.filename} is not an array of floats")
    return Stored(member.filename.removesuffix(".npy"), shape, partial(_read, path, member))


def _read(path: Path, member: zipfile.ZipInfo) -> Floats:
    with _opened(path) as archive, archive.open(member) as file, np.errstate(over="ignore"):
        return np.asarray(npy.read_array(file, allow_pickle=False), np.float32)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            yield archive
    except Exception as error:  # zipfile, its decompressors and NumPy's parser share no class
        raise damaged(path.name, str(error)) from error

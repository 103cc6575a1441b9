"""Opens a tenant's tensors: a safetensors file, its shards, or a PyTorch pickle."""

import re
from functools import partial
from pathlib import PurePosixPath

from safetensors import SafetensorError

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.containers.sniff import Container, sniff
from lorafleet_store.formats.draft import Stored
from lorafleet_store.formats.messages import damaged, not_floats, quoted
from lorafleet_store.formats.safetensors_io import FLOAT_TYPES, Safetensors
from lorafleet_store.formats.update import Floats
from lorafleet_store.formats.upload import Upload

SHARD = re.compile(r"(?P<stem>.+)-[0-9]{5}-of-(?P<count>[0-9]{5})(?P<suffix>\.\w+)")
INDEXES = ("adapter_model.safetensors.index.json", "model.safetensors.index.json")
ALL_SHARDS = "Push all the shards of one save."


def open_tensors(upload: Upload, weights: PurePosixPath) -> dict[str, Stored]:
    """By key, in order. Given any one shard, it opens them all."""
    files = _shards(upload, weights)
    tensors: dict[str, Stored] = {}
    for file in files:
        found = _open(upload, file)
        if repeated := found.keys() & tensors.keys():
            raise AdapterRefusedError(
                f"The tensor {quoted(min(repeated))} is in two shards. {ALL_SHARDS}"
            )
        tensors |= found
    if SHARD.fullmatch(weights.name):
        _check_index(upload, weights.parent, tensors)
    return dict(sorted(tensors.items()))


def _shards(upload: Upload, weights: PurePosixPath) -> list[PurePosixPath]:
    if not (name := SHARD.fullmatch(weights.name)):
        return [weights]
    stem, count, suffix = name.groups()
    numbers = range(1, int(count) + 1)
    shards = [weights.with_name(f"{stem}-{number:05}-of-{count}{suffix}") for number in numbers]
    if missing := set(shards).difference(upload.files):
        raise AdapterRefusedError(f"The shard {quoted(str(min(missing)))} is missing. {ALL_SHARDS}")
    return shards


def _check_index(upload: Upload, folder: PurePosixPath, tensors: dict[str, Stored]) -> None:
    """The shards' names say which files there are, and an index says what they should hold."""
    index = next((folder / name for name in INDEXES if folder / name in upload.files), None)
    if index is None:
        return
    listed = upload.read_json(index).get("weight_map")
    if not isinstance(listed, dict) or listed.keys() != tensors.keys():
        raise AdapterRefusedError(
            f"{quoted(str(index))} does not list the tensors that the shards hold. {ALL_SHARDS}"
        )


def _open(upload: Upload, file: PurePosixPath) -> dict[str, Stored]:
    path = upload.use(file)
    if sniff(path) is Container.PICKLE:
        # torch takes seconds to import.
        from lorafleet_store.formats.containers.pickle_file import open_pickle

        return open_pickle(path)
    try:
        reader = Safetensors(path)
    except (SafetensorError, ValueError) as error:
        raise damaged(file.name, str(error)) from error
    return {key: _stored(reader, key) for key in reader.shapes}


def _stored(reader: Safetensors, key: str) -> Stored:
    def read_rows(rows: slice) -> Floats:
        if reader.dtype(key) not in FLOAT_TYPES:
            raise not_floats(key, reader.dtype(key))
        return reader.read_rows(key, rows)

    return Stored(key, reader.shapes[key], partial(read_rows, slice(None)), read_rows)

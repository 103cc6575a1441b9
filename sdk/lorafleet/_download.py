"""Writes a pull's files, so that the folder gets all of them or none."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet.v1.adapters_pb2 import PullAdapterResponse


def save(replies: Iterable[PullAdapterResponse], folder: str | os.PathLike[str]) -> list[Path]:
    folder = Path(folder).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidRequestError(f"{folder} is in the way. Name a new or an empty folder.")
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.is_dir())
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".pull-") as scratch:
        paths = set()
        for reply in replies:
            file = Path(scratch, _checked(reply.path))
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as output:
                output.write(reply.chunk)
            paths.add(reply.path)
        folder.mkdir(parents=True, exist_ok=True)
        for entry in Path(scratch).iterdir():
            entry.rename(folder / entry.name)
    return [folder / path for path in sorted(paths)]


def _checked(path: str) -> str:
    strictest = PureWindowsPath(path)  # which takes either slash
    if not strictest.parts or strictest.anchor or ".." in strictest.parts:
        raise LorafleetError(f"The fleet sent the path {path!r}, which leads out of the folder.")
    return path

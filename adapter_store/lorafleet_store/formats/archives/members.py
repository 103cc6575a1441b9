"""Lists a zip or a tar at a bounded cost, and chooses the members to unpack."""

import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BufferedReader, FileIO
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, cast

from lorafleet.adapter_files import PISSA_UNCONVERTED, is_hidden, wanted
from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.messages import SAVE_WITH_PEFT, quoted

MAX_MEMBERS = 10_000  # wanted or not
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 768
MAX_DEPTH = 32
MAX_HEADER_BYTES = 16 * 2**20
PUSH_THE_FOLDER = "Unpack it yourself, and push the adapter's folder."


@dataclass(frozen=True)
class Member:
    name: str
    size: int  # neither library reads past it
    open: Callable[[], IO[bytes]]
    fault: str | None = None  # why it cannot be unpacked, which matters only if it is wanted
    is_folder: bool = False


class ArchiveFile(BufferedReader):
    """Both libraries read headers whole, however long the archive says that they are."""

    def __init__(self, path: Path, is_tar: bool) -> None:
        super().__init__(FileIO(path))
        self.is_listed = False
        self._is_tar = is_tar
        self._spent = 0

    def read(self, size: int | None = -1) -> bytes:
        if self.is_listed:
            return super().read(size)
        too_many = MAX_HEADER_BYTES + 1
        data = super().read(too_many if size is None or size < 0 else min(size, too_many))
        # tarfile takes quadratic time over an extended header.
        is_extended = self._is_tar and len(data) > tarfile.BLOCKSIZE
        self._spent += len(data) ** 2 // 64 if is_extended else len(data)
        if self._spent > MAX_HEADER_BYTES:
            raise AdapterRefusedError(f"The archive's headers are too long. {PUSH_THE_FOLDER}")
        return data


def zip_members(file: ArchiveFile) -> Iterator[Member]:
    archive = zipfile.ZipFile(file)
    for info in archive.infolist():
        if info.comment.startswith(b"PK\1\2"):  # a damaged length has swallowed the next member
            raise zipfile.BadZipFile
        is_folder = info.filename.endswith(("/", "\\"))
        opener, fault = partial(archive.open, info), _zip_fault(info)
        if not fault:
            opener().close()  # compares the name's two copies: a damaged one would go unwanted
        yield Member(info.filename, info.file_size, opener, fault, is_folder)


def tar_members(file: ArchiveFile) -> Iterator[Member]:
    archive = tarfile.TarFile(fileobj=file)
    for info in archive:
        is_plain = info.isreg() and not info.issparse()
        fault = None if is_plain else "is a link, a device or a sparse file"
        opener = cast(Callable[[], IO[bytes]], partial(archive.extractfile, info))
        yield Member(info.name, info.size, opener, fault, info.isdir())
    # tarfile takes a damaged or missing header for the end, which could lose a tokenizer.
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end marker")


def choose(listing: Iterator[Member]) -> dict[PurePosixPath, Member]:
    """The adapter's files, by paths that are safe to write to."""
    members = list(islice(listing, MAX_MEMBERS + 1))
    if len(members) > MAX_MEMBERS:
        raise AdapterRefusedError(
            f"The archive has more than the limit of {MAX_MEMBERS:,} members. {PUSH_THE_FOLDER}"
        )
    files: dict[PurePosixPath, list[Member]] = {}
    for member in members:
        path = _path(member.name)
        if path.parts and not member.is_folder and not any(map(is_hidden, path.parts)):
            files.setdefault(path, []).append(member)
    chosen = [PurePosixPath(name) for name in wanted(map(str, files))]
    if not chosen:
        raise AdapterRefusedError(f"No adapter was found in the archive. {SAVE_WITH_PEFT}")
    folders = {folder for path in chosen for folder in path.parents}
    for path in chosen:
        is_repeated = len(files[path]) > 1 or path in folders
        if fault := "is there twice" if is_repeated else files[path][0].fault:
            raise AdapterRefusedError(
                f"In the archive, {quoted(str(path))} {fault}. {PUSH_THE_FOLDER}"
            )
    top = _enclosing_folder(list(files))
    return {path.relative_to(top): files[path][0] for path in chosen}


def _path(name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or re.match(r"[A-Za-z]:[/\\]", name):
        raise AdapterRefusedError(
            f"In the archive, {quoted(name)} points outside its folder. Make the archive from "
            "inside the adapter's folder."
        )
    lengths = [len(part.encode(errors="replace")) for part in path.parts]
    if (
        len(lengths) > MAX_DEPTH
        or max(lengths, default=0) > MAX_NAME_BYTES
        or sum(lengths) > MAX_PATH_BYTES
    ):
        raise AdapterRefusedError(f"In the archive, {quoted(name)} is too long. {PUSH_THE_FOLDER}")
    return PurePosixPath(str(path).encode(errors="replace").decode())  # it may be in a code page


def _enclosing_folder(paths: list[PurePosixPath]) -> str:
    """The folder that was packed, unless its name is the only sign of what it holds."""
    top = paths[0].parts[0]
    encloses = all(len(path.parts) > 1 and path.parts[0] == top for path in paths)
    return top if encloses and top not in PISSA_UNCONVERTED else ""


def _zip_fault(info: zipfile.ZipInfo) -> str | None:
    if info.flag_bits & 1:
        return "is encrypted"
    if stat.S_IFMT(info.external_attr >> 16) not in (0, stat.S_IFREG):
        return "is a link or a device"
    # zipfile expands the other methods with no bound on memory.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed by a method other than deflate"
    return None

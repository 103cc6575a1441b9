"""Unpacks a pushed zip or tar, at a bounded cost and without trusting its names."""

import bz2
import errno
import gzip
import lzma
import re
import shutil
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase, BufferedReader, FileIO
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, cast

from lorafleet.adapter_files import PISSA_UNCONVERTED, is_hidden, select_files
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.readers.tensor_files import FileType, detect_file_type
from lorafleet_deployments.intake.refusals import SAVE_WITH_PEFT
from lorafleet_deployments.intake.upload import UploadedFiles
from lorafleet_store.blobs.hashing import write_hashed
from lorafleet_store.names import quoted

MAX_MEMBERS = 10_000  # wanted or not
MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 768
MAX_DEPTH = 32
COPY_BYTES = 2**20
MAX_HEADER_BYTES = 16 * 2**20
PUSH_THE_FOLDER = "Unpack it yourself, and push the adapter's folder."

# Weights shrink by about a tenth and a tokenizer to a sixth, but zeros to a thousandth.
MAX_RATIO = 20
RATIO_EXEMPT_BYTES = 128 * 2**20  # what any archive may expand to, beyond the ratio
MAX_IDLE_BYTES = 2 * 2**20  # read with nothing to show for it; a block of bzip2 is under half

DECOMPRESSORS: dict[bytes, Callable[[BufferedReader], BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}

DAMAGE_ERRORS = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error, OSError),
    *(EOFError, ValueError, IndexError, OverflowError, NotImplementedError, RecursionError),
)


def unpack(folder: Path, max_bytes: int, max_files: int) -> dict[str, str]:
    """Replaces a zip or a tar with the adapter's files in it, if it is all that `folder` holds.

    Returns each new file's digest by its path. A refusal leaves the folder as it was.
    """
    files = UploadedFiles(folder).files
    if len(files) != 1 or not _is_archive(archive := folder / files[0]):
        return {}
    with TemporaryDirectory(dir=folder, prefix=".") as scratch:
        unpacked = Path(scratch, "members")
        with _damage_as_refusal():
            digests = _extract(archive, unpacked, max_bytes, max_files)
        for name in digests:
            if _is_archive(unpacked / name):
                raise AdapterRefusedError(
                    f"The archive holds another, {quoted(str(name))}. {PUSH_THE_FOLDER}"
                )
        archive.unlink()
        shutil.copytree(unpacked, folder, copy_function=shutil.move, dirs_exist_ok=True)
    return {str(name): digest for name, digest in digests.items()}


def _is_archive(path: Path) -> bool:
    """Returns whether a file is an archive, as opposed to weights in a zip's format."""
    start, file_type = _first_block(path), detect_file_type(path)
    if _is_tar(start):  # which begins with a name, and that may look like any signature
        return True
    if file_type in (FileType.PICKLE, FileType.NPZ) and start.startswith(b"PK\3\4"):
        # Either may be stored as a zip's first member, so it is that member's name that tells.
        name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return not name.endswith((b"data.pkl", b".npy"))
    return file_type is FileType.ARCHIVE


def _first_block(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(tarfile.BLOCKSIZE)


def _is_tar(start: bytes) -> bool:
    return start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[148:156]


def _extract(
    archive: Path, target: Path, max_bytes: int, max_files: int
) -> dict[PurePosixPath, str]:
    """Copies the adapter's files from an archive to `target`, and returns their digests."""
    start, packed_bytes = _first_block(archive), archive.stat().st_size
    is_zip = start.startswith(b"PK") and not _is_tar(start)
    if not (is_zip or _is_tar(start)):
        archive = _decompress(archive, target.with_name("tar"), max_bytes + MAX_HEADER_BYTES)
    with _BoundedHeaderFile(archive, is_tar=not is_zip) as file:
        members = _select_members(_zip_members(file) if is_zip else _tar_members(file))
        file.is_listed = True
        size = sum(max(member.size, 0) for member in members.values())
        if len(members) > max_files or size > max_bytes:
            raise AdapterRefusedError(
                f"The archive has {len(members)} adapter files of {size:,} bytes in all, and the "
                f"limits are {max_files} files and {max_bytes:,} bytes. Push a smaller adapter."
            )
        _check_ratio(size, packed_bytes)
        digests = {}
        for name, member in members.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with member.open() as source:
                digests[name] = write_hashed(
                    iter(partial(source.read, COPY_BYTES), b""), target / name
                )
    return digests


@contextmanager
def _damage_as_refusal() -> Iterator[None]:
    """Turns the errors that the libraries raise on a damaged archive into one refusal."""
    try:
        yield
    except DAMAGE_ERRORS as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # the server's own trouble, such as a full disk
        raise AdapterRefusedError(
            "The archive is truncated or damaged, or is neither a zip nor a tar. Make it again, "
            "or push the adapter's folder."
        ) from error


# Listing and selecting the members


@dataclass(frozen=True)
class _Member:
    """An entry of a zip or a tar."""

    name: str
    size: int  # neither library reads past it
    open: Callable[[], IO[bytes]]
    problem: str | None = None  # why it cannot be unpacked, which matters only if it is wanted
    is_folder: bool = False


class _BoundedHeaderFile(BufferedReader):
    """A file that limits what is read from it until `is_listed` is set.

    zipfile and tarfile read headers whole, however long the archive says that they are.
    """

    def __init__(self, path: Path, is_tar: bool) -> None:
        super().__init__(FileIO(path))
        self.is_listed = False
        self._is_tar = is_tar
        self._header_cost = 0

    def read(self, size: int | None = -1) -> bytes:
        if self.is_listed:
            return super().read(size)
        too_many = MAX_HEADER_BYTES + 1
        data = super().read(too_many if size is None or size < 0 else min(size, too_many))
        # tarfile takes quadratic time over an extended header.
        is_extended = self._is_tar and len(data) > tarfile.BLOCKSIZE
        self._header_cost += len(data) ** 2 // 64 if is_extended else len(data)
        if self._header_cost > MAX_HEADER_BYTES:
            raise AdapterRefusedError(f"The archive's headers are too long. {PUSH_THE_FOLDER}")
        return data


def _zip_members(file: _BoundedHeaderFile) -> Iterator[_Member]:
    archive = zipfile.ZipFile(file)
    for info in archive.infolist():
        if info.comment.startswith(b"PK\1\2"):  # a damaged length has swallowed the next member
            raise zipfile.BadZipFile
        is_folder = info.filename.endswith(("/", "\\"))
        opener, problem = partial(archive.open, info), _zip_problem(info)
        if not problem:
            opener().close()  # compares the name's two copies: a damaged one would go unwanted
        yield _Member(info.filename, info.file_size, opener, problem, is_folder)


def _zip_problem(info: zipfile.ZipInfo) -> str | None:
    """Returns why a zip's member cannot be unpacked, or None if it can."""
    if info.flag_bits & 1:
        return "is encrypted"
    if stat.S_IFMT(info.external_attr >> 16) not in (0, stat.S_IFREG):
        return "is a link or a device"
    # zipfile expands the other methods with no bound on memory.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed by a method other than deflate"
    return None


def _tar_members(file: _BoundedHeaderFile) -> Iterator[_Member]:
    archive = tarfile.TarFile(fileobj=file)
    for info in archive:
        is_plain = info.isreg() and not info.issparse()
        problem = None if is_plain else "is a link, a device or a sparse file"
        opener = cast(Callable[[], IO[bytes]], partial(archive.extractfile, info))
        yield _Member(info.name, info.size, opener, problem, info.isdir())
    # tarfile takes a damaged or missing header for the end, which could lose a tokenizer.
    file.seek(archive.offset)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("no end marker")


def _select_members(listing: Iterator[_Member]) -> dict[PurePosixPath, _Member]:
    """Returns the adapter's files, by paths that are safe to write to."""
    members = list(islice(listing, MAX_MEMBERS + 1))
    if len(members) > MAX_MEMBERS:
        raise AdapterRefusedError(
            f"The archive has more than the limit of {MAX_MEMBERS:,} members. {PUSH_THE_FOLDER}"
        )
    files: dict[PurePosixPath, list[_Member]] = {}
    for member in members:
        path = _safe_path(member.name)
        if path.parts and not member.is_folder and not any(map(is_hidden, path.parts)):
            files.setdefault(path, []).append(member)
    chosen = [PurePosixPath(name) for name in select_files(map(str, files))]
    if not chosen:
        raise AdapterRefusedError(f"No adapter was found in the archive. {SAVE_WITH_PEFT}")
    folders = {folder for path in chosen for folder in path.parents}
    for path in chosen:
        is_repeated = len(files[path]) > 1 or path in folders
        if problem := "is there twice" if is_repeated else files[path][0].problem:
            raise AdapterRefusedError(
                f"In the archive, {quoted(str(path))} {problem}. {PUSH_THE_FOLDER}"
            )
    top = _enclosing_folder(list(files))
    return {path.relative_to(top): files[path][0] for path in chosen}


def _safe_path(name: str) -> PurePosixPath:
    """Returns a member's name as a path. Refuses one that leads outside or is too long."""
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
    """Returns the folder that was packed, unless its name is the only sign of what it holds."""
    top = paths[0].parts[0]
    encloses = all(len(path.parts) > 1 and path.parts[0] == top for path in paths)
    return top if encloses and top not in PISSA_UNCONVERTED else ""


# Bounding what the archive expands to


def _check_ratio(expanded_bytes: int, packed_bytes: int) -> None:
    """Refuses a decompression bomb."""
    if expanded_bytes > RATIO_EXEMPT_BYTES + MAX_RATIO * packed_bytes:
        raise AdapterRefusedError(
            f"The archive expands to more than {MAX_RATIO} times its size, which trained weights "
            f"never do. {PUSH_THE_FOLDER}"
        )


def _decompress(archive: Path, tar: Path, max_bytes: int) -> Path:
    """Decompresses a tar. Skipped members count too, since they take as long to expand."""
    with _CompressedFile(archive) as packed, tar.open("wb") as output:
        start = packed.peek()
        opener = next((DECOMPRESSORS[s] for s in DECOMPRESSORS if start.startswith(s)), None)
        if opener is None:
            raise AdapterRefusedError(
                f"The archive's compression is not gzip, bzip2 or xz. {PUSH_THE_FOLDER}"
            )
        with opener(packed) as stream:
            while chunk := stream.read1(2**20):
                packed.expanded_bytes += output.write(chunk)
                _check_ratio(packed.expanded_bytes, packed.read_bytes)
                if packed.expanded_bytes > max_bytes:
                    raise AdapterRefusedError(
                        f"The archive expands past the limit of {max_bytes:,} bytes. "
                        f"{PUSH_THE_FOLDER}"
                    )
    return tar


class _CompressedFile(BufferedReader):
    """A file that refuses endless headers or padding, through which a decompressor would crawl."""

    def __init__(self, path: Path) -> None:
        super().__init__(FileIO(path))
        self.read_bytes = self.expanded_bytes = 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.read_bytes += len(data)
        if self.read_bytes > MAX_IDLE_BYTES + 1.05 * self.expanded_bytes:
            raise AdapterRefusedError(f"The archive's headers are too long. {PUSH_THE_FOLDER}")
        return data

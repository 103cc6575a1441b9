"""Replaces a pushed zip or tar with the adapter's files in it."""

import errno
import lzma
import shutil
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.archives.expansion import check_ratio, decompress
from lorafleet_store.formats.archives.members import (
    MAX_HEADER_BYTES,
    PUSH_THE_FOLDER,
    ArchiveFile,
    choose,
    tar_members,
    zip_members,
)
from lorafleet_store.formats.containers.sniff import Container, sniff
from lorafleet_store.formats.messages import quoted
from lorafleet_store.formats.upload import Upload

DAMAGE = (
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, struct.error, OSError),
    *(EOFError, ValueError, IndexError, OverflowError, NotImplementedError, RecursionError),
)


def unpack(folder: Path, max_bytes: int, max_files: int) -> None:
    """Does nothing unless the folder holds just an archive. A refusal leaves it as it was."""
    files = Upload(folder).files
    if len(files) != 1 or not _is_archive(archive := folder / files[0]):
        return
    with TemporaryDirectory(dir=folder, prefix=".") as scratch:
        unpacked = Path(scratch, "members")
        with _refusing_damage():
            names = _extract(archive, unpacked, max_bytes, max_files)
        for name in names:
            if _is_archive(unpacked / name):
                raise AdapterRefusedError(
                    f"The archive holds another, {quoted(str(name))}. {PUSH_THE_FOLDER}"
                )
        archive.unlink()
        shutil.copytree(unpacked, folder, copy_function=shutil.move, dirs_exist_ok=True)


def _is_archive(path: Path) -> bool:
    start, container = _start(path), sniff(path)
    if _is_tar(start):  # which begins with a name, and that may look like any signature
        return True
    if container in (Container.PICKLE, Container.NPZ) and start.startswith(b"PK\3\4"):
        # Either may be stored as a zip's first member, so it is that member's name that tells.
        name = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return not name.endswith((b"data.pkl", b".npy"))
    return container is Container.ARCHIVE


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(tarfile.BLOCKSIZE)


def _is_tar(start: bytes) -> bool:
    return start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[148:156]


def _extract(archive: Path, target: Path, max_bytes: int, max_files: int) -> list[PurePosixPath]:
    start, packed_bytes = _start(archive), archive.stat().st_size
    is_zip = start.startswith(b"PK") and not _is_tar(start)
    if not (is_zip or _is_tar(start)):
        archive = decompress(archive, target.with_name("tar"), max_bytes + MAX_HEADER_BYTES)
    with ArchiveFile(archive, is_tar=not is_zip) as file:
        members = choose(zip_members(file) if is_zip else tar_members(file))
        file.is_listed = True
        size = sum(max(member.size, 0) for member in members.values())
        if len(members) > max_files or size > max_bytes:
            raise AdapterRefusedError(
                f"The archive has {len(members)} adapter files of {size:,} bytes in all, and the "
                f"limits are {max_files} files and {max_bytes:,} bytes. Push a smaller adapter."
            )
        check_ratio(size, packed_bytes)
        for name, member in members.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with member.open() as source, (target / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
    return list(members)


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # the server's own trouble, such as a full disk
        raise AdapterRefusedError(
            "The archive is truncated or damaged, or is neither a zip nor a tar. Make it again, "
            "or push the adapter's folder."
        ) from error

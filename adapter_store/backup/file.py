"""A backup as JSON Lines: a header, an entry for each key, and a checksum. See docs/backups.md."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from adapter_store.blob_folder import flush
from adapter_store.database import FORMAT_VERSION, check_format
from adapter_store.records import Record
from adapter_store.scratch import scratch_folder
from lorafleet.errors import ConfigurationError, CorruptDataError


class _Format(Record):
    lorafleet_backup: int  # all that a header of any format is sure to have


class Header(_Format):
    lorafleet_backup: int = FORMAT_VERSION
    fleet: str
    created: datetime


class String(Record):
    key: str
    type: Literal["string"]
    value: str


class Hash(Record):
    key: str
    type: Literal["hash"]
    value: dict[str, str] = Field(min_length=1)


class SortedSet(Record):
    key: str
    type: Literal["zset"]
    value: dict[str, float] = Field(min_length=1)


class Stream(Record):
    """A long one goes on in further entries."""

    key: str
    type: Literal["stream"]
    value: list[tuple[str, dict[str, str]]]


Entry = String | Hash | SortedSet | Stream
ENTRY = TypeAdapter[Entry](Annotated[Entry, Field(discriminator="type")])


class Checksum(Record):
    sha256: str  # of the lines above


@dataclass(frozen=True)
class Backup:
    header: Header
    entries: list[Entry]


@contextmanager
def writing(file: Path) -> Iterator[Callable[[Header | Entry], None]]:
    """The file appears whole or not at all, and only its owner can read it."""
    file, checksum = file.resolve(), hashlib.sha256()
    if file.exists() and not file.is_file():
        raise ConfigurationError(f"{file} is not a plain file. Name the file to write.")

    def write(record: Record) -> None:
        line = record.model_dump_json().encode() + b"\n"
        checksum.update(line)
        output.write(line)

    try:
        with scratch_folder(file.parent) as scratch:
            (partial := scratch / "backup").touch(mode=0o600)
            with partial.open("wb") as output:
                yield write
                write(Checksum(sha256=checksum.hexdigest()))
            flush(partial)
            partial.replace(file)
        flush(file.parent)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot write {file}: {error.strerror}. Choose another place."
        ) from None


def read(file: Path) -> Backup:
    """Line endings and blank lines, which a copy may change, do not count."""
    with file.open(encoding="utf-8-sig", errors="replace") as text:
        lines = [line.strip() for line in text if not line.isspace()]
    try:
        found = _Format.model_validate_json(lines[0] if lines else "").lorafleet_backup
    except ValidationError:
        raise CorruptDataError(
            f"{file} does not begin as a lorafleet backup does. Name a file from `lorafleet "
            "backup`, in UTF-8 and not compressed."
        ) from None
    check_format(f"The backup {file}", found)

    checksum = hashlib.sha256()
    for line in lines[:-1]:
        checksum.update(line.encode() + b"\n")
    try:
        expected = Checksum.model_validate_json(lines[-1]).sha256
    except ValidationError:
        raise _spoilt(file, "is truncated: it does not end with its checksum") from None
    if checksum.hexdigest() != expected:
        raise _spoilt(file, "is damaged or has been edited: it does not match its checksum")
    try:
        entries = [ENTRY.validate_json(line) for line in lines[1:-1]]
        return Backup(Header.model_validate_json(lines[0]), entries)
    except ValidationError as error:
        raise _spoilt(file, f"has a line that is not valid: {error.errors()[0]['msg']}") from None


def _spoilt(file: Path, how: str) -> CorruptDataError:
    return CorruptDataError(f"{file} {how}. Nothing was changed. Use another copy.")

"""A backup as JSON Lines: a header, an entry for each key, and a checksum. See docs/backups.md."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from lorafleet.errors import ConfigurationError, CorruptDataError
from lorafleet_store.archive.files import KINDS, paths_of
from lorafleet_store.audit import START, Position
from lorafleet_store.blob_folder import flush
from lorafleet_store.blobs import BASES, tenant_area
from lorafleet_store.database import FORMAT_VERSION, check_format
from lorafleet_store.records import Base, Record, Version
from lorafleet_store.scratch import scratch_folder


class _Format(Record):
    lorafleet_backup: int  # all that a header of any format is sure to have


class Header(_Format):
    lorafleet_backup: int = FORMAT_VERSION
    fleet: str
    created: datetime
    # Format 2 has none of these.
    lineage: str | None = None
    position: str | None = None  # of the last audit event that it includes
    blob_store: str | None = None  # where a restore looks for later changes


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

    @property
    def lineage(self) -> str:
        return self.header.lineage or self.header.fleet

    @property
    def position(self) -> Position:
        """Of the last audit event that it includes."""
        if self.header.position:
            return Position.parse(self.header.position)
        return max(self.events(), default=Position(0, 0))

    def events(self) -> dict[Position, dict[str, str]]:
        """The audit log's, other than those in the archive."""
        pages = (e.value for e in self.entries if isinstance(e, Stream) and e.key == "audit")
        return {Position.parse(position): fields for page in pages for position, fields in page}

    def includes(self, position: Position) -> bool:
        return position <= self.archived or position in self.events()

    @property
    def archived(self) -> Position:
        """Of the last audit event that the archive had."""
        return Position.parse(self._hash("audit:cursors").get("archive", START))

    def blobs(self) -> dict[str, int | None]:
        """The paths of those that it names, each with its size if that is known."""
        bases = map(Base.model_validate_json, self._hash("bases").values())
        return blob_paths(self.versions_in(self.entries), bases)

    def archive_files(self) -> set[str]:
        return {path for kind in KINDS for path in paths_of(kind, self._hash(f"archive:{kind}"))}

    @staticmethod
    def versions_in(entries: Iterable[Entry]) -> Iterator[Version]:
        for entry in entries:
            if isinstance(entry, Hash) and re.fullmatch("tenant:[^:]+:adapter:.+", entry.key):
                stored = (text for name, text in entry.value.items() if name.startswith("version:"))
                yield from map(Version.model_validate_json, stored)

    def _hash(self, name: str) -> dict[str, str]:
        return next((e.value for e in self.entries if isinstance(e, Hash) and e.key == name), {})


def blob_paths(versions: Iterable[Version], bases: Iterable[Base]) -> dict[str, int | None]:
    paths: dict[str, int | None] = {f"{BASES}/{base.text.tokenizer}": None for base in bases}
    for version in versions:
        area = tenant_area(version.content.tenant)
        paths |= {f"{area}/{digest}": size for digest, size in version.blobs.items()}
    return paths


def write(backup: Backup, file: Path) -> None:
    """The file appears whole or not at all, and only its owner can read it."""
    file, checksum = file.resolve(), hashlib.sha256()
    if file.exists() and not file.is_file():
        raise ConfigurationError(f"{file} is not a plain file. Name the file to write.")
    try:
        with scratch_folder(file.parent) as scratch:
            (partial := scratch / "backup").touch(mode=0o600)
            with partial.open("wb") as output:
                for record in (backup.header, *backup.entries):
                    checksum.update(line := record.model_dump_json().encode() + b"\n")
                    output.write(line)
                output.write(
                    Checksum(sha256=checksum.hexdigest()).model_dump_json().encode() + b"\n"
                )
            flush(partial)
            partial.replace(file)
        flush(file.parent)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot write {file}: {error.strerror}. Choose another place."
        ) from None


def read(file: Path) -> Backup:
    return parse(file.read_bytes(), str(file))


def parse(content: bytes, file: str) -> Backup:
    """Line endings and blank lines, which a copy may change, do not count."""
    texts = re.split("[\r\n]", content.decode("utf-8-sig", errors="replace"))
    lines = [line for text in texts if (line := text.strip())]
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


def _spoilt(file: str, how: str) -> CorruptDataError:
    return CorruptDataError(f"{file} {how}. Nothing was changed. Use another copy.")

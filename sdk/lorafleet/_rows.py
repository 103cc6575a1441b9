"""Uploads a batch job's rows, from a file or from memory."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import IO, Any

from google.protobuf.empty_pb2 import Empty

from lorafleet._checks import Rule, check, to_json
from lorafleet._convert import build, duration, encoding
from lorafleet._files import CHUNK_BYTES
from lorafleet._transport import Transport
from lorafleet.errors import InvalidRequestError
from lorafleet.types import MAX_FILE_BYTES, File
from lorafleet.v1.batches_pb2 import FileHeader, UploadFileRequest

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]  # a file of JSON Lines, or its rows

_ROWS = Rule(
    lambda value: isinstance(value, Iterable) and not isinstance(value, Mapping | bytes),
    "the path of a file, or a list or an iterator of dicts",
)
_ROW = Rule(lambda value: isinstance(value, Mapping), "a dict")


def upload_rows(
    transport: Transport,
    rows: Rows,
    filename: str | None = None,
    expires_after: timedelta | None = None,
) -> File:
    name = Path(rows).name if isinstance(rows, str | os.PathLike) else "rows.jsonl"
    header = build(
        FileHeader,
        filename=filename or name.encode(errors="replace").decode(),
        expires_after=duration("expires_after", expires_after),
    )
    with _opened(rows) as file:
        return transport.upload("UploadFile", _RowsUpload(header, file), File)


class _RowsUpload:
    def __init__(self, header: FileHeader, file: IO[bytes]) -> None:
        self._header = header
        self._file = file
        self.failure: Exception | None = None

    def messages(self) -> Iterator[UploadFileRequest]:
        yield UploadFileRequest(header=self._header)
        try:
            yield from (UploadFileRequest(chunk=chunk) for chunk in _chunks(self._file))
        except Exception as error:
            self.failure = error
            raise
        yield UploadFileRequest(end=Empty())


@contextmanager
def _opened(rows: Rows) -> Iterator[IO[bytes]]:
    """Opens the rows as an ordinary file."""
    if not isinstance(rows, str | os.PathLike):
        check("rows", rows, _ROWS)
        with _spooled(_lines(rows)) as copy:
            yield copy
    elif (path := Path(rows).expanduser()).is_file():
        _check_size(path.stat().st_size)
        with path.open("rb") as file:
            yield file
    elif path.exists() and not path.is_dir():
        with path.open("rb") as pipe, _spooled(_chunks(pipe)) as copy:
            yield copy
    else:
        raise InvalidRequestError(f"There is no file at {path}.")


@contextmanager
def _spooled(chunks: Iterable[bytes]) -> Iterator[IO[bytes]]:
    """Copies a source to disk first, since the fleet would take a slow one for a stalled upload."""
    with tempfile.TemporaryFile() as copy:
        size = 0
        for chunk in chunks:
            _check_size(size := size + copy.write(chunk))
        copy.seek(0)
        yield copy


def _check_size(size: int) -> None:
    """Applies the fleet's limit early, which also keeps an endless source from filling a disk."""
    if size > MAX_FILE_BYTES:
        raise InvalidRequestError(
            f"The rows take over {MAX_FILE_BYTES >> 20} MiB. Split them into several jobs."
        )


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.read, CHUNK_BYTES), b"")


def _lines(rows: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    for number, row in enumerate(rows, 1):
        check(f"Row {number}", row, _ROW)
        with encoding(f"row {number}"):
            line = f"{to_json(row)}\n".encode()
        yield line

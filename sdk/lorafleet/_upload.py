"""Turns the source of a push into the messages that carry it."""

import os
from collections.abc import Iterator
from pathlib import Path

from lorafleet._wire import encoding
from lorafleet.adapter_files import is_hidden, wanted
from lorafleet.errors import InvalidRequestError
from lorafleet.types import OnProgress
from lorafleet.v1.adapters_pb2 import PushAdapterRequest, PushHeader, UploadedFile

CHUNK_BYTES = 1 << 20


class Upload:
    """Chooses its files at once, and reads them as its messages are consumed."""

    def __init__(
        self,
        name: str,
        source: str | os.PathLike[str],
        base: str | None,
        on_progress: OnProgress | None,
    ) -> None:
        uri = source if isinstance(source, str) and source.startswith("hf://") else ""
        self._files = {} if uri else _choose_files(Path(source).expanduser())
        self._on_progress = on_progress or (lambda sent, total: None)
        with encoding("the push"):
            listed = [
                UploadedFile(path=path, size_bytes=file.stat().st_size)
                for path, file in self._files.items()
            ]
            self._header = PushHeader(name=name, base=base or "", files=listed, uri=uri)
        # gRPC cancels a call whose messages raise, but hides the cause. It is kept here.
        self.failure: Exception | None = None

    def messages(self) -> Iterator[PushAdapterRequest]:
        yield PushAdapterRequest(header=self._header)
        sent, total = 0, sum(listed.size_bytes for listed in self._header.files)
        try:
            for listed in self._header.files:
                for chunk in _read(self._files[listed.path], listed.size_bytes):
                    yield PushAdapterRequest(chunk=chunk)
                    sent += len(chunk)
                    self._on_progress(sent, total)
        except Exception as error:
            self.failure = error
            raise


def _choose_files(source: Path) -> dict[str, Path]:
    if source.is_file():
        return {source.name: source}
    if not source.is_dir():
        raise InvalidRequestError(
            f"There is no folder or file at {source}. For an adapter on the Hugging Face Hub, "
            "write hf://owner/repo."
        )
    chosen = wanted(file.relative_to(source).as_posix() for file in _walk(source))
    if not chosen:
        raise InvalidRequestError(
            f"{source} holds no adapter. Expected adapter_config.json and "
            "adapter_model.safetensors, as PEFT's save_pretrained writes them."
        )
    return {path: source / path for path in chosen}


def _walk(folder: Path) -> Iterator[Path]:
    """Follows links to files, as a hub cache needs, but not links to folders, which can loop."""
    for entry in folder.iterdir():
        if not entry.is_dir():
            yield entry
        elif not entry.is_symlink() and not is_hidden(entry.name):
            yield from _walk(entry)


def _read(file: Path, size_bytes: int) -> Iterator[bytes]:
    with file.open("rb") as stream:
        for offset in range(0, size_bytes, CHUNK_BYTES):
            chunk = stream.read(CHUNK_BYTES)
            # Checked before sending, so that the fleet never gets all of a file that has changed.
            if stream.tell() != min(offset + CHUNK_BYTES, size_bytes) or (
                os.fstat(stream.fileno()).st_size != size_bytes
            ):
                raise OSError(f"{file} changed while it was being uploaded.")
            yield chunk

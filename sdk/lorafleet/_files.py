"""Reads the files of a push, and writes the files of a pull."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Protocol

from lorafleet._convert import encoding
from lorafleet._in_memory import MemoryOptions, read_adapter
from lorafleet.adapter_files import (
    ADAPTER_CONFIG,
    PISSA_UNCONVERTED,
    RUN_FILES,
    STEP,
    VERL_ADAPTER,
    VERL_TEXT,
    is_hidden,
    select_files,
    select_parent_files,
    with_companions,
)
from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet.types import AdapterSource, OnProgress
from lorafleet.v1.adapters_pb2 import (
    PullAdapterResponse,
    PushAdapterRequest,
    PushHeader,
    UploadedFile,
)

CHUNK_BYTES = 1 << 20
SCHEMES = ("hf", "s3", "gs")


class _File(Protocol):
    size_bytes: int

    def chunks(self, chunk_bytes: int) -> Iterator[bytes]: ...


class _LocalFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.size_bytes = path.stat().st_size

    def chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        with self._path.open("rb") as stream:
            for offset in range(0, self.size_bytes, chunk_bytes):
                chunk = stream.read(chunk_bytes)
                # Checked before sending, so the fleet never gets all of a file that has changed.
                if stream.tell() != min(offset + chunk_bytes, self.size_bytes) or (
                    os.fstat(stream.fileno()).st_size != self.size_bytes
                ):
                    raise OSError(f"{self._path} changed while it was being uploaded.")
                yield chunk


class Upload:
    """A push's messages. It chooses the files at once, and reads them as they are sent."""

    def __init__(
        self,
        name: str,
        source: AdapterSource,
        base: str | None,
        on_progress: OnProgress | None,
        hub_token: str | None = None,
        options: PushHeader | None = None,
        memory: MemoryOptions = MemoryOptions(),  # noqa: B008  # it is frozen
    ) -> None:
        self._files: Mapping[str, _File]
        if not isinstance(source, str | os.PathLike):
            adapter = read_adapter(source, memory)
            uri, self._files, vocab_size = "", adapter.files, adapter.unchecked_vocab_size
        elif memory == MemoryOptions():
            uri, vocab_size = remote_uri(source), 0
            found = {} if uri else local_files(source)
            self._files = {path: _LocalFile(file) for path, file in found.items()}
        else:
            raise InvalidRequestError(
                "config, adapter_name and tokenizer are only for a push from memory."
            )
        self._on_progress = on_progress or (lambda sent, total: None)
        with encoding("the push"):
            listed = [
                UploadedFile(path=path, size_bytes=file.size_bytes)
                for path, file in self._files.items()
            ]
            self._header = PushHeader(
                name=name, base=base or "", files=listed, uri=uri, hub_token=hub_token or ""
            )
        self._header.from_memory = not isinstance(source, str | os.PathLike)
        self._header.vocab_size = vocab_size
        self._header.MergeFrom(options or PushHeader())
        # gRPC cancels a call whose messages raise, but hides the cause. It is kept here.
        self.failure: Exception | None = None

    def messages(self) -> Iterator[PushAdapterRequest]:
        yield PushAdapterRequest(header=self._header)
        sent, total = 0, sum(listed.size_bytes for listed in self._header.files)
        try:
            for file in self._files.values():
                for chunk in file.chunks(CHUNK_BYTES):
                    yield PushAdapterRequest(chunk=chunk)
                    sent += len(chunk)
                    self._on_progress(sent, total)
        except Exception as error:
            self.failure = error
            raise


def remote_uri(source: str | os.PathLike[str]) -> str:
    """Returns the source if it is an address that the fleet fetches, or "" for a local path."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]+)://", source) if isinstance(source, str) else None
    if match and match[1] not in SCHEMES:
        raise InvalidRequestError(
            f"The fleet does not fetch from {match[0]} addresses. Download the adapter and push "
            "its path, or name it as hf://owner/repo, s3://bucket/prefix or gs://bucket/prefix."
        )
    return match.string if match else ""


def local_files(path: str | os.PathLike[str]) -> dict[str, Path]:
    """Returns the files that are worth uploading, by the name that each is to have."""
    source = Path(path).expanduser()
    if source.is_file():
        folder = source.parent
        beside = (PurePosixPath(file.name) for file in folder.iterdir() if file.is_file())
        chosen = sorted(map(str, with_companions(PurePosixPath(source.name), beside)))
    elif source.is_dir():
        folder = source
        chosen = select_files(file.relative_to(source).as_posix() for file in _walk(source))
    else:
        raise InvalidRequestError(
            f"There is no folder or file at {source}. For an adapter on the Hugging Face Hub, "
            "write hf://owner/repo."
        )
    if not chosen:
        raise InvalidRequestError(
            f"{source} holds no adapter. Expected adapter_config.json and "
            "adapter_model.safetensors, as PEFT's save_pretrained writes them. If the weights "
            "have another name, push that file."
        )
    folder = folder.resolve()
    above = {
        name: folder.parent / name for name in select_parent_files(chosen, _parent_files(folder))
    }
    # The fleet can tell an unconverted PiSSA adapter only by its folder's name.
    prefix = f"{folder.name}/" if above or folder.name in PISSA_UNCONVERTED else ""
    return {prefix + file: folder / file for file in chosen} | above


def _parent_files(folder: Path) -> Iterator[str]:
    """Lists the parent's files, if it is a trainer's output: verl's, or with another adapter."""
    with suppress(OSError):
        parent = folder.parent
        others = {*parent.glob(ADAPTER_CONFIG), *parent.glob(f"*/{ADAPTER_CONFIG}")} - {
            folder / ADAPTER_CONFIG
        }
        if folder.name == VERL_ADAPTER:
            beside = parent.glob(f"{VERL_TEXT}/*")
            yield from (f"{VERL_TEXT}/{file.name}" for file in beside if file.is_file())
        if others or folder.name == VERL_ADAPTER:
            # A folder of unrelated adapters may hold any program's config.json or args.json.
            is_a_run = folder.name == VERL_ADAPTER or STEP.search(f"{folder.name}/")
            foreign = () if is_a_run or parent / ADAPTER_CONFIG in others else RUN_FILES
            yield from (f.name for f in parent.iterdir() if f.is_file() and f.name not in foreign)


def _walk(folder: Path) -> Iterator[Path]:
    """Lists files. It follows links to files, as a hub cache needs, but none that could loop."""
    for entry in folder.iterdir():
        if not entry.is_dir():
            yield entry
        elif not entry.is_symlink() and not is_hidden(entry.name):
            yield from _walk(entry)


def save_files(
    replies: Iterable[PullAdapterResponse], folder: str | os.PathLike[str]
) -> list[Path]:
    """Writes a pull's files, so that the folder gets all of them or none."""
    folder = Path(folder).expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidRequestError(f"{folder} is in the way. Name a new or an empty folder.")
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.is_dir())
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".pull-") as scratch:
        paths = set()
        for reply in replies:
            file = Path(scratch, _safe_path(reply.path))
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("ab") as output:
                output.write(reply.chunk)
            paths.add(reply.path)
        folder.mkdir(parents=True, exist_ok=True)
        for entry in Path(scratch).iterdir():
            entry.rename(folder / entry.name)
    return [folder / path for path in sorted(paths)]


def _safe_path(path: str) -> str:
    strictest = PureWindowsPath(path)  # which takes either slash
    if not strictest.parts or strictest.anchor or ".." in strictest.parts:
        raise LorafleetError(f"The fleet sent the path {path!r}, which leads out of the folder.")
    return path

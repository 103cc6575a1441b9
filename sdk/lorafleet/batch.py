"""Handles on batch jobs, and on the files that hold their requests and answers."""

import asyncio
import json
import os
import secrets
import tempfile
import time
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, Literal

from lorafleet._checks import LABELS, SECONDS, check, encode_options
from lorafleet._convert import build, checked_name, duration, nothing, one
from lorafleet._files import CHUNK_BYTES
from lorafleet._rows import Rows, upload_rows
from lorafleet._transport import AsyncTransport, StreamCall, Transport, UnaryCall
from lorafleet._verbs import HasTransport, Via, verb
from lorafleet.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    LorafleetError,
    QuotaExceededError,
    UnavailableError,
)
from lorafleet.types import Batch, File
from lorafleet.v1 import batches_pb2 as pb

Row = dict[str, Any]
OnBatch = Callable[[Batch], object]
_Outcome = Literal["output_file_id", "error_file_id"]

FIRST_POLL_S, LONGEST_POLL_S = 0.05, 2.0
POLL_TIMEOUT_S = 30.0
OUTAGE_S = 600.0  # for how long a wait outlasts a fleet that does not answer


class _Identified(HasTransport[Via]):
    """An id on a fleet. Making one makes no call."""

    def __init__(self, transport: Via, id: str) -> None:
        self._transport = transport
        self.id = checked_name(id)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.id!r})"


# Files


class _FileVerbs(_Identified[Via]):
    """The verbs that `FileHandle` and `AsyncFileHandle` share."""

    @verb
    def get(self) -> UnaryCall[File]:
        """Returns its name, its size and when it expires."""
        return UnaryCall("GetFile", pb.GetFileRequest(id=self.id), one(File), may_retry=True)

    @verb
    def delete(self) -> UnaryCall[None]:
        """Deletes it, which frees its part of the tenant's quota."""
        return UnaryCall("DeleteFile", pb.DeleteFileRequest(id=self.id), nothing, may_retry=False)


class FileHandle(_FileVerbs[Transport]):
    """A handle on a file of requests, answers or errors."""

    def download(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes the file at `path`, whole or not at all."""
        target = checked_destination(path, overwrite)
        partial = target.with_name(f".download-{secrets.token_hex(8)}")
        try:
            with partial.open("xb") as output:
                _copy(self._transport, self.id, output)
            return partial.replace(checked_destination(target, overwrite))
        finally:
            partial.unlink(missing_ok=True)


class AsyncFileHandle(_FileVerbs[AsyncTransport]):
    """Like `FileHandle`, with verbs to await."""

    async def download(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        with closing(self._transport.blocking()) as transport:
            download = FileHandle(transport, self.id).download
            return await asyncio.to_thread(download, path, overwrite=overwrite)


def checked_destination(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Returns where a download to `path` would go, or says why it cannot."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise InvalidRequestError(f"{path} is not an ordinary file. Name one.")
    if target.exists() and not overwrite:
        raise InvalidRequestError(f"{path} exists. Name another file, or ask to overwrite it.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise InvalidRequestError(f"{target.parent} is not a folder that you can write in.")
    return target


def _copy(transport: Transport, file_id: str, output: IO[bytes]) -> None:
    """Downloads a file, and starts again if the stream is cut."""
    request = pb.DownloadFileRequest(id=file_id)
    call = StreamCall("DownloadFile", request, lambda reply: reply.chunk)
    attempts = transport.settings.attempts(call)
    while True:
        try:
            with closing(transport.stream(call)) as chunks:
                output.writelines(chunks)
            return
        except LorafleetError as error:
            if not output.tell():  # the transport has had its own retries
                raise
            time.sleep(attempts.pause_after(error))
            output.seek(0)
            output.truncate()


# Jobs


class _JobVerbs(_Identified[Via]):
    """The verbs that `BatchJob` and `AsyncBatchJob` share."""

    @verb
    def get(self) -> UnaryCall[Batch]:
        """Returns its status, and how many rows it has answered."""
        return _get_batch(self.id)

    @verb
    def cancel(self) -> UnaryCall[Batch]:
        """Stops it. Its answers so far are kept, and the other rows become errors."""
        request = pb.CancelBatchRequest(id=self.id)
        return UnaryCall("CancelBatch", request, one(Batch), may_retry=True)


class BatchJob(_JobVerbs[Transport]):
    """A handle on a job, which runs on whether or not anybody waits for it."""

    def wait(self, on_progress: OnBatch | None = None, timeout: float | None = None) -> Batch:
        """Returns the job once it has ended, however it did. It outlasts a fleet's restart.

        `on_progress` is given the job each time that it is polled.
        `timeout` is in seconds, and ends only the wait.
        """
        wait = _Wait(self.id, on_progress, timeout)
        while True:
            try:
                batch = self._transport.call(wait.poll())
            except (UnavailableError, DeadlineExceededError) as error:
                wait.bear(error)
            else:
                if wait.is_over(batch):
                    return batch
            time.sleep(wait.pause())

    def results(self) -> Generator[Row, None, None]:
        """Waits for the job, and yields the rows that were answered, in no particular order."""
        return self._rows("output_file_id")

    def errors(self) -> Generator[Row, None, None]:
        """Waits for the job, and yields the rows that failed, were cancelled or expired."""
        return self._rows("error_file_id")

    def _rows(self, outcome: _Outcome) -> Generator[Row, None, None]:
        batch = self.wait()
        # Through a file, since the fleet would cut a stream that the caller reads slowly.
        with tempfile.TemporaryFile() as copy:
            _fetch(self._transport, getattr(batch, outcome), copy)
            yield from map(json.loads, copy)
        _raise_if_failed(batch)


class AsyncBatchJob(_JobVerbs[AsyncTransport]):
    """Like `BatchJob`, with verbs to await, and `results` and `errors` for `async for`."""

    async def wait(
        self,
        on_progress: OnBatch | None = None,
        timeout: float | None = None,  # noqa: ASYNC109 (both clients take the same arguments)
    ) -> Batch:
        wait = _Wait(self.id, on_progress, timeout)
        while True:
            try:
                batch = await self._transport.call(wait.poll())
            except (UnavailableError, DeadlineExceededError) as error:
                wait.bear(error)
            else:
                if wait.is_over(batch):
                    return batch
            await asyncio.sleep(wait.pause())

    def results(self) -> AsyncGenerator[Row, None]:
        return self._rows("output_file_id")

    def errors(self) -> AsyncGenerator[Row, None]:
        return self._rows("error_file_id")

    async def _rows(self, outcome: _Outcome) -> AsyncGenerator[Row, None]:
        batch = await self.wait()
        with tempfile.TemporaryFile() as copy:
            with closing(self._transport.blocking()) as transport:
                await asyncio.to_thread(_fetch, transport, getattr(batch, outcome), copy)
            while lines := await asyncio.to_thread(copy.readlines, CHUNK_BYTES // 16):
                for line in lines:
                    yield json.loads(line)
        _raise_if_failed(batch)


def job_settings(
    endpoint: str | None,
    completion_window: str | None,
    metadata: Mapping[str, str] | None,
    output_expires_after: timedelta | None,
) -> pb.CreateBatchRequest:
    """Returns the request that starts a job, without its file."""
    return build(
        pb.CreateBatchRequest,
        endpoint=endpoint,
        completion_window=completion_window,
        **encode_options({"metadata": metadata}, {"metadata": LABELS}),
        output_expires_after=duration("output_expires_after", output_expires_after),
    )


def start_job(transport: Transport, rows: Rows | File, request: pb.CreateBatchRequest) -> str:
    """Uploads the rows unless the fleet has them, starts a job, and returns its id."""
    is_new = not isinstance(rows, File)
    file = rows if isinstance(rows, File) else upload_rows(transport, rows)
    request.input_file_id = file.id
    try:
        return transport.call(UnaryCall("CreateBatch", request, one(Batch), may_retry=False)).id
    except (InvalidRequestError, QuotaExceededError):  # after any other error, it may have started
        if is_new:
            with suppress(LorafleetError):
                FileHandle(transport, file.id).delete()
        raise


class _Wait:
    """Paces the polls of a job, and decides when to give up."""

    def __init__(self, id: str, on_progress: OnBatch | None, timeout: float | None) -> None:
        if timeout is not None:
            check("timeout", timeout, SECONDS)
        self._id = id
        self._on_progress = on_progress or (lambda batch: None)
        self._deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self._answered_at: float | None = None
        self._pause_s = FIRST_POLL_S

    def poll(self) -> UnaryCall[Batch]:
        left_s = max(self._deadline - time.monotonic(), LONGEST_POLL_S)
        return replace(_get_batch(self._id), timeout=min(left_s, POLL_TIMEOUT_S))

    def is_over(self, batch: Batch) -> bool:
        self._answered_at = time.monotonic()
        self._on_progress(batch)
        return batch.end_time is not None

    def bear(self, error: LorafleetError) -> None:
        """Raises the error, unless the fleet has answered lately and so may be restarting."""
        if self._answered_at is None or time.monotonic() - self._answered_at > OUTAGE_S:
            raise error

    def pause(self) -> float:
        """Returns the seconds until the next poll, or raises if the time is up."""
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise DeadlineExceededError(f"The wait timed out. The job {self._id} goes on.")
        self._pause_s = min(1.5 * self._pause_s, LONGEST_POLL_S)
        return min(self._pause_s, left_s)


def _get_batch(id: str) -> UnaryCall[Batch]:
    return UnaryCall("GetBatch", pb.GetBatchRequest(id=id), one(Batch), may_retry=True)


def _fetch(transport: Transport, file_id: str, copy: IO[bytes]) -> None:
    """Fills `copy` with one of a job's files, if it has that one, and rewinds it."""
    if file_id:
        _copy(transport, file_id, copy)
        copy.seek(0)


def _raise_if_failed(batch: Batch) -> None:
    """A job that failed as a whole has rows in neither file, which must not pass for none."""
    if batch.status == "failed":
        raise LorafleetError(f"The job {batch.id} failed. {batch.error}")

"""The two clients. `AsyncClient` has the verbs of `Client`, to be awaited."""

import asyncio
import os
import re
import threading
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from types import EllipsisType
from typing import Self, get_args

from lorafleet._checks import INTEGER, SECONDS, check
from lorafleet._convert import (
    Accept,
    build,
    each,
    enum_value,
    nothing,
    one,
    push_options,
    tenant_name,
    timestamp,
)
from lorafleet._endpoint import Tls, find_endpoint
from lorafleet._files import Upload
from lorafleet._rows import Rows, upload_rows
from lorafleet._transport import AsyncTransport, PagedCall, Transport, TransportSettings, UnaryCall
from lorafleet._verbs import HasTransport, Via, verb
from lorafleet.adapter_files import ADAPTER_CONFIG, is_hidden
from lorafleet.batch import (
    AsyncBatchJob,
    AsyncFileHandle,
    BatchJob,
    FileHandle,
    job_settings,
    start_job,
)
from lorafleet.errors import InvalidRequestError, LorafleetError, QuotaExceededError
from lorafleet.model import AsyncModel, Model
from lorafleet.tenant import AsyncTenantHandle, TenantHandle
from lorafleet.types import (
    Adapter,
    AuditEvent,
    Base,
    Batch,
    Defaults,
    File,
    FilePurpose,
    FleetStatus,
    PushResult,
    Tenant,
    UsageRow,
)
from lorafleet.v1 import adapters_pb2, batches_pb2, fleet_pb2, tenants_pb2

DEFAULT_TIMEOUT = 600.0

_PUSHES_AT_ONCE = 2  # in `push_all`, one uploads while the fleet checks the other
_MAX_QUOTA_WAITS = 120  # of one entry, for other pushes to give back the quota that they reserved
_ADAPTER_FILE = re.compile(
    r"(.+?)\.(safetensors|bin|pt|npz|gguf|tflite|zip|tgz|tar|tar\.\w+)", re.DOTALL
)

_Entries = dict[str, list[Path]]  # a name -> the entries that would get it


class _ClientVerbs(HasTransport[Via]):
    """The constructor and the verbs that `Client` and `AsyncClient` share."""

    _transport_class: type[Via]

    def __init__(
        self,
        address: str | None = None,
        api_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        *,
        max_retries: int = 2,
        tls: Tls | None = None,
    ) -> None:
        check("max_retries", max_retries, INTEGER)
        if timeout is not None:
            check("timeout", timeout, SECONDS)
        endpoint = find_endpoint(address, api_key, tls)
        self._transport = self._transport_class(TransportSettings(endpoint, timeout, max_retries))
        self.address = endpoint.address

    @verb
    def adapters(self) -> PagedCall[Adapter]:
        """Lists every adapter, in order of name and without its `versions`."""
        return PagedCall(
            "ListAdapters", adapters_pb2.ListAdaptersRequest(), each(Adapter, "adapters")
        )

    @verb
    def bases(self) -> UnaryCall[list[Base]]:
        """Returns the base models that adapters can be pushed to, with their limits."""
        return UnaryCall(
            "ListBases", fleet_pb2.ListBasesRequest(), each(Base, "bases"), may_retry=True
        )

    @verb
    def batches(self) -> PagedCall[Batch]:
        """Lists batch jobs, newest first."""
        return PagedCall("ListBatches", batches_pb2.ListBatchesRequest(), each(Batch, "batches"))

    @verb
    def files(self, purpose: FilePurpose | None = None) -> PagedCall[File]:
        """Lists batch jobs' files, newest first."""
        wanted = None if purpose is None else enum_value("purpose", purpose, get_args(FilePurpose))
        request = build(batches_pb2.ListFilesRequest, purpose=wanted)
        return PagedCall("ListFiles", request, each(File, "files"))

    @verb
    def tenants(self) -> PagedCall[Tenant]:
        """Lists every tenant, in order of name. Needs an operator's key."""
        return PagedCall("ListTenants", tenants_pb2.ListTenantsRequest(), each(Tenant, "tenants"))

    @verb
    def usage(
        self, tenant: str | None = None, start: datetime | None = None, end: datetime | None = None
    ) -> PagedCall[UsageRow]:
        """Lists tokens in each hour that overlaps the time. By default, of all you may see."""
        request = build(
            tenants_pb2.ListUsageRequest,
            tenant=tenant_name(tenant),
            start_time=timestamp("start", start),
            end_time=timestamp("end", end),
            page_size=1000,  # a bill reads them all
        )
        return PagedCall("ListUsage", request, each(UsageRow, "rows"))

    @verb
    def audit(self, tenant: str | None = None) -> PagedCall[AuditEvent]:
        """Lists who changed what, newest first. By default, in every tenant you may see."""
        request = build(tenants_pb2.ListAuditEventsRequest, tenant=tenant_name(tenant))
        return PagedCall("ListAuditEvents", request, each(AuditEvent, "events"))

    @verb
    def status(self) -> UnaryCall[FleetStatus]:
        """Returns every pool's replicas and what they hold. Needs an operator's key."""
        request = fleet_pb2.GetFleetStatusRequest()
        return UnaryCall("GetFleetStatus", request, one(FleetStatus), may_retry=True)

    @verb
    def keep_warm(self, model: str, copies: int = 1, tenant: str | None = None) -> UnaryCall[None]:
        """Keeps an adapter warm as replicas come and go, or stops at 0. Needs an operator's key."""
        owner = tenant_name(tenant)
        request = build(fleet_pb2.KeepWarmRequest, model=model, copies=copies, tenant=owner)
        return UnaryCall("KeepWarm", request, nothing, may_retry=True)

    @verb
    def cordon(self, replica: str, *, undo: bool = False) -> UnaryCall[None]:
        """Stops new requests going to a replica. Needs an operator's key."""
        request = build(fleet_pb2.CordonReplicaRequest, replica=replica, undo=undo)
        return UnaryCall("CordonReplica", request, nothing, may_retry=True)


class Client(_ClientVerbs[Transport]):
    """A connection to a fleet, made on first use. Threads may share it.

        with lorafleet.Client() as client:
            support = client.model("support")
            support.push("./my-adapter")
            print(support.chat("Where is my parcel?").text)

    `address` is the host:port of the gRPC service: by default LORAFLEET_ADDRESS, or else a local
    fleet. `api_key` is by default LORAFLEET_API_KEY, or else that local fleet's own key.
    `timeout` is in seconds for each call with its retries, and None waits for ever.
    `max_retries` applies only to calls that are safe to repeat.
    `tls` is True for the system's roots, or a PEM file of roots: by default LORAFLEET_TLS, or off.
    """

    _transport_class = Transport

    def model(self, name: str) -> Model:
        """Returns a handle on `support`, `support@3`, `support@canary` or a base. Makes no call."""
        return Model(self._transport, name)

    def tenant(self, name: str | EllipsisType = ...) -> TenantHandle:
        """Returns a handle on a tenant, by default the caller's own. Makes no call."""
        return TenantHandle(self._transport, name)

    def push_all(
        self,
        folder: str | os.PathLike[str],
        base: str | None = None,
        *,
        promote: bool = True,
        accept: Accept = None,
        defaults: Defaults | None = None,
    ) -> Generator[PushResult, None, None]:
        """Pushes each sub-folder, weights file and archive under its own name, past any refusal.

        It starts when it is first read, gives results in order of name, and stops if closed.
        """
        options = push_options(accept, defaults, promote)
        entries = _find_entries(folder)
        with _push_entries(self._transport.blocking(), entries, base, options) as pushes:
            for push in pushes:
                yield push.result()

    def batch(
        self,
        rows: Rows | File,
        *,
        endpoint: str | None = None,
        completion_window: str | None = None,
        metadata: Mapping[str, str] | None = None,
        output_expires_after: timedelta | None = None,
    ) -> BatchJob:
        """Starts a job that answers the rows in the fleet's idle capacity, and returns at once.

        `rows` is a file of JSON Lines, any iterable of dicts, or a `File` that has been uploaded.
        Each is `{"custom_id": ..., "method": "POST", "url": ..., "body": ...}`, as for OpenAI.
        `endpoint` is by default the first row's `url`, and `completion_window` is `24h`.
        `output_expires_after` shortens the 30 days for which the answers are kept.
        """
        settings = job_settings(endpoint, completion_window, metadata, output_expires_after)
        return self.batch_job(start_job(self._transport, rows, settings))

    def batch_job(self, id: str) -> BatchJob:
        """Returns a handle on a job that has been started. Makes no call."""
        return BatchJob(self._transport, id)

    def upload_file(
        self, rows: Rows, *, filename: str | None = None, expires_after: timedelta | None = None
    ) -> File:
        """Stores rows for any number of jobs to use, by default for 30 days."""
        return upload_rows(self._transport, rows, filename, expires_after)

    def file(self, id: str) -> FileHandle:
        """Returns a handle on a batch job's file. Makes no call."""
        return FileHandle(self._transport, id)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_ClientVerbs[AsyncTransport]):
    """Like `Client`, for one event loop.

        async with lorafleet.AsyncClient() as client:
            async for part in client.model("support").stream_chat("Where is my parcel?"):
                print(part.text, end="")

    Its arguments are the same.
    """

    _transport_class = AsyncTransport

    def model(self, name: str) -> AsyncModel:
        return AsyncModel(self._transport, name)

    def tenant(self, name: str | EllipsisType = ...) -> AsyncTenantHandle:
        return AsyncTenantHandle(self._transport, name)

    async def push_all(
        self,
        folder: str | os.PathLike[str],
        base: str | None = None,
        *,
        promote: bool = True,
        accept: Accept = None,
        defaults: Defaults | None = None,
    ) -> AsyncGenerator[PushResult, None]:
        options = push_options(accept, defaults, promote)
        entries = await asyncio.to_thread(_find_entries, folder)
        with _push_entries(self._transport.blocking(), entries, base, options) as pushes:
            for push in pushes:
                yield await asyncio.wrap_future(push)

    async def batch(
        self,
        rows: Rows | File,
        *,
        endpoint: str | None = None,
        completion_window: str | None = None,
        metadata: Mapping[str, str] | None = None,
        output_expires_after: timedelta | None = None,
    ) -> AsyncBatchJob:
        settings = job_settings(endpoint, completion_window, metadata, output_expires_after)
        with closing(self._transport.blocking()) as transport:
            return self.batch_job(await asyncio.to_thread(start_job, transport, rows, settings))

    def batch_job(self, id: str) -> AsyncBatchJob:
        return AsyncBatchJob(self._transport, id)

    async def upload_file(
        self, rows: Rows, *, filename: str | None = None, expires_after: timedelta | None = None
    ) -> File:
        with closing(self._transport.blocking()) as transport:
            return await asyncio.to_thread(upload_rows, transport, rows, filename, expires_after)

    def file(self, id: str) -> AsyncFileHandle:
        return AsyncFileHandle(self._transport, id)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _find_entries(path: str | os.PathLike[str]) -> _Entries:
    """Finds what `push_all` pushes: sub-folders, weights files and archives, unless hidden."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise InvalidRequestError(f"There is no folder at {folder}.")
    if (folder / ADAPTER_CONFIG).exists() and any(folder.glob("adapter_model[.-]*")):
        raise InvalidRequestError(
            f"{folder} is itself an adapter. Push it by name, or give the folder that holds it."
        )
    entries: _Entries = {}
    for entry in sorted(folder.iterdir()):
        if name := _entry_name(entry):
            entries.setdefault(name, []).append(entry)
    if not entries:
        raise InvalidRequestError(f"{folder} holds no sub-folders, weights or archives to push.")
    return dict(sorted(entries.items()))


@contextmanager
def _push_entries(
    transport: Transport, entries: _Entries, base: str | None, options: adapters_pb2.PushHeader
) -> Iterator[list[Future[PushResult]]]:
    """Pushes the entries on threads, and yields their futures.

    On exit it starts no more, and ends the uploads that are under way by closing `transport`.
    """
    threads, has_exited = ThreadPoolExecutor(_PUSHES_AT_ONCE), threading.Event()

    def push(name: str, paths: list[Path]) -> PushResult:
        for _ in range(_MAX_QUOTA_WAITS):
            result = push_once(name, paths)
            wait_s = isinstance(result.error, QuotaExceededError) and result.error.retry_after
            if not wait_s or has_exited.wait(wait_s):
                break
        return result

    def push_once(name: str, paths: list[Path]) -> PushResult:
        try:
            upload = Upload(name, _only_entry(name, paths), base, None, options=options)
            return PushResult(name, transport.push(upload), None)
        except LorafleetError as error:
            return PushResult(name, None, error)
        except OSError as error:
            return PushResult(name, None, InvalidRequestError(f"Cannot read {paths[0]}: {error}"))

    try:
        yield [threads.submit(push, name, paths) for name, paths in entries.items()]
    finally:
        has_exited.set()
        threads.shutdown(wait=False, cancel_futures=True)
        transport.close()


def _entry_name(entry: Path) -> str | None:
    if is_hidden(entry.name):
        return None
    if entry.is_dir():
        return entry.name
    match = _ADAPTER_FILE.fullmatch(entry.name)
    return match[1] if match else None


def _only_entry(name: str, paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise InvalidRequestError(
            f"{' and '.join(path.name for path in paths)} would each be named {name}, so none of "
            "them was pushed. Rename or remove all but one."
        )
    return paths[0]

"""Verbs on batch jobs and their files.

They hold prompts and answers. So a key sees only those that it made, unless it manages its tenant.
"""

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing
from datetime import UTC, datetime, timedelta
from functools import partial

from pydantic_core import to_json

from lorafleet import types
from lorafleet.errors import InvalidRequestError, NotFoundError
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.batches.fixed_versions import fix_versions
from lorafleet_cluster.gateway.management.verbs import ManagementContext, verb
from lorafleet_store.batches.files import Files
from lorafleet_store.batches.index import new_id
from lorafleet_store.batches.jobs import Batches, JobId
from lorafleet_store.batches.records import MAX_LIFETIME, Batch, File, Owned
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import Page, PageRequest
from lorafleet_store.names import quoted
from lorafleet_store.tenants.api_keys import Grant

MIN_LIFETIME = timedelta(hours=1)
DEFAULT_WINDOW, MAX_WINDOW = "24h", timedelta(days=7)
RETRY_PERIOD = timedelta(minutes=30)  # OpenAI's clients wait 10 minutes for each attempt
JOB_SETTINGS = {
    "key_id",
    "input_file_id",
    "models_digest",
    "endpoint",
    "completion_window",
    "metadata",
    "output_lifetime",
}
MAX_FILENAME_LENGTH = 255
MAX_METADATA, MAX_METADATA_KEY_LENGTH, MAX_METADATA_VALUE_LENGTH = 16, 64, 512


@verb("infer", "manage")
async def upload_file(
    context: ManagementContext,
    caller: Caller,
    filename: str,
    chunks: AsyncIterator[bytes],
    expires_after: timedelta | Callable[[], timedelta | None] | None = None,
) -> types.File:
    """Stores a file of requests, for a batch job.

    A form may say when its file expires only after the file. `expires_after` is then a function,
    which is asked before the first chunk and again after the last.
    """
    if len(filename) > MAX_FILENAME_LENGTH:
        raise InvalidRequestError(f"Give a file name of at most {MAX_FILENAME_LENGTH} characters.")

    def lifetime() -> timedelta:
        asked = expires_after() if callable(expires_after) else expires_after
        return _lifetime(asked, "expires_after")

    lifetime()
    return _describe_file(await context.file_transfers.upload(caller, filename, chunks, lifetime))


@verb("infer", "manage")
async def get_file(context: ManagementContext, caller: Caller, id: str) -> types.File:
    """Returns a file's name, size and times."""
    return _describe_file(await _find_file(context, caller.grant, id))


@verb("infer", "manage")
async def download_file(
    context: ManagementContext, caller: Caller, id: str
) -> AsyncGenerator[bytes, None]:
    """Yields a file's bytes. Read it inside `caller.cancel_on_revoke`."""
    file = await _find_file(context, caller.grant, id)
    async with aclosing(context.file_transfers.download(file)) as chunks:
        async for chunk in chunks:
            yield chunk


@verb("infer", "manage")
async def list_files(
    context: ManagementContext,
    caller: Caller,
    purpose: types.FilePurpose | None = None,
    oldest_first: bool = False,
    page_size: int = 0,
    page_token: str = "",
) -> Page[types.File]:
    """Lists the files that the key may see, the newest first."""

    def is_shown(file: File) -> bool:
        return _may_see(caller.grant, file) and purpose in (None, file.purpose)

    wanted = PageRequest.checked(page_size, page_token)
    page = await Files(context.database).page(caller.grant.tenant, wanted, is_shown, oldest_first)
    return Page(list(map(_describe_file, page.items)), page.next_token)


@verb("infer", "manage")
async def delete_file(context: ManagementContext, caller: Caller, id: str) -> None:
    """Deletes a file. A job that was created from it goes on."""
    file = await _find_file(context, caller.grant, id)
    await Files(context.database).delete(file.tenant, file.id, caller.grant.actor)


@verb("infer")
async def create_batch(
    context: ManagementContext,
    caller: Caller,
    input_file_id: str,
    endpoint: str = "",
    completion_window: str = "",
    metadata: Mapping[str, str] = {},
    output_expires_after: timedelta | None = None,
    is_retry: bool = False,
) -> types.Batch:
    """Starts a job. Its rows run on the versions that their names stand for now.

    A retry gets the job that its first attempt started, if it did.
    """
    grant, files = caller.grant, Files(context.database)
    window = _window(completion_window := completion_window or DEFAULT_WINDOW)
    output_lifetime = _lifetime(output_expires_after, "output_expires_after")
    _check_metadata(metadata)
    file = await _find_file(context, grant, input_file_id)
    parts = await files.parts(file.tenant, file.id)
    summary = await context.file_transfers.summary(file)
    if not (parts and summary):
        raise InvalidRequestError(
            f"{file.id} is not a file of requests. Upload one.", param="input_file_id"
        )
    if (endpoint := endpoint or summary.endpoint) not in context.batch_runner.endpoints:
        cause = f"A job cannot call {quoted(endpoint)}" if endpoint else "No row has a url"
        choices = ", ".join(context.batch_runner.endpoints)
        raise InvalidRequestError(f"{cause}. Give an endpoint of: {choices}.", param="endpoint")
    await files.check_room(grant.tenant)

    fixed = await fix_versions(Catalog(context.database), grant, summary.models)
    async with context.batch_runner.segments.writing(grant.tenant) as writer:
        batch = Batch(
            id=new_id("batch_"),
            tenant=grant.tenant,
            key_id=grant.id,
            adapter=grant.adapter,
            created=(now := datetime.now(UTC)),
            expires=now + window,
            endpoint=endpoint,
            completion_window=completion_window,
            metadata=dict(metadata),
            output_lifetime=output_lifetime,
            input_file_id=file.id,
            input_digest=next(iter(parts)),
            models_digest=await writer.put_compressed(to_json(fixed.splits)),
            total_rows=summary.num_rows,
        )
        if is_retry and (started := await _find_twin(Batches(context.database), batch)):
            return _describe_batch(started)
        inputs = parts | fixed.blobs | writer.sizes
        await Batches(context.database).create(batch, inputs, grant.actor)
    context.batch_runner.wake()
    return _describe_batch(batch)


@verb("infer", "manage")
async def get_batch(context: ManagementContext, caller: Caller, id: str) -> types.Batch:
    """Returns a job, with how far it has come."""
    return _describe_batch(await _find_batch(context, caller.grant, id))


@verb("infer", "manage")
async def list_batches(
    context: ManagementContext, caller: Caller, page_size: int = 0, page_token: str = ""
) -> Page[types.Batch]:
    """Lists the jobs that the key may see, the newest first."""
    wanted, is_shown = PageRequest.checked(page_size, page_token), partial(_may_see, caller.grant)
    page = await Batches(context.database).page(caller.grant.tenant, wanted, is_shown)
    return Page(list(map(_describe_batch, page.items)), page.next_token)


@verb("infer", "manage")
async def cancel_batch(context: ManagementContext, caller: Caller, id: str) -> types.Batch:
    """Stops a job. It keeps its answers so far, and one that has ended stays as it is."""
    batch = await _find_batch(context, caller.grant, id)
    job, actor = JobId(batch.tenant, batch.id), caller.grant.actor
    stopped = await Batches(context.database).stop(job, "cancelled", actor=actor)
    context.batch_runner.wake()
    return _describe_batch(stopped or batch)


async def _find_twin(batches: Batches, batch: Batch) -> Batch | None:
    """Returns a job that the same key has just created, of the same rows, versions and settings."""
    settings = batch.model_dump(include=JOB_SETTINGS)
    newest = await batches.page(batch.tenant, PageRequest(), lambda _: True)
    recent = (each for each in newest.items if batch.created - each.created < RETRY_PERIOD)
    same = (each for each in recent if each.model_dump(include=JOB_SETTINGS) == settings)
    return next((each for each in same if not each.stopped), None)


def _may_see(grant: Grant, owned: Owned) -> bool:
    return owned.key_id == grant.id or (not grant.adapter and "manage" in grant.scopes)


async def _find_file(context: ManagementContext, grant: Grant, file_id: str) -> File:
    file = await Files(context.database).get(grant.tenant, file_id)
    if not (file and _may_see(grant, file)):
        raise NotFoundError(f"This key has no file {quoted(file_id)}. It may have expired.")
    return file


async def _find_batch(context: ManagementContext, grant: Grant, batch_id: str) -> Batch:
    batch = await Batches(context.database).get(JobId(grant.tenant, batch_id))
    if not (batch and _may_see(grant, batch)):
        raise NotFoundError(
            f"This key has no batch job {quoted(batch_id)}. See `lorafleet batch list`."
        )
    return batch


def _lifetime(asked: timedelta | None, param: str) -> timedelta:
    if asked is not None and not MIN_LIFETIME <= asked <= MAX_LIFETIME:
        raise InvalidRequestError(
            f"Give an {param} from 1 hour to {MAX_LIFETIME.days} days.", param=param
        )
    return asked or MAX_LIFETIME


def _window(text: str) -> timedelta:
    if match := re.fullmatch("([1-9][0-9]{0,2})([hd])", text):
        window = timedelta(hours=int(match[1]) * (24 if match[2] == "d" else 1))
        if window <= MAX_WINDOW:
            return window
    raise InvalidRequestError(
        f"Give a completion_window from 1h to {MAX_WINDOW.days}d, such as {DEFAULT_WINDOW}.",
        param="completion_window",
    )


def _check_metadata(metadata: Mapping[str, str]) -> None:
    if len(metadata) > MAX_METADATA or any(
        len(key) > MAX_METADATA_KEY_LENGTH or len(value) > MAX_METADATA_VALUE_LENGTH
        for key, value in metadata.items()
    ):
        raise InvalidRequestError(
            f"Give at most {MAX_METADATA} pairs of metadata, with keys of up to "
            f"{MAX_METADATA_KEY_LENGTH} characters and values of up to "
            f"{MAX_METADATA_VALUE_LENGTH}.",
            param="metadata",
        )


def _describe_file(file: File) -> types.File:
    return types.File(
        file.id, file.filename, file.purpose, file.size_bytes, file.created, file.expires
    )


def _describe_batch(batch: Batch) -> types.Batch:
    return types.Batch(
        id=batch.id,
        status=batch.status,
        endpoint=batch.endpoint,
        completion_window=batch.completion_window,
        input_file_id=batch.input_file_id,
        output_file_id=batch.output_file_id,
        error_file_id=batch.error_file_id,
        total_rows=batch.total_rows,
        completed_rows=batch.completed_rows,
        failed_rows=batch.failed_rows,
        prompt_tokens=batch.prompt_tokens,
        output_tokens=batch.output_tokens,
        cached_tokens=batch.cached_tokens,
        reasoning_tokens=batch.reasoning_tokens,
        metadata=batch.metadata,
        error=batch.error,
        create_time=batch.created,
        expire_time=batch.expires,
        start_time=batch.started,
        cancel_time=batch.stopped if batch.stop_reason == "cancelled" else None,
        end_time=batch.ended,
    )

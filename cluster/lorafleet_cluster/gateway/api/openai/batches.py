"""OpenAI's Files and Batch APIs, over the verbs of `management/batches.py`."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from lorafleet.types import Batch, File, FilePurpose
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.api.dialect import read_body
from lorafleet_cluster.gateway.api.openai.multipart import UploadForm
from lorafleet_cluster.gateway.api.rest.endpoint import (
    HEADERS,
    MAX_JSON_BYTES,
    Arguments,
    Endpoint,
    parse_json,
)
from lorafleet_cluster.gateway.api.rest.transfers import body_chunks, send_download
from lorafleet_cluster.gateway.management import batches
from lorafleet_cluster.gateway.management.verbs import ManagementContext
from lorafleet_cluster.gateway.request import Json
from lorafleet_cluster.validation import validating_request
from lorafleet_store.database import Page

Seconds = Annotated[int, Field(ge=1, lt=2**31)]  # the verbs have a limit of their own
ENDINGS = ("completed", "failed", "expired", "cancelled")


# Requests


class UploadFields(Arguments):
    purpose: Literal["batch"]
    anchor: Literal["created_at"] | None = Field(None, alias="expires_after[anchor]")
    seconds: Seconds | None = Field(None, alias="expires_after[seconds]")


class Expiry(Arguments):
    anchor: Literal["created_at"] = "created_at"
    seconds: Seconds


class BatchBody(Arguments):
    input_file_id: str
    endpoint: str = ""
    completion_window: str = ""
    metadata: dict[str, str] | None = None
    output_expires_after: Expiry | None = None


class BatchesQuery(Arguments):
    after: str = ""
    limit: int = Field(20, ge=1)


class FilesQuery(BatchesQuery):
    limit: int = Field(10_000, ge=1)
    order: Literal["asc", "desc"] = "desc"
    purpose: FilePurpose | None = None


# Replies


def render_file(file: File) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size_bytes,
        "created_at": _unix(file.create_time),
        "expires_at": _unix(file.expire_time),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }


def render_batch(batch: Batch) -> Json:
    error = {"code": "batch_failed", "message": batch.error, "param": None, "line": None}
    ended = {f"{how}_at": _unix(batch.end_time) if batch.status == how else None for how in ENDINGS}
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "errors": {"object": "list", "data": [error]} if batch.error else None,
        "input_file_id": batch.input_file_id,
        "completion_window": batch.completion_window,
        "status": batch.status,
        "output_file_id": batch.output_file_id or None,
        "error_file_id": batch.error_file_id or None,
        "created_at": _unix(batch.create_time),
        "in_progress_at": _unix(batch.start_time),
        "expires_at": _unix(batch.expire_time),
        "finalizing_at": None,
        "cancelling_at": _unix(batch.cancel_time),
        **ended,
        "request_counts": {
            "total": batch.total_rows,
            "completed": batch.completed_rows,
            "failed": batch.failed_rows,
        },
        "usage": {
            "input_tokens": batch.prompt_tokens,
            "output_tokens": batch.output_tokens,
            "total_tokens": batch.prompt_tokens + batch.output_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
        },
        "metadata": batch.metadata or None,
    }


def _unix(time: datetime | None) -> int | None:
    return int(time.timestamp()) if time else None


async def _list(
    read: Callable[..., Awaitable[Page[Any]]], query: BatchesQuery, render: Callable[[Any], Json]
) -> Json:
    """Returns a page. Clients stop at an empty one, so only the last may be."""
    page = await read(page_size=query.limit, page_token=query.after)
    while page.next_token and not page.items:
        page = await read(page_size=query.limit, page_token=page.next_token)
    return {
        "object": "list",
        "data": list(map(render, page.items)),
        "first_id": page.items[0].id if page.items else None,
        "last_id": page.items[-1].id if page.items else None,
        "has_more": bool(page.next_token),
    }


# Endpoints


class _JsonEndpoint(Endpoint):
    """A verb whose reply is one of OpenAI's objects."""

    async def answer(self, context: ManagementContext, caller: Caller, request: Request) -> Json:
        raise NotImplementedError

    async def respond(
        self, context: ManagementContext, caller: Caller, request: Request, send: Send
    ) -> None:
        reply: Response = JSONResponse(await self.answer(context, caller, request), headers=HEADERS)
        await reply(request.scope, request.receive, send)


@dataclass(frozen=True)
class _ById(_JsonEndpoint):
    render: Callable[[Any], Json]

    async def answer(self, context: ManagementContext, caller: Caller, request: Request) -> Json:
        return self.render(await self.verb(context, caller, request.path_params["id"]))


class _UploadFile(_JsonEndpoint):
    async def answer(self, context: ManagementContext, caller: Caller, request: Request) -> Json:
        form = UploadForm(request.headers.get("content-type", ""), body_chunks(request))
        with caller.cancel_on_revoke():
            filename = await form.open_file()
        expires_after = partial(_expires_after, form)
        return render_file(await self.verb(context, caller, filename, form.chunks(), expires_after))


def _expires_after(form: UploadForm) -> timedelta | None:
    """Checks the form's fields so far, and returns for how long they say to keep its file."""
    yet_to_come = {} if form.has_ended else {"purpose": "batch"}
    with validating_request():
        given = UploadFields.model_validate(yet_to_come | form.fields)
    return timedelta(seconds=given.seconds) if given.seconds else None


class _ListFiles(_JsonEndpoint):
    query_model = FilesQuery

    async def answer(self, context: ManagementContext, caller: Caller, request: Request) -> Json:
        query = self.parse_query(request)
        assert isinstance(query, FilesQuery)
        read = partial(self.verb, context, caller, query.purpose, query.order == "asc")
        return await _list(read, query, render_file)


class _DeleteFile(_JsonEndpoint):
    async def answer(self, context: ManagementContext, caller: Caller, request: Request) -> Json:
        await self.verb(context, caller, id := request.path_params["id"])
        return {"id": id, "object": "file", "deleted": True}


class _DownloadFile(Endpoint):
    async def respond(
        self, context: ManagementContext, caller: Caller, request: Request, send: Send
    ) -> None:
        file = await batches.get_file(context, caller, request.path_params["id"])
        headers = {
            "content-type": "application/octet-stream",
            "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
            "x-content-type-options": "nosniff",
        }
        async with aclosing(self.verb(context, caller, file.id)) as chunks:
            with caller.cancel_on_revoke():
                await send_download(request, send, headers, chunks)


class _CreateBatch(_JsonEndpoint):
    async def answer(self, context: ManagementContext, caller: Caller, request: Request) -> Json:
        with caller.cancel_on_revoke():
            body = parse_json(BatchBody, await read_body(request, MAX_JSON_BYTES))
        expiry = body.output_expires_after
        arguments = dict(body) | {
            "metadata": body.metadata or {},
            "output_expires_after": expiry and timedelta(seconds=expiry.seconds),
            # OpenAI's clients repeat a call whose reply is lost, and say so only here.
            "is_retry": request.headers.get("x-stainless-retry-count", "0") != "0",
        }
        return render_batch(
            await self.verb(context, caller, **self.verb.parse_arguments(arguments))
        )


class _ListBatches(_JsonEndpoint):
    query_model = BatchesQuery

    async def answer(self, context: ManagementContext, caller: Caller, request: Request) -> Json:
        query = self.parse_query(request)
        assert isinstance(query, BatchesQuery)
        return await _list(partial(self.verb, context, caller), query, render_batch)


BATCH_ENDPOINTS = (
    _UploadFile("POST", "/v1/files", batches.upload_file),
    _ListFiles("GET", "/v1/files", batches.list_files),
    _ById("GET", "/v1/files/{id}", batches.get_file, render_file),
    _DeleteFile("DELETE", "/v1/files/{id}", batches.delete_file),
    _DownloadFile("GET", "/v1/files/{id}/content", batches.download_file),
    _CreateBatch("POST", "/v1/batches", batches.create_batch),
    _ListBatches("GET", "/v1/batches", batches.list_batches),
    _ById("GET", "/v1/batches/{id}", batches.get_batch, render_batch),
    _ById("POST", "/v1/batches/{id}/cancel", batches.cancel_batch, render_batch),
)

"""Mounts the two verbs that carry files. A push takes an archive, and a pull returns a zip."""

import asyncio
import io
import json
import zipfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing
from typing import Any

from pydantic import Field, Json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from lorafleet import types
from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.api.dialect import read_body
from lorafleet_cluster.gateway.api.rest.endpoint import (
    HEADERS,
    JSON,
    MAX_JSON_BYTES,
    Arguments,
    Endpoint,
    json_text,
    parse_json,
)
from lorafleet_cluster.gateway.management.push_request import PushRequest
from lorafleet_cluster.gateway.management.upload import FileHeader
from lorafleet_cluster.gateway.management.verbs import ManagementContext
from lorafleet_cluster.gateway.request import CLIENT_TIMEOUT_S

MAX_UNLABELLED_BYTES = 64 << 10  # of JSON whose content type does not say so
ZIP = "application/zip"


class PushSettings(Arguments):
    base: str = Field("", description="By default, that of its earlier versions, or the only one.")
    no_promote: bool = Field(False, description="Leave the name where it is.")
    accept: list[types.Acceptable] = Field([], description="What to serve, and not refuse.")


class PushQuery(PushSettings):
    defaults: Json[types.Defaults] | None = None
    labels: Json[dict[str, str]] | None = None
    retention: Json[types.Retention] | None = None
    filename: str = Field("adapter", description="What to call a body that is no archive.")


class PushSource(PushSettings):
    """An adapter for the fleet to fetch."""

    uri: str = Field(min_length=1, description="An `hf://`, `s3://` or `gs://` address.")
    hub_token: str = Field("", repr=False, description="Used once, and not kept.")
    defaults: types.Defaults | None = None
    labels: dict[str, str] | None = None
    retention: types.Retention | None = None


class PushEndpoint(Endpoint):
    description = (
        "Adds a version, and answers once it can be called. The body is a zip, a tar or a single "
        "file of weights, or else JSON that names a source."
    )
    query_model = PushQuery
    body_model = PushSource

    async def respond(
        self, context: ManagementContext, caller: Caller, request: Request, send: Send
    ) -> None:
        query = self.parse_query(request)
        with caller.cancel_on_revoke():
            body = await _read_if_short(request)
        fields = dict(query)
        file = FileHeader(path=fields.pop("filename"), size_bytes=_content_length(request))
        if body is not None and _is_json(request, body):
            source = parse_json(PushSource, body)
            if twice := query.model_fields_set & source.model_fields_set:
                raise InvalidRequestError(f"Give {min(twice)} in the query or the body, not both.")
            fields |= {name: getattr(source, name) for name in source.model_fields_set}
        elif file.size_bytes == 0 or _media_type(request).startswith("multipart/"):
            raise InvalidRequestError(
                "Send an archive as the whole body, as `curl --data-binary @FILE` does, or JSON "
                "with a `uri`."
            )
        else:
            fields["files"] = [file]
        fields["defaults"] = _as_pushed(fields["defaults"] or types.Defaults())
        fields["labels"] = fields["labels"] or {}
        fields["retention"] = fields["retention"] and vars(fields["retention"])
        push = PushRequest(**request.path_params, **fields)
        version = await self.verb(context, caller, push, body_chunks(request, body))
        await self.reply(version)(request.scope, request.receive, send)


async def _read_if_short(request: Request) -> bytes | None:
    """Returns a body that may be JSON. An upload waits, so that it can be refused unsent."""
    size = _content_length(request)
    if _media_type(request) == JSON or (size is not None and size <= MAX_UNLABELLED_BYTES):
        return await read_body(request, MAX_JSON_BYTES)
    return None


def _is_json(request: Request, body: bytes) -> bool:
    """`curl -d` labels JSON as a form, and an archive too, so the body's start must tell."""
    return _media_type(request) == JSON or (json_text(body) or "").lstrip().startswith("{")


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _content_length(request: Request) -> int | None:
    """Returns None for a body that is sent in chunks, as from a pipe."""
    if "transfer-encoding" in request.headers:
        return None
    return int(request.headers.get("content-length", 0))


async def body_chunks(request: Request, body: bytes | None = None) -> AsyncIterator[bytes]:
    """Yields the body as it arrives, or at once if it has been read."""
    if body is not None:
        yield body
        return
    try:
        async for chunk in request.stream():
            yield chunk
    except ClientDisconnect:
        raise InvalidRequestError("The connection closed before the upload ended.") from None


def _as_pushed(defaults: types.Defaults) -> dict[str, Any]:
    """Returns the defaults as a `PushRequest` has them, with the template's variables in text."""
    given = {name: value for name, value in vars(defaults).items() if value is not None}
    return given | {"chat_template_kwargs": json.dumps(defaults.chat_template_kwargs)}


class PullEndpoint(Endpoint):
    description = "Returns a version's files in a zip."
    reply_type = bytes

    async def respond(
        self, context: ManagementContext, caller: Caller, request: Request, send: Send
    ) -> None:
        files = self.verb(context, caller, **request.path_params, **dict(self.parse_query(request)))
        async with aclosing(files), aclosing(_zipped(files)) as blocks:
            with caller.cancel_on_revoke():
                await send_download(request, send, {"content-type": ZIP}, blocks)


async def send_download(
    request: Request, send: Send, headers: dict[str, str], blocks: AsyncIterator[bytes]
) -> None:
    """Sends a reply as it is read, for as long as its client stays."""
    first = await anext(blocks, b"")  # until it comes, a failure can still set the status
    await send(
        {"type": "http.response.start", "status": 200, "headers": Headers(headers | HEADERS).raw}
    )
    await _send_block(send, first)
    async for block in blocks:
        if await request.is_disconnected():
            return
        await _send_block(send, block)
    await _send_block(send, b"", is_last=True)


async def _send_block(send: Send, block: bytes, is_last: bool = False) -> None:
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_S):
            await send({"type": "http.response.body", "body": block, "more_body": not is_last})
    except TimeoutError:
        raise asyncio.CancelledError from None  # as if the client had left


class _Pipe(io.RawIOBase):
    """A file that cannot seek, so that zipfile never goes back to what has been sent."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: Any) -> int:
        self._written += data
        return len(data)

    def take(self) -> bytes:
        taken, self._written = bytes(self._written), bytearray()
        return taken


async def _zipped(files: AsyncIterator[tuple[str, bytes]]) -> AsyncGenerator[bytes, None]:
    """Yields a zip as it is made. Unlike a tar, it needs no file's size ahead of its bytes."""
    pipe, current = _Pipe(), None
    # Weights hardly shrink, but readers that stream need deflate to find where a member ends.
    with (
        zipfile.ZipFile(pipe, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive,
        ExitStack() as open_member,
    ):
        async for path, chunk in files:
            if path != current:
                open_member.close()
                member = open_member.enter_context(archive.open(path, "w", force_zip64=True))
                current = path
            member.write(chunk)
            yield pipe.take()
    yield pipe.take()

"""Keeps web pages from driving the proxy, which holds a key and reads files. Renders errors."""

import json
import logging
import math
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from lorafleet._endpoint import is_loopback_host
from lorafleet.errors import (
    InvalidRequestError,
    LorafleetError,
    NotFoundError,
    PermissionDeniedError,
)

logger = logging.getLogger(__name__)

Json = dict[str, Any]

ANY_ADDRESS = "0.0.0.0"  # TRL's default host, which Linux takes for loopback


@web.middleware
async def refuse_web_pages(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A page's POST has an Origin. One whose domain resolves to loopback has that as its Host."""
    if "Origin" in request.headers or not _is_local(request):
        raise PermissionDeniedError(
            "The proxy answers only programs on its own machine that call it as 127.0.0.1 or "
            "localhost, and no web page."
        )
    return await handler(request)


@web.middleware
async def render_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Gives errors OpenAI's shape. It prints them too, since trainers often show only a status."""
    try:
        return await handler(request)
    except web.HTTPNotFound:  # not printed: trainers poll for routes that they can do without
        return error_response(
            NotFoundError(
                f"The proxy has no route {request.path!r:.200}. It serves what trainers call, and "
                "the fleet itself serves the rest."
            )
        )
    except LorafleetError as error:
        logger.warning("%s %s failed: %s", request.method, request.path, error)
        return error_response(error)


def error_reply(error: LorafleetError) -> Json:
    kind = "server_error" if error.http_status >= 500 else "invalid_request_error"
    fields = {"message": str(error), "type": kind, "param": error.param}
    return {"error": fields | {"code": error.reason.lower()}}


async def read_json(request: web.Request) -> Json:
    """Returns the body. A page cannot send this content type to another site without asking."""
    if request.content_type != "application/json":
        raise InvalidRequestError("Send the header `Content-Type: application/json`.")
    with suppress(ValueError, RecursionError):
        if isinstance(body := json.loads(await request.read()), dict):
            return body
    raise InvalidRequestError("The body must be a JSON object.")


def required_text(body: Json, field: str) -> str:
    if isinstance(text := body.get(field), str) and text:
        return text
    raise InvalidRequestError(f"{field} must be a string that is not empty.", param=field)


def _is_local(request: web.Request) -> bool:
    with suppress(ValueError):
        host = request.url.host or ""
        return host == ANY_ADDRESS or is_loopback_host(host)
    return False


def error_response(error: LorafleetError) -> web.Response:
    wait = {} if error.retry_after is None else {"Retry-After": str(math.ceil(error.retry_after))}
    return web.json_response(error_reply(error), status=error.http_status, headers=wait)

"""Errors as HTTP responses. Their body has OpenAI's shape, unless a dialect renders its own."""

import math
from collections.abc import Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from lorafleet.errors import InvalidRequestError, LorafleetError, NotFoundError, UnavailableError
from lorafleet_cluster.gateway.request import Json
from lorafleet_store.names import quoted

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
PARAMS = {"json_schema": "response_format"}  # where OpenAI's API has another name
ROUTES = (
    "POST /v1/completions, /v1/chat/completions, /v1/responses, /v1/messages and GET /v1/models, "
    "and for batch jobs /v1/files and /v1/batches"
)


def error_reply(error: LorafleetError) -> Json:
    kind = "server_error" if error.http_status >= 500 else "invalid_request_error"
    fields = {
        "message": str(error),
        "type": TYPES.get(error.http_status, kind),
        "param": PARAMS.get(error.param or "", error.param),
        "code": error.reason.lower(),
    }
    return {"error": fields | ({"quota": error.quota} if error.quota else {})}


async def error_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, LorafleetError)
    return render_error_response(error, error_reply)


def render_error_response(
    error: LorafleetError, render: Callable[[LorafleetError], Json]
) -> Response:
    """Returns the error's status and body, with headers that say whether and when to retry."""
    headers = {"www-authenticate": "Bearer"} if error.http_status == 401 else {}
    if error.retry_after is not None:
        headers["retry-after"] = str(math.ceil(error.retry_after))
        headers["retry-after-ms"] = str(math.ceil(error.retry_after * 1000))
    elif not isinstance(error, UnavailableError):
        headers["x-should-retry"] = "false"  # OpenAI's clients would retry any 409, 429 or 5xx
    return JSONResponse(render(error), error.http_status, headers)


async def no_route_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    kind = NotFoundError if error.status_code == 404 else InvalidRequestError
    route = quoted(f"{request.method} {request.scope['path']}")
    routes = f"This API has {ROUTES}. /openapi.json lists the routes for management."
    reply = error_reply(kind(f"There is no route {route}. {routes}"))
    return JSONResponse(reply, error.status_code, error.headers)

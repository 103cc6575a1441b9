"""The route of the Responses API."""

from starlette.routing import Route

from lorafleet_cluster.gateway.api.dialect import Dialect, Renderer
from lorafleet_cluster.gateway.api.errors import error_reply
from lorafleet_cluster.gateway.api.responses.replies import ResponseRenderer
from lorafleet_cluster.gateway.api.responses.requests import ResponseBody
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline
from lorafleet_cluster.gateway.request import InferenceRequest


def _parse(text: bytes, request_id: str) -> tuple[InferenceRequest, Renderer]:
    body = ResponseBody.model_validate_json(text)
    return body.to_request(), ResponseRenderer(body, request_id)


RESPONSES = Dialect("/v1/responses", _parse, error_reply)


def responses_routes(pipeline: InferencePipeline) -> list[Route]:
    return [RESPONSES.route(pipeline)]

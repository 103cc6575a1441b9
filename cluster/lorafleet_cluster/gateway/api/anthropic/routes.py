"""Anthropic's routes: messages, and the count of their tokens."""

from starlette.routing import Route

from lorafleet_cluster.gateway.api.anthropic.replies import MessageRenderer, error_reply
from lorafleet_cluster.gateway.api.anthropic.requests import CountTokensBody, MessagesBody
from lorafleet_cluster.gateway.api.dialect import Dialect, Query, Renderer
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline, RequestContext
from lorafleet_cluster.gateway.request import InferenceRequest, Json


def anthropic_routes(pipeline: InferencePipeline) -> list[Route]:
    return [
        MESSAGES.route(pipeline),
        Query("/v1/messages/count_tokens", _parse_count, _count, error_reply).route(pipeline),
    ]


def _parse(text: bytes, request_id: str) -> tuple[InferenceRequest, Renderer]:
    return MessagesBody.model_validate_json(text).to_request(), MessageRenderer(request_id)


MESSAGES = Dialect("/v1/messages", _parse, error_reply)


def _parse_count(text: bytes) -> InferenceRequest:
    return CountTokensBody.model_validate_json(text).to_request()


async def _count(
    pipeline: InferencePipeline, request: InferenceRequest, context: RequestContext
) -> Json:
    return {"input_tokens": len((await pipeline.tokenize(request, context)).ids)}

"""vLLM's `/tokenize` and `/detokenize`, with each adapter's own tokenizer and chat template."""

from pydantic import Field
from pydantic_core import from_json
from starlette.routing import Route

from lorafleet.errors import InvalidRequestError
from lorafleet_cluster.gateway.api.dialect import Query
from lorafleet_cluster.gateway.api.errors import error_reply
from lorafleet_cluster.gateway.api.json_stream import in_batches
from lorafleet_cluster.gateway.api.openai.requests import ChatBody, CompletionBody
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline, RequestContext
from lorafleet_cluster.gateway.request import InferenceRequest, Json, Mix


class TextBody(CompletionBody):
    prompt: list[str] = Field(min_length=1, max_length=1)  # type: ignore[assignment]
    return_token_strs: bool = False


class MessagesBody(ChatBody):
    return_token_strs: bool = False


class TokensBody(Mix):
    model: str
    tokens: list[int] = Field(fail_fast=True)
    user: str = Field("", max_length=256)


def tokenizing_routes(pipeline: InferencePipeline) -> list[Route]:
    return [
        Query("/tokenize", _parse_prompt, _tokenize, error_reply).route(pipeline),
        Query("/detokenize", _parse_tokens, _detokenize, error_reply).route(pipeline),
    ]


def _parse_prompt(text: bytes) -> tuple[InferenceRequest, bool]:
    try:
        fields = from_json(text)
    except ValueError as error:
        raise InvalidRequestError(f"Invalid JSON: {error}.") from None
    is_chat = isinstance(fields, dict) and fields.get("messages") is not None
    body = MessagesBody.model_validate(fields) if is_chat else TextBody.model_validate(fields)
    return body.to_request(), body.return_token_strs


async def _tokenize(
    pipeline: InferencePipeline, parsed: tuple[InferenceRequest, bool], context: RequestContext
) -> Json:
    request, wants_pieces = parsed
    ids, model, tokenizer = await pipeline.tokenize(request, context)
    if wants_pieces:
        await tokenizer.check_spelling_fits(ids, "return_token_strs")
    pieces = (list(map(tokenizer.piece, batch)) for batch in in_batches(ids))
    return {
        "model": model.label,
        "count": len(ids),
        "max_model_len": model.largest_context,
        "tokens": in_batches(ids),
        "token_strs": pieces if wants_pieces else None,
    }


def _parse_tokens(text: bytes) -> InferenceRequest:
    body = TokensBody.model_validate_json(text)
    names = body.model_dump(exclude={"tokens"})
    return InferenceRequest.model_validate(names | {"prompts": [body.tokens]})


async def _detokenize(
    pipeline: InferencePipeline, request: InferenceRequest, context: RequestContext
) -> Json:
    return {"prompt": await pipeline.detokenize(request, context)}

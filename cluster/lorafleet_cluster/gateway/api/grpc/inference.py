"""lorafleet.v1.InferenceService. gRPC cancels a handler when its caller leaves or times out."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from itertools import chain, islice
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from pydantic import TypeAdapter

from lorafleet.errors import InvalidRequestError
from lorafleet.v1 import inference_pb2 as pb
from lorafleet_cluster.gateway.access.auth import Authenticator
from lorafleet_cluster.gateway.api.grpc.calls import Context, errors_as_status, header, write_all
from lorafleet_cluster.gateway.api.grpc.convert import set_fields
from lorafleet_cluster.gateway.events import Part
from lorafleet_cluster.gateway.inference.pipeline import Generating, InferencePipeline
from lorafleet_cluster.gateway.request import (
    MAX_ANSWERS,
    MAX_MESSAGES,
    Json,
    JsonObject,
    Message,
    Options,
    Order,
    Prompt,
    chat_of,
    new_request_id,
)
from lorafleet_cluster.gateway.telemetry.request_trace import Observer
from lorafleet_cluster.validation import validating_request

Request = pb.GenerateRequest | pb.StreamGenerateRequest

AN_OBJECT = TypeAdapter[Json](JsonObject)
LENGTH_DELIMITED = 2  # protobuf's wire type for a message
TOOL_CHOICES = {
    pb.TOOL_CHOICE_UNSPECIFIED: "auto",
    pb.TOOL_CHOICE_AUTO: "auto",
    pb.TOOL_CHOICE_NONE: "none",
    pb.TOOL_CHOICE_REQUIRED: "required",
}


class InferenceService:
    """It takes and gives bytes, since gRPC would parse or write any message in one piece."""

    def __init__(
        self, auth: Authenticator, inference: InferencePipeline, observer: Observer
    ) -> None:
        self._auth = auth
        self._observer = observer
        self._inference = inference

    def add_to(self, server: grpc.aio.Server) -> None:
        methods: dict[str, Any] = {
            "Generate": grpc.unary_unary_rpc_method_handler(self.Generate),
            "StreamGenerate": grpc.unary_stream_rpc_method_handler(self.StreamGenerate),
        }
        name = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])

    async def Generate(self, body: bytes, context: Context) -> bytes:
        async with self._generating(pb.GenerateRequest, body, context) as generating:
            fields = await generating.in_slices(map(_as_a_field, await generating.whole()))
            return b"".join(chain.from_iterable(fields))

    async def StreamGenerate(self, body: bytes, context: Context) -> None:
        async with (
            self._generating(pb.StreamGenerateRequest, body, context) as generating,
            aclosing(generating.parts()) as parts,
        ):
            await write_all(context, (b"".join(part.on_the_wire()) async for part in parts))

    @asynccontextmanager
    async def _generating(
        self, kind: type[Request], body: bytes, context: Context
    ) -> AsyncIterator[Generating]:
        async with errors_as_status(context):
            with self._observer.watching(new_request_id(), header(context, "traceparent")) as watch:
                caller = await self._auth.authenticate(header(context, "authorization"), "infer")
                watch.note_tenant(caller.grant.tenant)
                with caller.cancel_on_revoke():
                    order = await self._inference.processors.parse(
                        caller.share, len(body), lambda: _order(_parsed(kind, body), watch.id)
                    )
                    yield await self._inference.start(caller, order, watch)


def _as_a_field(answer: Part) -> list[bytes | bytearray]:
    """One of GenerateResponse's `generations`: its tag, its length as a varint, and its bytes."""
    pieces = answer.on_the_wire()
    head = bytearray([pb.GenerateResponse.GENERATIONS_FIELD_NUMBER << 3 | LENGTH_DELIMITED])
    length = sum(map(len, pieces))
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return [head, *pieces]


def _parsed(kind: type[Request], body: bytes) -> Request:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise InvalidRequestError(f"The request is no {kind.__name__}. Check the client.") from None


def _order(request: Request, request_id: str) -> Order:
    options, is_streamed = request.options, isinstance(request, pb.StreamGenerateRequest)
    _check_counts(request)
    fields = (
        set_fields(options)
        | {
            "adapters": list(map(set_fields, request.adapters)),
            "stop": options.stop[:MAX_MESSAGES],  # enough to be refused
            "stop_token_ids": options.stop_token_ids[:MAX_MESSAGES],
            "logit_bias": dict(islice(options.logit_bias.items(), MAX_MESSAGES)),
            "tool_choice": TOOL_CHOICES.get(options.tool_choice),
        }
    )
    with validating_request():
        prompts = list(map(_prompt, request.prompts))
        checked = Options.model_validate(fields | {"tools": list(map(_tool, options.tools))})
        return Order(request.model, prompts, checked, is_streamed, request_id)


def _check_counts(request: Request) -> None:
    """A body can hold a million empty ones, and reading them would hold up every stream."""
    count = len(request.prompts) + len(request.adapters) + len(request.options.tools)
    for prompt in request.prompts[:MAX_ANSWERS]:
        messages = prompt.chat.messages
        count += len(messages) + sum(len(each.tool_calls) for each in messages[:MAX_MESSAGES])
        if count > MAX_MESSAGES:
            break
    if count > MAX_MESSAGES:
        raise InvalidRequestError(
            f"The request has over {MAX_MESSAGES} prompts, messages, tools and calls in all. "
            "Send fewer."
        )


def _prompt(prompt: pb.Prompt) -> Prompt:
    match prompt.WhichOneof("kind"):
        case "text":
            return prompt.text
        case "tokens":
            return list(prompt.tokens.ids)
        case "chat":
            return chat_of(list(map(_message, prompt.chat.messages)))
    raise InvalidRequestError("A prompt is unset. Send text, a chat or token ids.", param="prompts")


def _message(message: pb.Message) -> Message:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    fields = set_fields(message) | {"content": message.content, "tool_calls": calls}
    others = fields.pop("other_fields", None)
    return Message.model_validate(AN_OBJECT.validate_python(others) | fields if others else fields)


def _tool(tool: pb.Tool) -> Json:
    return AN_OBJECT.validate_python(tool.definition) if tool.definition else set_fields(tool)

"""lorafleet.v1.InferenceService: parses its requests, and renders answers as its messages.

gRPC cancels a handler when its caller leaves or times out.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict
from itertools import islice
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from pydantic import TypeAdapter

from lorafleet.errors import InvalidRequestError
from lorafleet.v1 import inference_pb2 as pb
from lorafleet_cluster.gateway.api.grpc.calls import Context, errors_as_status, header, write_all
from lorafleet_cluster.gateway.api.grpc.convert import set_fields
from lorafleet_cluster.gateway.events import CompletionOutput, Logprobs, Served, TokenLogprob
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline, RequestContext
from lorafleet_cluster.gateway.request import (
    MAX_ANSWERS,
    MAX_MESSAGES,
    InferenceRequest,
    Json,
    JsonObject,
    Message,
    Prompt,
    StructuredOutputs,
    chat_of,
    client_request_id,
    new_request_id,
)
from lorafleet_cluster.validation import validating_request
from lorafleet_store.fleet.placement import Tier

Request = pb.GenerateRequest | pb.StreamGenerateRequest

AN_OBJECT = TypeAdapter[Json](JsonObject)
LENGTH_DELIMITED = 2  # protobuf's wire type for a message
TOOL_CHOICES = {
    pb.TOOL_CHOICE_UNSPECIFIED: "auto",
    pb.TOOL_CHOICE_AUTO: "auto",
    pb.TOOL_CHOICE_NONE: "none",
    pb.TOOL_CHOICE_REQUIRED: "required",
}
LOGPROBS_MODES = {
    pb.LOGPROBS_MODE_UNSPECIFIED: "raw_logprobs",
    pb.LOGPROBS_MODE_RAW_LOGPROBS: "raw_logprobs",
    pb.LOGPROBS_MODE_PROCESSED_LOGPROBS: "processed_logprobs",
}
TIERS = {tier: pb.Tier.Value(f"TIER_{tier.name}") for tier in Tier}
FINISH_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


class InferenceService:
    """Takes and returns bytes, since gRPC would parse or write even a huge message in one go."""

    def __init__(self, pipeline: InferencePipeline) -> None:
        self._pipeline = pipeline

    def add_to(self, server: grpc.aio.Server) -> None:
        methods: dict[str, Any] = {
            "Generate": grpc.unary_unary_rpc_method_handler(self.Generate),
            "StreamGenerate": grpc.unary_stream_rpc_method_handler(self.StreamGenerate),
        }
        name = pb.DESCRIPTOR.services_by_name["InferenceService"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])

    async def Generate(self, body: bytes, call: Context) -> bytes:
        async with self._accept(pb.GenerateRequest, body, call) as (request, context):
            answers = await self._pipeline.generate(request, context)
            renderer, pieces = _Renderer(request, context.trace.id), list[bytes]()
            for answer in answers:
                rendered = await context.in_slices(renderer.render(answer))
                pieces += [_generations_field_header(sum(map(len, rendered))), *rendered]
            return b"".join(pieces)

    async def StreamGenerate(self, body: bytes, call: Context) -> None:
        async def message(part: CompletionOutput) -> bytes:
            pieces = renderer.render(part)
            # Any other part is quick. It has been billed, so it must not wait for a time slice.
            return b"".join(await context.in_slices(pieces) if part.prompt_logprobs else pieces)

        async with (
            self._accept(pb.StreamGenerateRequest, body, call) as (request, context),
            aclosing(self._pipeline.stream(request, context)) as parts,
        ):
            renderer = _Renderer(request, context.trace.id)
            await write_all(call, (await message(part) async for part in parts))

    @asynccontextmanager
    async def _accept(
        self, kind: type[Request], body: bytes, call: Context
    ) -> AsyncIterator[tuple[InferenceRequest, RequestContext]]:
        authorization, traceparent = header(call, "authorization"), header(call, "traceparent")
        clients_id = client_request_id(header(call, "x-request-id"))
        async with (
            errors_as_status(call),
            self._pipeline.accept(
                new_request_id(), authorization, traceparent, clients_id
            ) as context,
        ):
            with context.caller.cancel_on_revoke():
                yield await context.parse(len(body), lambda: _parse(kind, body)), context


# Requests


def _parse(kind: type[Request], body: bytes) -> InferenceRequest:
    try:
        request = kind.FromString(body)
    except DecodeError:
        raise InvalidRequestError(f"The request is no {kind.__name__}. Check the client.") from None
    options = request.options
    _check_counts(request)
    fields = (
        set_fields(options)
        | {
            "model": request.model,
            "stream": kind is pb.StreamGenerateRequest,
            "adapters": list(map(set_fields, request.adapters)),
            "stop": options.stop[:MAX_MESSAGES],  # enough to be refused
            "stop_token_ids": options.stop_token_ids[:MAX_MESSAGES],
            "logit_bias": dict(islice(options.logit_bias.items(), MAX_MESSAGES)),
            "tool_choice": TOOL_CHOICES.get(options.tool_choice),
            "logprobs_mode": LOGPROBS_MODES.get(options.logprobs_mode, options.logprobs_mode),
        }
    )
    with validating_request():
        fields["prompts"] = list(map(_prompt, request.prompts))
        fields["tools"] = list(map(_tool, options.tools))
        if options.HasField("structured_outputs"):
            fields["structured_outputs"] = _structured_outputs(options.structured_outputs)
        return InferenceRequest.model_validate(fields)


def _structured_outputs(outputs: pb.StructuredOutputs) -> StructuredOutputs:
    choice = outputs.choice[:MAX_MESSAGES] or None  # enough to be refused
    return StructuredOutputs.model_validate(set_fields(outputs) | {"choice": choice})


def _check_counts(request: Request) -> None:
    """Refuses too many items. A body can hold a million, and reading them would stall the loop."""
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


# Answers


class _Renderer:
    """Serializes one request's `Generation` messages.

    It does so in pieces: messages that are joined on the wire read as one, with their lists joined.
    """

    def __init__(self, request: InferenceRequest, request_id: str) -> None:
        self._request = request
        self._request_id = request_id
        self._latest_calls: dict[int, str] = {}  # the id of each streamed answer's
        self._prompt_logprobs: dict[Logprobs, list[bytes]] = {}  # shared by a prompt's answers

    def render(self, part: CompletionOutput) -> Iterator[bytes]:
        if prompt := part.prompt_logprobs:
            if prompt in self._prompt_logprobs:
                yield from self._prompt_logprobs[prompt]
            else:
                pieces = self._prompt_logprobs[prompt] = []
                for messages in _logprob_batches(prompt):
                    pieces.append(pb.Generation(prompt_logprobs=messages).SerializeToString())
                    yield pieces[-1]
        if part.logprobs:
            for messages in _logprob_batches(part.logprobs):
                yield pb.Generation(logprobs=messages).SerializeToString()
        yield self._generation(part).SerializeToString()

    def _generation(self, part: CompletionOutput) -> pb.Generation:
        message = pb.Generation(
            request_id=self._request_id,
            model=part.model,
            index=part.index,
            text=part.text,
            reasoning_content=part.reasoning,
            token_ids=part.token_ids,
            served=_served(part.served),
        )
        for call in part.ended_calls if self._request.stream else part.tool_calls:
            message.tool_calls.add(id=call.id, name=call.name, arguments=call.arguments)
        if more := part.more_arguments:
            message.tool_call_deltas.add(id=self._latest_calls[part.index], arguments=more)
        for call in part.tool_calls if self._request.stream else ():
            message.tool_call_deltas.add(id=call.id, name=call.name, arguments=call.arguments)
            self._latest_calls[part.index] = call.id
        if self._request.return_prompt_token_ids and part.index % self._request.n == 0:
            message.prompt_token_ids.extend(part.prompt_token_ids)
        if finished := part.finished:
            message.finish_reason = FINISH_REASONS[finished.reason]
            message.usage.prompt_tokens = finished.prompt_tokens
            message.usage.output_tokens = finished.output_tokens
            message.usage.cached_tokens = finished.cached_tokens
            message.usage.reasoning_tokens = finished.reasoning_tokens
        return message


def _served(served: Served) -> pb.Served:
    return pb.Served(
        pool=served.pool,
        replica=served.replica,
        digest=served.digest,
        tier=TIERS[served.tier] if served.tier else pb.TIER_UNSPECIFIED,
        quantization=served.quantization,
        other_base=served.other_base,
        route=pb.Route(**asdict(served.route)) if served.route else None,
        timings=None if served.seconds is None else pb.Timings(**served.timings),
    )


def _logprob_batches(logprobs: Logprobs) -> Iterator[list[pb.TokenLogprob]]:
    def with_its_top(token: TokenLogprob) -> pb.TokenLogprob:
        message = _logprob(logprobs, token.id, token.logprob)
        message.text_offset, message.rank = token.text_offset, token.rank
        message.top.extend(_logprob(logprobs, *each) for each in token.top)
        return message

    return (list(map(with_its_top, tokens)) for tokens in logprobs.batches())


def _logprob(logprobs: Logprobs, token_id: int, logprob: float) -> pb.TokenLogprob:
    utf8 = logprobs.token_bytes(token_id)
    text = utf8.decode(errors="replace")
    return pb.TokenLogprob(token_id=token_id, text=text, utf8=utf8, logprob=logprob)


def _generations_field_header(length: int) -> bytes:
    """Returns what precedes one of GenerateResponse's `generations`: its tag, and a varint."""
    head = bytearray([pb.GenerateResponse.GENERATIONS_FIELD_NUMBER << 3 | LENGTH_DELIMITED])
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return bytes(head)

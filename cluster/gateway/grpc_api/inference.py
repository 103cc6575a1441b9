"""lorafleet.v1.InferenceService. gRPC cancels a handler when its caller leaves or times out."""

from contextlib import aclosing

from cluster.gateway.auth import Authenticator
from cluster.gateway.grpc_api.calls import Context, granted, write
from cluster.gateway.inference import Inference
from cluster.gateway.messages import Message, chat_of
from cluster.gateway.request import MAX_ANSWERS, MAX_MESSAGES, Options, Order, Prompt
from cluster.gateway.wire import given
from cluster.validation import checking_a_request
from lorafleet.errors import InvalidRequestError
from lorafleet.v1 import inference_pb2 as pb
from lorafleet.v1.inference_pb2_grpc import InferenceServiceServicer

TOOL_CHOICES = {
    pb.TOOL_CHOICE_UNSPECIFIED: "auto",
    pb.TOOL_CHOICE_AUTO: "auto",
    pb.TOOL_CHOICE_NONE: "none",
    pb.TOOL_CHOICE_REQUIRED: "required",
}


class InferenceService(InferenceServiceServicer):
    def __init__(self, auth: Authenticator, inference: Inference) -> None:
        self._auth = auth
        self._inference = inference

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with granted(self._auth, context, "infer") as grant:
            generating = await self._inference.start(grant, _order(request, is_streamed=False))
            return pb.GenerateResponse(generations=await generating.whole())

    async def StreamGenerate(  # type: ignore[override]
        self, request: pb.StreamGenerateRequest, context: Context
    ) -> None:
        async with granted(self._auth, context, "infer") as grant:
            generating = await self._inference.start(grant, _order(request, is_streamed=True))
            async with aclosing(generating.parts) as parts:
                async for part in parts:
                    await write(context, part)


def _order(request: pb.GenerateRequest | pb.StreamGenerateRequest, is_streamed: bool) -> Order:
    options = request.options
    _check_counts(request)
    fields = given(options) | {
        "adapters": list(map(given, request.adapters)),
        "stop": list(options.stop),
        "logit_bias": dict(options.logit_bias),
        "tools": list(map(given, options.tools)),
        "tool_choice": TOOL_CHOICES.get(options.tool_choice),
    }
    with checking_a_request():
        prompts = list(map(_prompt, request.prompts))
        return Order(request.model, prompts, Options.model_validate(fields), is_streamed)


def _check_counts(request: pb.GenerateRequest | pb.StreamGenerateRequest) -> None:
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
    return Message.model_validate(given(message) | {"tool_calls": calls})

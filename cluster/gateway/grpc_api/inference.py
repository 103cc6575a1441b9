"""lorafleet.v1.InferenceService. gRPC cancels a handler when its caller leaves or times out."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from adapter_store.tenants import Grant
from cluster.gateway.auth import Authenticator
from cluster.gateway.grpc_api.calls import Context, granted
from cluster.gateway.inference import Generating, Inference
from cluster.gateway.request import Chat, Options, Prompt
from cluster.gateway.wire import given
from cluster.validation import checking_a_request
from lorafleet.errors import InvalidRequestError
from lorafleet.v1 import inference_pb2 as pb
from lorafleet.v1.inference_pb2_grpc import InferenceServiceServicer


class InferenceService(InferenceServiceServicer):
    def __init__(self, auth: Authenticator, inference: Inference) -> None:
        self._auth = auth
        self._inference = inference

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with granted(self._auth, context, "infer") as grant:
            generating = await self._start(grant, request)
            return pb.GenerateResponse(generations=[await generating.whole()])

    async def StreamGenerate(
        self, request: pb.StreamGenerateRequest, context: Context
    ) -> AsyncIterator[pb.Generation]:
        async with granted(self._auth, context, "infer") as grant:
            generating = await self._start(grant, request)
            async with aclosing(generating.parts) as parts:
                async for part in parts:
                    yield part

    async def _start(
        self, grant: Grant, request: pb.GenerateRequest | pb.StreamGenerateRequest
    ) -> Generating:
        lists = {"stop": list(request.options.stop), "adapters": list(map(given, request.adapters))}
        with checking_a_request():
            options = Options.model_validate(given(request.options) | lists)
        prompt = _prompt(next(iter(request.prompts), pb.Prompt()))
        return await self._inference.start(grant, request.model, prompt, options)


def _prompt(prompt: pb.Prompt) -> Prompt:
    match prompt.WhichOneof("kind"):
        case "text":
            return prompt.text
        case "tokens":
            return list(prompt.tokens.ids)
        case "chat":
            return Chat([{"role": m.role, "content": m.content} for m in prompt.chat.messages])
    raise InvalidRequestError("The request has no prompt. Send text, a chat or token ids.")

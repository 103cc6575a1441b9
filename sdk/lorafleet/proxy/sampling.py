"""Forwards generation to the exact version that the trainer names, and gives its name back."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import ClientResponse, web

from lorafleet.errors import InvalidRequestError, UnavailableError
from lorafleet.proxy import sampling_mask, token_route
from lorafleet.proxy.gateway import Gateway
from lorafleet.proxy.guard import Json, error_reply, read_json, required_text
from lorafleet.proxy.policies import Policies, is_reloaded_in_place

# A trainer learns from the distribution that it asked for, so a model's own defaults stay out.
NEUTRAL_SAMPLING: Json = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
REQUEST_HEADERS = ("traceparent", "x-request-id")
REPLY_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-request-id", "x-should-retry")


class SamplingRoutes:
    """`defaults` are what vLLM would take from its flags, for requests that do not say."""

    def __init__(
        self,
        policies: Policies,
        gateway: Gateway,
        resumed: asyncio.Event,
        defaults: Json,
        returns_masks: bool,
    ) -> None:
        self._policies = policies
        self._gateway = gateway
        self._resumed = resumed
        self._defaults = NEUTRAL_SAMPLING | defaults
        self._returns_masks = returns_masks

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self.complete),
            web.post("/v1/chat/completions", self.complete),
            web.post("/inference/v1/generate", self.generate),
            web.post("/tokenize", self.tokenize),
            web.post("/detokenize", self.tokenize),
        ]

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = self._with_defaults(await read_json(request))
        return await self._forward(request, request.path, body)

    async def generate(self, request: web.Request) -> web.StreamResponse:
        asked = await read_json(request)
        body = self._with_defaults(token_route.to_completion(asked))
        if "max_tokens" not in body:  # here vLLM fills the context, where a completion stops at 16
            context = max(pool.context_length for pool in (await self._policies.base()).pools)
            body["max_tokens"] = max(context - len(body["prompt"]), 1)

        def render(completion: Json) -> Json:
            reply = token_route.from_completion(completion, asked)
            return sampling_mask.with_masks(reply, body) if self._returns_masks else reply

        sent = sampling_mask.with_all_candidates(body) if self._returns_masks else body
        return await self._forward(request, "/v1/completions", sent, render)

    async def tokenize(self, request: web.Request) -> web.StreamResponse:
        return await self._forward(request, request.path, await read_json(request))

    def _with_defaults(self, body: Json) -> Json:
        return self._defaults | {name: value for name, value in body.items() if value is not None}

    async def _forward(
        self, request: web.Request, path: str, body: Json, render: Callable[[Json], Json] = dict
    ) -> web.StreamResponse:
        if body.get("adapters"):  # its names would be the fleet's, and reach beyond the run
            raise InvalidRequestError(
                "The proxy takes no mix of adapters. Send that to the fleet.", param="adapters"
            )
        name = required_text(body, "model") if body.get("model") else self._policies.run.model
        async with self._post_pinned(request, path, body, name) as reply:
            headers = {each: reply.headers[each] for each in REPLY_HEADERS if each in reply.headers}
            if reply.status != 200:
                return web.Response(body=await reply.read(), status=reply.status, headers=headers)
            if reply.content_type != "text/event-stream":
                whole = render(_renamed(await reply.json(), name))
                return web.Response(body=json.dumps(whole).encode(), headers=headers)
            stream = web.StreamResponse(headers=headers)
            with suppress(ConnectionError):  # the trainer has left
                await stream.prepare(request)
                async for events in self._renamed_events(reply, name):
                    await stream.write(events)
            return stream

    @asynccontextmanager
    async def _post_pinned(
        self, request: web.Request, path: str, body: Json, name: str
    ) -> AsyncIterator[ClientResponse]:
        """Names a version by its number, since a gateway may follow an alias a second late."""
        if name in self._policies and is_reloaded_in_place(name):
            await self._resumed.wait()
        headers = {
            each: request.headers[each] for each in REQUEST_HEADERS if each in request.headers
        }
        version = await self._policies.pin(name)
        async with self._gateway.post(path, body | {"model": version}, headers) as reply:
            if reply.status != 404:
                yield reply
                return
        version = await self._policies.pin(name, missing=version)
        async with self._gateway.post(path, body | {"model": version}, headers) as reply:
            yield reply

    async def _renamed_events(self, reply: ClientResponse, name: str) -> AsyncIterator[bytes]:
        """Yields whole events as they come, and ends with an error if the fleet is lost."""
        rest = b""
        try:
            with self._gateway.translating_errors():
                async for received in reply.content.iter_any():
                    *events, rest = (rest + received).split(b"\n\n")
                    yield b"".join(_renamed_event(event, name) for event in events)
        except UnavailableError as error:
            yield _event(error_reply(error))


def _renamed(reply: Json, name: str) -> Json:
    return reply | {"model": name} if "model" in reply else reply


def _renamed_event(event: bytes, name: str) -> bytes:
    if not event.startswith(b"data: {"):
        return event + b"\n\n"
    return _event(_renamed(json.loads(event.removeprefix(b"data: ")), name))


def _event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()

"""A request's main path, the same for gRPC and HTTP."""

import secrets
import uuid
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, replace

from adapter_store.tenants import Grant
from cluster.gateway.answer import Answer
from cluster.gateway.codecs import Codecs
from cluster.gateway.directory import Directory, Model
from cluster.gateway.dispatcher import Dispatch, Dispatcher
from cluster.gateway.mixer import Mixer
from cluster.gateway.request import Options, Prompt
from cluster.gateway.wire import TIERS
from deployments.engines.contract import Request, Sampling
from lorafleet.errors import ContextLengthError, InvalidRequestError, UnavailableError
from lorafleet.v1 import inference_pb2 as pb

AMPLE_TOKENS = 2048  # without max_tokens, a pool with this much room for the answer will do


@dataclass(frozen=True)
class Generating:
    prompt_ids: tuple[int, ...]
    parts: AsyncGenerator[pb.Generation, None]  # closing it aborts the request

    async def whole(self) -> pb.Generation:
        whole, texts = pb.Generation(), []
        async with aclosing(self.parts):
            async for part in self.parts:
                whole.MergeFrom(part)
                texts.append(part.text)
        whole.text = "".join(texts)
        return whole


class Inference:
    def __init__(
        self, directory: Directory, mixer: Mixer, codecs: Codecs, dispatcher: Dispatcher
    ) -> None:
        self._directory = directory
        self._mixer = mixer
        self._codecs = codecs
        self._dispatcher = dispatcher

    async def start(self, grant: Grant, name: str, prompt: Prompt, options: Options) -> Generating:
        model = await self._mixer.resolve(grant.tenant, name, options.adapters)
        codec = await self._codecs.get(grant.tenant, model.base, model.own_text)
        request = _request(grant.tenant, model, await codec.encode(prompt), options)
        answer = Answer(request, codec, options.stop)
        await self._mixer.admit(model)
        weight = (await self._directory.tenant(grant.tenant)).weight
        model = _in_pools_with_room(model, request, options)
        dispatching = self._dispatcher.dispatch(model, request, weight, options.explain)
        return Generating(request.prompt, _parts(dispatching, grant, model, request, answer))


async def _parts(
    dispatching: AbstractAsyncContextManager[Dispatch],
    grant: Grant,
    model: Model,
    request: Request,
    answer: Answer,
) -> AsyncGenerator[pb.Generation, None]:
    async with dispatching as dispatch:
        served = pb.Served(
            pool=dispatch.pool.name,
            digest=request.digest or "",
            quantization=dispatch.pool.quantization_for(model.base),
            route=dispatch.route,
        )
        if dispatch.route and "admin" not in grant.scopes:
            served.route.ClearField("offers")  # they show the size of other tenants' requests
        async for reply in dispatch.replies:
            served.replica, served.tier = reply.replica, TIERS[reply.tier]
            part = answer.add(reply.output)
            part.request_id, part.model = request.id, model.label
            part.served.CopyFrom(served)
            served.ClearField("route")  # only the first part has it
            if part.finish_reason:
                break
            yield part
        else:
            raise UnavailableError("The replica ended the answer early. Try again.")
    yield part  # only now, so that a caller's next request finds this one's load gone


def _in_pools_with_room(model: Model, request: Request, options: Options) -> Model:
    length = len(request.prompt) + (options.max_tokens or min(request.max_tokens, AMPLE_TOKENS))
    return replace(
        model, pools=tuple(p for p in model.pools if p.context_for(model.base) >= length)
    )


def _request(tenant: str, model: Model, prompt_ids: list[int], options: Options) -> Request:
    if not prompt_ids:
        raise InvalidRequestError("The prompt is empty. Send at least one token.")
    if min(prompt_ids) < 0 or max(prompt_ids) >= model.vocab_size:
        raise InvalidRequestError(
            f"The prompt has a token id outside the vocabulary of {model.label}, which runs "
            f"from 0 to {model.vocab_size - 1}."
        )
    context = max(pool.context_for(model.base) for pool in model.pools)
    room = context - len(prompt_ids)
    if room < (options.max_tokens or 1):
        remedy = f", or set max_tokens to {room} or less" if room > 0 else ""
        raise ContextLengthError(
            f"The prompt's {len(prompt_ids)} tokens and the answer's {options.max_tokens or 1} "
            f"exceed the context of {context} tokens. Shorten the prompt{remedy}."
        )
    top_k = options.top_k or 0
    return Request(
        id=uuid.uuid4().hex,
        tenant=tenant,
        digest=model.content.digest if model.content else None,
        prompt=tuple(prompt_ids),
        max_tokens=options.max_tokens or room,
        sampling=Sampling(
            temperature=options.temperature,
            top_k=top_k if 0 < top_k < model.vocab_size else None,
            top_p=options.top_p,
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            logprobs=options.logprobs,
        ),
        stop_token_ids=frozenset(() if options.ignore_eos else model.text.stop_token_ids),
    )

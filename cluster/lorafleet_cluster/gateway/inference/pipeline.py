"""The path of a generation request through the gateway, which is the same for every API."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar

from lorafleet_cluster.gateway.access.auth import Authenticator, Caller
from lorafleet_cluster.gateway.access.resolver import MixResolver, ModelResolver, ResolvedModel
from lorafleet_cluster.gateway.events import CompletionOutput, OutputAccumulator
from lorafleet_cluster.gateway.inference.admission import Admission, RequestUsage
from lorafleet_cluster.gateway.inference.postprocess import postprocess
from lorafleet_cluster.gateway.inference.preprocess import (
    PreparedRequest,
    Preprocessor,
    PromptTokens,
)
from lorafleet_cluster.gateway.request import InferenceRequest
from lorafleet_cluster.gateway.routing.dispatcher import Dispatcher, RoutedOutput, RoutingOptions
from lorafleet_cluster.gateway.routing.failover import dispatch_with_failover
from lorafleet_cluster.gateway.telemetry.request_trace import RequestTrace, RequestTracer
from lorafleet_cluster.gateway.time_slicing import TimeSlicer
from lorafleet_deployments.runtime.streams import interleaved, read_ahead
from lorafleet_store.tenants.api_keys import Grant

T = TypeVar("T")


@dataclass(frozen=True)
class RequestContext:
    """One authenticated request: who sent it, its trace, and its share of the event loop."""

    caller: Caller
    trace: RequestTrace
    slicer: TimeSlicer

    async def parse(self, size: int, parse: Callable[[], T]) -> T:
        """Parses a body of `size` bytes in the tenant's turn."""
        return await self.slicer.parse(self.caller.share, size, parse)

    async def in_slices(self, steps: Iterable[T]) -> list[T]:
        """Runs long work, such as rendering a large reply, without holding up other requests."""
        return await self.slicer.in_slices(self.caller.share, steps)


@dataclass(frozen=True)
class InferencePipeline:
    auth: Authenticator
    tracer: RequestTracer
    resolver: ModelResolver
    mix_resolver: MixResolver
    preprocessor: Preprocessor
    admission: Admission
    dispatcher: Dispatcher
    slicer: TimeSlicer

    @asynccontextmanager
    async def accept(
        self, request_id: str, authorization: str | None, traceparent: str, client_request_id: str
    ) -> AsyncIterator[RequestContext]:
        """Authenticates a request, and traces it until the block ends.

        The block should also hold the reply's sending. It lets only a LorafleetError out.
        """
        with self.tracer.trace(request_id, traceparent) as trace:
            trace.record_client_request_id(client_request_id)
            caller = await self.auth.authenticate(authorization, "infer")
            trace.record_tenant(caller.grant.tenant)
            yield RequestContext(caller, trace, self.slicer)

    async def stream(
        self, request: InferenceRequest, context: RequestContext
    ) -> AsyncGenerator[CompletionOutput, None]:
        """Yields the parts of all the request's answers as they come. Closing this aborts it."""
        caller, trace = context.caller, context.trace
        if request.is_background:
            caller.share = caller.share._replace(is_background=True)
            trace.record_background()
            await self.dispatcher.idle_turns.wait()
        else:
            self.dispatcher.idle_turns.hold()

        # Resolve: from a name to a base and an adapter's version.
        model = await self._resolve(request, context)
        tenant = await self.resolver.tenant(caller.grant.tenant)
        queue = self.dispatcher.queue_limits[model.base.id]

        # Background work is never refused as overload: it keeps to `background_window`.
        with nullcontext() if request.is_background else queue.count_open(tenant.name, model):
            # Both are checked again below. Here, a refusal spares the work of tokenizing.
            if not request.is_background:
                queue.check(tenant.name, model, 1)
            await self.admission.check(tenant)

            # Preprocess: from prompts and options to token ids and SamplingParams.
            prepared = await self.preprocessor.prepare(request, model, caller.share, trace.id)
            num_tokens = sum(prepared.prompt_lengths)
            trace.record_prompts(num_tokens)

            # Admit: claim the tenant's quotas, and keep the adapter's blobs from deletion.
            async with self.admission.admit(tenant, model, num_tokens, request.stream) as usage:
                await self.mix_resolver.admit(model)

                # Route each run to a replica, and postprocess its tokens into events.
                routed = self._route(request, prepared, context, usage)
                answers = list(map(postprocess, prepared.runs, routed))

                # Meter each part as the caller gets it.
                unbilled, unfinished = dict(enumerate(prepared.prompt_lengths)), request.num_answers
                async with aclosing(interleaved(answers)) as parts:
                    try:
                        async for part in parts:
                            prompt_tokens = unbilled.pop(part.index // request.n, 0)
                            usage.count(prompt_tokens, len(part.token_ids))
                            unfinished -= bool(part.finished)
                            if not unfinished:
                                break
                            yield part
                    except asyncio.CancelledError:
                        caller.raise_if_revoked()  # a revoked call fails, and is billed as such
                        raise
                    caller.mark_done()

        trace.record_success()
        yield part  # only now, so that the caller's next request finds this one's load gone

    async def generate(
        self, request: InferenceRequest, context: RequestContext
    ) -> list[CompletionOutput]:
        """Returns the request's whole answers, in order."""
        answers = [OutputAccumulator() for _ in range(request.num_answers)]
        async with aclosing(self.stream(request, context)) as parts:
            async for part in parts:
                answers[part.index].add(part)
        return await context.in_slices(map(OutputAccumulator.result, answers))

    async def tokenize(self, request: InferenceRequest, context: RequestContext) -> PromptTokens:
        """Returns the tokens of the request's one prompt, as an engine would get them."""
        async with self._without_an_engine(request, context) as model:
            return await self.preprocessor.tokenize(request, model, context.caller.share)

    async def detokenize(self, request: InferenceRequest, context: RequestContext) -> str:
        """Returns the text of the request's one prompt, which is token ids."""
        (ids,) = request.prompts
        assert isinstance(ids, list)
        async with self._without_an_engine(request, context) as model:
            return await self.preprocessor.detokenize(ids, model, context.caller.share)

    async def resolve(self, request: InferenceRequest, grant: Grant) -> ResolvedModel:
        """Finds the model that the request names, if its key may use it."""
        adapters = request.adapters
        grant.check_generation(request.model, [(each.name, each.scale) for each in adapters])
        model = await self.mix_resolver.resolve(grant.tenant, request.model, adapters, request.user)
        if not model.content:
            grant.check_base_use()
        return model

    @asynccontextmanager
    async def _without_an_engine(
        self, request: InferenceRequest, context: RequestContext
    ) -> AsyncIterator[ResolvedModel]:
        """Admits work that counts as a request against the quotas, but is billed nothing."""
        model = await self._resolve(request, context)
        tenant = await self.resolver.tenant(context.caller.grant.tenant)
        with self.dispatcher.queue_limits[model.base.id].count_open(tenant.name, model):
            async with self.admission.admit(tenant, model, 0, is_streamed=False):
                yield model
        context.trace.record_success()

    async def _resolve(self, request: InferenceRequest, context: RequestContext) -> ResolvedModel:
        model = await self.resolve(request, context.caller.grant)
        context.trace.record_model(model)
        return model

    def _route(
        self,
        request: InferenceRequest,
        prepared: PreparedRequest,
        context: RequestContext,
        usage: RequestUsage,
    ) -> list[AsyncGenerator[RoutedOutput, None]]:
        """Returns a stream of tokens for each run. Each is read ahead, so none holds a slot."""
        trace, streams = context.trace, []
        for number, run in enumerate(prepared.runs):
            options = RoutingOptions(
                context.caller,
                usage.throttle,
                explain=request.explain,
                on_tokens=usage.spend,
                on_failover=trace.record_resume,
                queue_places=0 if number else len(prepared.runs),
            )
            traced = replace(run.request, traceparent=trace.traceparent)
            outputs = dispatch_with_failover(self.dispatcher, run.model, traced, options)
            streams.append(read_ahead(trace.record_outputs(outputs)))
        return streams

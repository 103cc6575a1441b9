"""Runs a planned request: gets each answer's tokens from a replica, and gives them as parts."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from lorafleet.v1 import inference_pb2 as pb
from lorafleet_cluster.gateway.access.auth import Caller
from lorafleet_cluster.gateway.access.resolver import MixResolver, ModelResolver, ResolvedModel
from lorafleet_cluster.gateway.api.grpc.convert import TIERS, timings_message
from lorafleet_cluster.gateway.events import Part, Whole
from lorafleet_cluster.gateway.inference import preprocess
from lorafleet_cluster.gateway.inference.admission import Admission, RequestUsage
from lorafleet_cluster.gateway.inference.postprocess import OutputProcessor
from lorafleet_cluster.gateway.inference.preprocess import Plan, Planner, defaults_of
from lorafleet_cluster.gateway.inference.tokenizer import TokenizerCache
from lorafleet_cluster.gateway.request import Order
from lorafleet_cluster.gateway.routing.dispatcher import Dispatcher, Terms
from lorafleet_cluster.gateway.routing.failover import Delivery, deliveries
from lorafleet_cluster.gateway.telemetry.request_trace import Watch
from lorafleet_cluster.gateway.time_slicing import TimeSlicer
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.protocol import EngineOutput
from lorafleet_deployments.runtime.streams import interleaved, read_ahead
from lorafleet_store.tenants.tenants import Tenant

T = TypeVar("T")
Parts = AsyncGenerator[Part, None]


@dataclass(frozen=True)
class Generating:
    """Nothing is claimed or sent until it is read, which is done once: whole, or in parts."""

    plan: Plan
    caller: Caller
    watch: Watch
    dispatcher: Dispatcher
    processors: TimeSlicer
    admitted: Callable[[], AbstractAsyncContextManager[RequestUsage]]

    async def whole(self) -> list[Part]:
        wholes = [Whole() for _ in self.plan.answers]
        async with aclosing(self.parts()) as parts:
            async for part in parts:
                wholes[part.message.index].add(part)
        return await self.in_slices(map(Whole.joined, wholes))

    async def in_slices(self, steps: Iterable[T]) -> list[T]:
        return await self.processors.in_slices(self.caller.share, steps)

    async def parts(self) -> Parts:
        """Of all the answers, as they come. Closing this aborts the request."""
        n, unbilled = self.plan.order.options.n, dict(enumerate(self.plan.prompt_lengths))
        unfinished = len(self.plan.answers)
        async with self.admitted() as tab, aclosing(self._interleaved(tab)) as parts:
            try:
                async for part in parts:
                    message = part.message
                    tab.count(unbilled.pop(message.index // n, 0), len(message.token_ids))
                    unfinished -= bool(message.finish_reason)
                    if not unfinished:
                        break
                    yield part
            except asyncio.CancelledError:
                self.caller.raise_if_revoked()  # to be stopped is to fail, which is not billed as leaving is
                raise
            self.caller.mark_done()
        self.watch.note_success()
        yield part  # only now, so that a caller's next request finds this one's load gone

    def _interleaved(self, tab: RequestUsage) -> Parts:
        running = self.plan.answers[:: self.plan.answers_per_run]
        return interleaved([self._parts_of(answer, tab) for answer in running])

    async def _parts_of(self, answer: OutputProcessor, tab: RequestUsage) -> Parts:
        async with aclosing(self._deliveries(answer, tab)) as arrived:
            async for delivery in arrived:
                for output in answer.cut(delivery.reply.output):
                    part = await self._next_part(answer, output, delivery)
                    if part.message.finish_reason:
                        break
                    yield part
                if part.message.finish_reason:
                    break
        yield part  # only now, so that a stop string has stopped the engine
        for alike in self.plan.answers[answer.index + 1 : answer.index + self.plan.answers_per_run]:
            yield await self._next_part(alike, output, delivery)

    async def _next_part(
        self, answer: OutputProcessor, output: EngineOutput, delivery: Delivery
    ) -> Part:
        is_first = not answer.num_tokens
        part = await answer.add(output)
        self._describe(part.message, delivery, is_first)
        return part

    def _deliveries(
        self, answer: OutputProcessor, tab: RequestUsage
    ) -> AsyncGenerator[Delivery, None]:
        model, order, watch = self.plan.model_for(answer), self.plan.order, self.watch
        room_for = len(self.plan.answers) // self.plan.answers_per_run if answer.index == 0 else 0
        weight = self.caller.share.weight
        terms = Terms(self.caller, weight, order.options.explain, tab.spend, room_for)
        request = replace(answer.request, traceparent=watch.traceparent)
        coming = deliveries(self.dispatcher, model, request, terms, tab.throttle, watch.note_resume)
        return read_ahead(watch.following(coming))

    def _describe(self, part: pb.Generation, delivery: Delivery, is_first: bool) -> None:
        model, dispatch, served = self.plan.model, delivery.dispatch, part.served
        part.request_id, part.model = self.plan.order.id, model.label
        served.pool = dispatch.pool.name
        served.quantization = dispatch.pool.quantization_for(model.base)
        served.replica, served.tier = delivery.reply.replica, TIERS[delivery.reply.tier]
        served.digest = model.content.digest if model.content else ""
        if part.finish_reason or is_first:
            versions = [model.version] if model.version else [term.version for term in model.terms]
            served.other_base = next(filter(None, (each.other_base for each in versions)), "")
        if dispatch.route and is_first:
            served.route.CopyFrom(dispatch.route)
            if not self.caller.grant.is_operator:
                served.route.ClearField("offers")  # they show the size of other tenants' requests
        if part.finish_reason:
            served.timings.CopyFrom(timings_message(delivery.seconds))


# A request's main path, the same for gRPC and HTTP. `generating.py` has the rest.


class InferencePipeline:
    def __init__(
        self,
        resolver: ModelResolver,
        mix_resolver: MixResolver,
        codecs: TokenizerCache,
        admission: Admission,
        dispatcher: Dispatcher,
        processors: TimeSlicer,
    ) -> None:
        self.processors = processors
        self._resolver = resolver
        self._mix_resolver = mix_resolver
        self._codecs = codecs
        self._admission = admission
        self._dispatcher = dispatcher
        self._planner = Planner()

    async def start(self, caller: Caller, order: Order, watch: Watch) -> Generating:
        grant, adapters, user = caller.grant, order.options.adapters, order.options.user
        grant.check_generation(order.model, [(each.name, each.scale) for each in adapters])
        model = await self._mix_resolver.resolve(grant.tenant, order.model, adapters, user)
        watch.note_model(model)
        if not model.content:
            grant.check_base_use()
        tenant = await self._resolver.tenant(grant.tenant)
        room = self._dispatcher.queue_limits[model.base.id]
        with room.holding(tenant.name, model):
            room.check(tenant.name, model, 1)  # both again later, but these come before the work
            await self._admission.check(tenant)
            plan = await self._plan(caller.share, model, order)
        watch.note_prompts(sum(plan.prompt_lengths))
        admitted = partial(self._admitted, tenant, plan)
        return Generating(plan, caller, watch, self._dispatcher, self.processors, admitted)

    async def _plan(self, share: Share, model: ResolvedModel, order: Order) -> Plan:
        order = preprocess.with_defaults(order, model.text)
        codec = await self._codecs.get(
            share, model.base, model.own_text, preprocess.needs_a_sandbox(order)
        )
        defaults = defaults_of(model, self._resolver.sources[model.base.id])
        return await self._planner.plan(model, codec, order, defaults)

    @asynccontextmanager
    async def _admitted(self, tenant: Tenant, plan: Plan) -> AsyncIterator[RequestUsage]:
        model, num_tokens = plan.model, sum(plan.prompt_lengths)
        admitted = self._admission.admit(tenant, model, num_tokens, plan.order.is_streamed)
        with self._dispatcher.queue_limits[model.base.id].holding(tenant.name, model):
            async with admitted as tab:
                await self._mix_resolver.admit(model)
                yield tab

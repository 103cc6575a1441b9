"""Runs a planned request: gets each answer's tokens from a replica, and gives them as parts."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, replace
from typing import TypeVar

from lorafleet.v1 import inference_pb2 as pb
from lorafleet_cluster.gateway.dispatch.dispatcher import Dispatcher, Terms
from lorafleet_cluster.gateway.dispatch.interleaving import interleaved
from lorafleet_cluster.gateway.dispatch.resuming import Delivery, deliveries
from lorafleet_cluster.gateway.lookup.permit import Permit
from lorafleet_cluster.gateway.observing.watch import Watch
from lorafleet_cluster.gateway.planning import Plan
from lorafleet_cluster.gateway.quotas.admission import Tab
from lorafleet_cluster.gateway.text.answer import Answer
from lorafleet_cluster.gateway.text.parts import Part, Whole
from lorafleet_cluster.gateway.timesharing import Processors
from lorafleet_cluster.gateway.wire import TIERS, timings_message
from lorafleet_deployments.engines.contract import Output
from lorafleet_deployments.reading_ahead import read_ahead

T = TypeVar("T")
Parts = AsyncGenerator[Part, None]


@dataclass(frozen=True)
class Generating:
    """Nothing is claimed or sent until it is read, which is done once: whole, or in parts."""

    plan: Plan
    permit: Permit
    watch: Watch
    dispatcher: Dispatcher
    processors: Processors
    admitted: Callable[[], AbstractAsyncContextManager[Tab]]

    async def whole(self) -> list[Part]:
        wholes = [Whole() for _ in self.plan.answers]
        async with aclosing(self.parts()) as parts:
            async for part in parts:
                wholes[part.message.index].add(part)
        return await self.in_slices(map(Whole.joined, wholes))

    async def in_slices(self, steps: Iterable[T]) -> list[T]:
        return await self.processors.in_slices(self.permit.share, steps)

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
                self.permit.check()  # to be stopped is to fail, which is not billed as leaving is
                raise
            self.permit.note_done()
        self.watch.note_success()
        yield part  # only now, so that a caller's next request finds this one's load gone

    def _interleaved(self, tab: Tab) -> Parts:
        running = self.plan.answers[:: self.plan.answers_per_run]
        return interleaved([self._parts_of(answer, tab) for answer in running])

    async def _parts_of(self, answer: Answer, tab: Tab) -> Parts:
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

    async def _next_part(self, answer: Answer, output: Output, delivery: Delivery) -> Part:
        is_first = not answer.num_tokens
        part = await answer.add(output)
        self._describe(part.message, delivery, is_first)
        return part

    def _deliveries(self, answer: Answer, tab: Tab) -> AsyncGenerator[Delivery, None]:
        model, order, watch = self.plan.model_for(answer), self.plan.order, self.watch
        room_for = len(self.plan.answers) // self.plan.answers_per_run if answer.index == 0 else 0
        weight = self.permit.share.weight
        terms = Terms(self.permit, weight, order.options.explain, tab.spend, room_for)
        request = replace(answer.request, traceparent=watch.traceparent)
        coming = deliveries(self.dispatcher, model, request, terms, tab.brake, watch.note_resume)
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
            if not self.permit.grant.is_operator:
                served.route.ClearField("offers")  # they show the size of other tenants' requests
        if part.finish_reason:
            served.timings.CopyFrom(timings_message(delivery.seconds))

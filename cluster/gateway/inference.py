"""A request's main path, the same for gRPC and HTTP."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from adapter_store.keys import Grant
from cluster.gateway.admission import Admission
from cluster.gateway.answer import Answer
from cluster.gateway.codecs import Codecs
from cluster.gateway.directory import Directory
from cluster.gateway.dispatcher import Dispatcher
from cluster.gateway.interleaving import interleaved
from cluster.gateway.mixer import Mixer
from cluster.gateway.planning import Plan, make_plan
from cluster.gateway.request import Order
from cluster.gateway.schema_checks import SchemaChecks
from cluster.gateway.wire import TIERS, timings_message
from lorafleet.errors import UnavailableError
from lorafleet.v1 import inference_pb2 as pb

Parts = AsyncGenerator[pb.Generation, None]


@dataclass(frozen=True)
class Generating:
    prompt_ids: list[tuple[int, ...]]  # for each answer
    parts: Parts  # of all the answers. Closing it aborts the request

    async def whole(self) -> list[pb.Generation]:
        answers = [pb.Generation() for _ in self.prompt_ids]
        texts: list[list[str]] = [[] for _ in answers]
        async with aclosing(self.parts):
            async for part in self.parts:
                answers[part.index].MergeFrom(part)
                texts[part.index].append(part.text)
        for answer, text in zip(answers, texts, strict=True):
            answer.text = "".join(text)
        return answers


class Inference:
    def __init__(
        self,
        directory: Directory,
        mixer: Mixer,
        codecs: Codecs,
        admission: Admission,
        dispatcher: Dispatcher,
    ) -> None:
        self._directory = directory
        self._mixer = mixer
        self._codecs = codecs
        self._admission = admission
        self._dispatcher = dispatcher
        self._schemas = SchemaChecks()

    async def start(self, grant: Grant, order: Order) -> Generating:
        adapters, user = order.options.adapters, order.options.user
        grant.check_generation(order.model, [(each.name, each.scale) for each in adapters])
        model = await self._mixer.resolve(grant.tenant, order.model, adapters, user)
        codec = await self._codecs.get(grant.tenant, model.base, model.own_text)
        plan = await make_plan(grant.tenant, model, codec, order, self._schemas)
        await self._mixer.admit(model)
        return Generating([a.request.prompt for a in plan.answers], self._parts(grant, plan))

    async def _parts(self, grant: Grant, plan: Plan) -> Parts:
        """Spans the whole request."""
        tenant, order = await self._directory.tenant(grant.tenant), plan.order
        streams = [self._parts_of(answer, grant, plan, tenant.weight) for answer in plan.answers]
        unfinished, unbilled = len(streams), dict(enumerate(plan.prompt_lengths))
        admitted = self._admission.admit(
            tenant, plan.model, sum(plan.prompt_lengths), order.is_streamed
        )
        async with admitted as tab, aclosing(interleaved(streams)) as parts:
            async for part in parts:
                tab.count(unbilled.pop(part.index // order.options.n, 0), len(part.token_ids))
                unfinished -= bool(part.finish_reason)
                if not unfinished:
                    break
                yield part
        yield part  # only now, so that a caller's next request finds this one's load gone

    async def _parts_of(self, answer: Answer, grant: Grant, plan: Plan, weight: float) -> Parts:
        model, request, explain = plan.model_for(answer), answer.request, plan.order.options.explain
        async with self._dispatcher.dispatch(model, request, weight, explain) as dispatch:
            served = pb.Served(
                pool=dispatch.pool.name,
                digest=request.digest or "",
                quantization=dispatch.pool.quantization_for(model.base),
                route=dispatch.route,
            )
            if dispatch.route and not grant.is_operator:
                served.route.ClearField("offers")  # they show the size of other tenants' requests
            async for reply in dispatch.replies:
                served.replica, served.tier = reply.replica, TIERS[reply.tier]
                part = await answer.add(reply.output)
                part.request_id, part.model = plan.order.id, model.label
                part.served.CopyFrom(served)
                served.ClearField("route")  # only the first part has it
                if part.finish_reason:
                    part.served.timings.CopyFrom(timings_message(dispatch.queued_s, reply.seconds))
                    break
                yield part
            else:
                raise UnavailableError("The replica ended the answer early. Try again.")
        yield part  # only now, so that a slow reader keeps no room on the replica

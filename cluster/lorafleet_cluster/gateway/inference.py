"""A request's main path, the same for gRPC and HTTP. `generating.py` has the rest."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from lorafleet_cluster.gateway.dispatch.dispatcher import Dispatcher
from lorafleet_cluster.gateway.generating import Generating
from lorafleet_cluster.gateway.lookup.directory import Directory, Model
from lorafleet_cluster.gateway.lookup.mixer import Mixer
from lorafleet_cluster.gateway.lookup.permit import Permit
from lorafleet_cluster.gateway.observing.watch import Watch
from lorafleet_cluster.gateway.planning import Plan, Planner
from lorafleet_cluster.gateway.quotas.admission import Admission, Tab
from lorafleet_cluster.gateway.request import Order
from lorafleet_cluster.gateway.sampling import defaults_of
from lorafleet_cluster.gateway.text import chats
from lorafleet_cluster.gateway.text.codecs import Codecs
from lorafleet_cluster.gateway.timesharing import Processors
from lorafleet_deployments.sharing.shares import Share
from lorafleet_store.tenants import Tenant


class Inference:
    def __init__(
        self,
        directory: Directory,
        mixer: Mixer,
        codecs: Codecs,
        admission: Admission,
        dispatcher: Dispatcher,
        processors: Processors,
    ) -> None:
        self.processors = processors
        self._directory = directory
        self._mixer = mixer
        self._codecs = codecs
        self._admission = admission
        self._dispatcher = dispatcher
        self._planner = Planner()

    async def start(self, permit: Permit, order: Order, watch: Watch) -> Generating:
        grant, adapters, user = permit.grant, order.options.adapters, order.options.user
        grant.check_generation(order.model, [(each.name, each.scale) for each in adapters])
        model = await self._mixer.resolve(grant.tenant, order.model, adapters, user)
        watch.note_model(model)
        if not model.content:
            grant.check_use_of_a_base()
        tenant = await self._directory.tenant(grant.tenant)
        room = self._dispatcher.rooms[model.base.id]
        with room.holding(tenant.name, model):
            room.check(tenant.name, model, 1)  # both again later, but these come before the work
            await self._admission.check(tenant)
            plan = await self._plan(permit.share, model, order)
        watch.note_prompts(sum(plan.prompt_lengths))
        admitted = partial(self._admitted, tenant, plan)
        return Generating(plan, permit, watch, self._dispatcher, self.processors, admitted)

    async def _plan(self, share: Share, model: Model, order: Order) -> Plan:
        order = chats.with_defaults(order, model.text)
        codec = await self._codecs.get(
            share, model.base, model.own_text, chats.needs_a_sandbox(order)
        )
        defaults = defaults_of(model, self._directory.sources[model.base.id])
        return await self._planner.plan(model, codec, order, defaults)

    @asynccontextmanager
    async def _admitted(self, tenant: Tenant, plan: Plan) -> AsyncIterator[Tab]:
        model, num_tokens = plan.model, sum(plan.prompt_lengths)
        admitted = self._admission.admit(tenant, model, num_tokens, plan.order.is_streamed)
        with self._dispatcher.rooms[model.base.id].holding(tenant.name, model):
            async with admitted as tab:
                await self._mixer.admit(model)
                yield tab

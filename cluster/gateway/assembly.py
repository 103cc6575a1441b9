"""Puts a gateway's parts together."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from adapter_store.audit import AuditLog
from adapter_store.blobs import Blobs
from adapter_store.catalog import Catalog
from adapter_store.database import Database
from adapter_store.garbage import Garbage
from adapter_store.keys import Keys
from adapter_store.mixing.live import LiveMixes
from adapter_store.rates import Rates
from adapter_store.tenants import Tenants
from adapter_store.usage import Ledger
from adapter_store.warmth import Warmth
from cluster.gateway.admission import Admission
from cluster.gateway.auth import Authenticator
from cluster.gateway.codecs import Codecs
from cluster.gateway.controls import Controls
from cluster.gateway.directory import Directory
from cluster.gateway.dispatcher import Dispatcher
from cluster.gateway.grpc_api.adapters import AdapterService
from cluster.gateway.grpc_api.fleet import FleetService
from cluster.gateway.grpc_api.inference import InferenceService
from cluster.gateway.grpc_api.server import Services
from cluster.gateway.grpc_api.tenants import TenantService
from cluster.gateway.inference import Inference
from cluster.gateway.limiter import Limiter
from cluster.gateway.meter import Meter
from cluster.gateway.mirror import Mirror
from cluster.gateway.mixer import Mixer
from cluster.gateway.openai_api.routes import OpenAiApi
from cluster.gateway.pulls import Pulls
from cluster.gateway.pushes import Pushes
from cluster.gateway.releases import Releases
from cluster.ray_internals import PoolHandle
from deployments import identity
from deployments.settings import BaseSource

Work = Callable[[], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Parts:
    services: Services
    app: Starlette
    loops: Sequence[Work]  # run for as long as the gateway does
    meter: Meter
    last_steps: Sequence[Work]  # in order, once its sockets have closed


def assemble(
    bases: Sequence[BaseSource],
    store: Database,
    blobs: Blobs,
    intake: DeploymentHandle[Any],
    handles: Mapping[str, PoolHandle],
) -> Parts:
    catalog, garbage = Catalog(store), Garbage(store)
    directory = Directory(bases, catalog, Tenants(store))
    auth = Authenticator(Keys(store), directory)

    dispatcher = Dispatcher(bases, handles, identity.replica_id())
    mirror = Mirror(handles, store, identity.cluster_id(), dispatcher.observe)
    controls = Controls(directory, Warmth(store), mirror, dispatcher.views, handles)

    limiter, meter, codecs = Limiter(Rates(store)), Meter(Ledger(store)), Codecs(blobs)
    mixer, admission = Mixer(directory, LiveMixes(store)), Admission(limiter, meter, garbage)
    inference = Inference(directory, mixer, codecs, admission, dispatcher)

    releases = Releases(store, garbage, directory, controls)
    pushes = Pushes(directory, catalog, releases, blobs, garbage, intake)
    pulls = Pulls(directory, blobs, garbage, intake)

    services = Services(
        InferenceService(auth, inference),
        AdapterService(auth, directory, catalog, pushes, pulls, releases, controls),
        FleetService(auth, directory, catalog, mirror, dispatcher.views, controls, AuditLog(store)),
        TenantService(auth, store, meter),
    )
    loops = (
        mirror.keep_refreshing,
        dispatcher.keep_telling_of_queues,
        controls.keep_keeping,
        limiter.keep_settling,
        meter.keep_flushing,
        garbage.keep_renewing,
        partial(garbage.keep_collecting, blobs),
    )
    app = OpenAiApi(auth, directory, inference, dispatcher.is_ready).app
    last_steps = (meter.try_to_flush, pushes.states.drain, codecs.close)
    return Parts(services, app, loops, meter, last_steps)

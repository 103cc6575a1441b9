"""Puts a gateway's parts together."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from lorafleet.errors import LorafleetError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.adapters.controls import Controls
from lorafleet_cluster.gateway.adapters.pulls import Pulls
from lorafleet_cluster.gateway.adapters.pushes import Pushes
from lorafleet_cluster.gateway.adapters.releases import Releases
from lorafleet_cluster.gateway.console.placement import Placement
from lorafleet_cluster.gateway.console.recorder import Recorder
from lorafleet_cluster.gateway.console.routes import Console
from lorafleet_cluster.gateway.dispatch.dispatcher import Dispatcher
from lorafleet_cluster.gateway.dispatch.mirror import Mirror
from lorafleet_cluster.gateway.grpc_api.adapters import AdapterService
from lorafleet_cluster.gateway.grpc_api.fleet import FleetService
from lorafleet_cluster.gateway.grpc_api.inference import InferenceService
from lorafleet_cluster.gateway.grpc_api.server import Services
from lorafleet_cluster.gateway.grpc_api.tenants import TenantService
from lorafleet_cluster.gateway.inference import Inference
from lorafleet_cluster.gateway.lookup.auth import Authenticator
from lorafleet_cluster.gateway.lookup.contact import Contact
from lorafleet_cluster.gateway.lookup.directory import Directory
from lorafleet_cluster.gateway.lookup.mixer import Mixer
from lorafleet_cluster.gateway.observing.fleet_metrics import FleetMetrics
from lorafleet_cluster.gateway.observing.observer import Observer
from lorafleet_cluster.gateway.observing.request_metrics import RequestMetrics
from lorafleet_cluster.gateway.observing.scraping import metrics_route, new_registry
from lorafleet_cluster.gateway.observing.write_probe import WriteProbe
from lorafleet_cluster.gateway.openai_api.generation import generation_routes
from lorafleet_cluster.gateway.openai_api.routes import OpenAiApi
from lorafleet_cluster.gateway.quotas.admission import Admission
from lorafleet_cluster.gateway.quotas.limiter import Limiter
from lorafleet_cluster.gateway.quotas.meter import Meter
from lorafleet_cluster.gateway.quotas.shares import Shares
from lorafleet_cluster.gateway.readiness import Readiness
from lorafleet_cluster.gateway.text.codecs import Codecs
from lorafleet_cluster.gateway.timesharing import Processors
from lorafleet_cluster.ray_internals import PoolHandle
from lorafleet_deployments import identity
from lorafleet_deployments.observing.tracing import Tracing
from lorafleet_deployments.settings import BaseSource
from lorafleet_store.activity import Activity
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.audit import AuditLog
from lorafleet_store.blobs import Blobs
from lorafleet_store.catalog import Catalog
from lorafleet_store.collector import Collector
from lorafleet_store.database import Database
from lorafleet_store.garbage import Garbage
from lorafleet_store.journal import Journal
from lorafleet_store.keys import Keys
from lorafleet_store.mixing.live import LiveMixes
from lorafleet_store.rates import Rates
from lorafleet_store.tenants import Tenants
from lorafleet_store.usage import Ledger
from lorafleet_store.usage_spool import UsageSpool
from lorafleet_store.warmth import Warmth

Work = Callable[[], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class Parts:
    services: Services
    app: Starlette
    metrics: CollectorRegistry
    loops: Sequence[Work]  # run for as long as the gateway does
    meter: Meter
    last_steps: Sequence[Work]  # in order, once its sockets have closed
    finish_pushes: Work  # waits for them, since they go on when their callers leave
    release_brakes: Callable[[], None]  # lets the answers of tenants in debt finish in time
    abort_work: Callable[[LorafleetError], None]  # fails every request, push and pull
    reconfigure: Callable[[BaseSource], None]  # with new settings for the same pools


def assemble(
    config: FleetConfig,
    store: Database,
    blobs: Blobs,
    intake: DeploymentHandle[Any],
    handles: Mapping[str, PoolHandle],
) -> Parts:
    catalog, garbage = Catalog(store), Garbage(store)
    bases, contact = config.bases, Contact(AuditLog(store), config.gateway.redis_outage_s)
    directory = Directory(bases, catalog, Tenants(store), contact)
    auth = Authenticator(Keys(store), directory, contact)

    dispatcher = Dispatcher(bases, handles, identity.replica_id(), config.gateway.max_queued)
    mirror = Mirror(handles, store, identity.cluster_id(), dispatcher.observe)
    controls = Controls(directory, Warmth(store), mirror, dispatcher.views, handles)

    limiter = Limiter(Rates(store), Shares(config.gateway.max_replicas), contact, directory.tenant)
    meter, processors = Meter(Ledger(store), UsageSpool(store, blobs)), Processors()
    mixer, admission = Mixer(directory, LiveMixes(store)), Admission(limiter, meter, garbage)
    codecs = Codecs(blobs, processors)
    inference = Inference(directory, mixer, codecs, admission, dispatcher, processors)

    journal, archiver = Journal(store, blobs), Archiver(store, blobs)
    releases = Releases(store, garbage, directory, controls, journal)
    pushes = Pushes(directory, catalog, releases, blobs, garbage, intake)
    pulls = Pulls(directory, blobs, garbage, intake)

    registry, collector = new_registry(), Collector(store, blobs)
    writes = WriteProbe(store)
    registry.register(FleetMetrics(dispatcher, contact, collector, writes, journal, archiver))
    tracing = Tracing("gateway", identity.replica_id())
    recorder = Recorder(Activity(store))
    observer = Observer(RequestMetrics(config, registry), tracing, recorder)

    readiness = Readiness(partial(_why_not_serving, contact, dispatcher))
    services = Services(
        InferenceService(auth, inference, observer),
        AdapterService(auth, directory, catalog, pushes, pulls, releases, controls),
        FleetService(
            auth, directory, catalog, mirror, dispatcher.views, controls, AuditLog(store), writes
        ),
        TenantService(auth, store, meter, archiver, journal),
        readiness,
    )
    loops = (
        contact.keep_listening,
        mirror.keep_refreshing,
        mirror.keep_asking,
        writes.keep_probing,
        dispatcher.keep_telling_of_queues,
        controls.keep_keeping,
        limiter.keep_settling,
        meter.keep_flushing,
        meter.keep_delivering,
        journal.keep_writing,
        partial(archiver.keep_archiving, identity.cluster_id()),
        recorder.keep_flushing,
        garbage.keep_renewing,
        collector.keep_collecting,
    )
    routes = [*generation_routes(auth, inference, observer), metrics_route(registry, auth)]
    placement = Placement(directory.sources.values(), dispatcher.views, catalog, Tenants(store))
    routes += Console(auth, services, placement, Activity(store)).routes()
    app = OpenAiApi(auth, directory, routes, readiness).app
    last_steps = (meter.close, recorder.flush, codecs.close, tracing.close)
    reconfigure = partial(_reconfigure, directory, dispatcher)
    return Parts(
        services,
        app,
        registry,
        loops,
        meter,
        last_steps,
        pushes.states.drain,
        limiter.release_brakes,
        auth.permits.withdraw_all,
        reconfigure,
    )


def _reconfigure(directory: Directory, dispatcher: Dispatcher, source: BaseSource) -> None:
    directory.sources[source.id] = source
    dispatcher.reconfigure(source)


def _why_not_serving(contact: Contact, dispatcher: Dispatcher) -> str | None:
    if contact.is_lost:
        return "Redis cannot be reached"
    return None if dispatcher.is_ready() else "no replica is running"

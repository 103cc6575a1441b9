"""Builds a gateway from its parts."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette

from lorafleet.errors import LorafleetError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.access.auth import Authenticator
from lorafleet_cluster.gateway.access.cache import RedisMonitor
from lorafleet_cluster.gateway.access.metering import UsageMeter
from lorafleet_cluster.gateway.access.rate_limits import LocalQuotas, RateLimiter
from lorafleet_cluster.gateway.access.resolver import MixResolver, ModelResolver
from lorafleet_cluster.gateway.api.console.activity import ActivityRecorder
from lorafleet_cluster.gateway.api.console.reports import PlacementMap
from lorafleet_cluster.gateway.api.console.routes import Console
from lorafleet_cluster.gateway.api.drain import Readiness
from lorafleet_cluster.gateway.api.grpc.fleet import FleetService
from lorafleet_cluster.gateway.api.grpc.inference import InferenceService
from lorafleet_cluster.gateway.api.grpc.management import AdapterService
from lorafleet_cluster.gateway.api.grpc.server import GrpcServices
from lorafleet_cluster.gateway.api.grpc.tenants import TenantService
from lorafleet_cluster.gateway.api.http import create_app
from lorafleet_cluster.gateway.api.metrics import metrics_route, new_registry
from lorafleet_cluster.gateway.api.openai.routes import openai_routes
from lorafleet_cluster.gateway.inference.admission import Admission
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline
from lorafleet_cluster.gateway.inference.preprocess import Preprocessor
from lorafleet_cluster.gateway.inference.tokenizer import TokenizerCache
from lorafleet_cluster.gateway.management.adapters import Releases
from lorafleet_cluster.gateway.management.pull import Pulls
from lorafleet_cluster.gateway.management.push import Pushes
from lorafleet_cluster.gateway.management.warmup import AdapterWarmer
from lorafleet_cluster.gateway.routing.dispatcher import Dispatcher
from lorafleet_cluster.gateway.routing.mirror import PlacementMirror
from lorafleet_cluster.gateway.telemetry.fleet_metrics import FleetMetrics, WriteProbe
from lorafleet_cluster.gateway.telemetry.request_metrics import RequestMetrics
from lorafleet_cluster.gateway.telemetry.request_trace import RequestTracer
from lorafleet_cluster.gateway.time_slicing import TimeSlicer
from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_deployments.config import BaseSource
from lorafleet_deployments.runtime import identity
from lorafleet_deployments.runtime.tracing import Tracing
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.audit import AuditLog
from lorafleet_store.blobs.garbage_collection import BlobLeases, GarbageCollector
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import Database
from lorafleet_store.fleet.activity import Activity
from lorafleet_store.fleet.warm_adapters import WarmAdapters
from lorafleet_store.tenants.api_keys import ApiKeys
from lorafleet_store.tenants.rate_limits import MixLimiter, RedisRateLimiter
from lorafleet_store.tenants.tenants import Tenants
from lorafleet_store.tenants.usage import UsageLedger, UsageSpool

AsyncStep = Callable[[], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class GatewayParts:
    services: GrpcServices
    app: Starlette
    metrics: CollectorRegistry
    loops: Sequence[AsyncStep]  # run for as long as the gateway does
    meter: UsageMeter
    shutdown_steps: Sequence[AsyncStep]  # in order, once its sockets have closed
    wait_for_pushes: AsyncStep  # waits for them, since they go on when their callers leave
    stop_throttling: Callable[[], None]  # lets the answers of tenants in debt finish in time
    abort_requests: Callable[[LorafleetError], None]  # fails every request, push and pull
    reconfigure: Callable[[BaseSource], None]  # with new settings for the same pools


def assemble(
    config: FleetConfig,
    store: Database,
    blobs: BlobStore,
    intake: DeploymentHandle[Any],
    handles: Mapping[str, PoolHandle],
) -> GatewayParts:
    catalog, blob_leases = Catalog(store), BlobLeases(store)
    bases, monitor = config.bases, RedisMonitor(AuditLog(store), config.gateway.redis_outage_s)
    resolver = ModelResolver(bases, catalog, Tenants(store), monitor)
    auth = Authenticator(ApiKeys(store), resolver, monitor)

    dispatcher = Dispatcher(bases, handles, identity.replica_id(), config.gateway.max_queued)
    mirror = PlacementMirror(handles, store, identity.cluster_id(), dispatcher.observe)
    controls = AdapterWarmer(resolver, WarmAdapters(store), mirror, dispatcher.views, handles)

    limiter = RateLimiter(
        RedisRateLimiter(store), LocalQuotas(config.gateway.max_replicas), monitor, resolver.tenant
    )
    meter, slicer = UsageMeter(UsageLedger(store), UsageSpool(store, blobs)), TimeSlicer()
    tokenizers = TokenizerCache(blobs, slicer)

    journal, archiver = AuditJournal(store, blobs), Archiver(store, blobs)
    releases = Releases(store, blob_leases, resolver, controls, journal)
    pushes = Pushes(resolver, catalog, releases, blobs, blob_leases, intake)
    pulls = Pulls(resolver, blobs, blob_leases, intake)

    registry, collector = new_registry(), GarbageCollector(store, blobs)
    writes = WriteProbe(store)
    registry.register(FleetMetrics(dispatcher, monitor, collector, writes, journal, archiver))
    tracing = Tracing("gateway", identity.replica_id())
    recorder = ActivityRecorder(Activity(store))
    pipeline = InferencePipeline(
        auth,
        RequestTracer(RequestMetrics(config, registry), tracing, recorder),
        resolver,
        MixResolver(resolver, MixLimiter(store)),
        Preprocessor(tokenizers, resolver.sources),
        Admission(limiter, meter, blob_leases),
        dispatcher,
        slicer,
    )

    readiness = Readiness(partial(_why_not_serving, monitor, dispatcher))
    services = GrpcServices(
        InferenceService(pipeline),
        AdapterService(auth, resolver, catalog, pushes, pulls, releases, controls),
        FleetService(
            auth, resolver, catalog, mirror, dispatcher.views, controls, AuditLog(store), writes
        ),
        TenantService(auth, store, meter, archiver, journal),
        readiness,
    )
    loops = (
        monitor.follow_forever,
        mirror.refresh_forever,
        mirror.poll_replicas_forever,
        writes.probe_forever,
        dispatcher.report_queues_forever,
        controls.reconcile_warm_adapters,
        limiter.settle_forever,
        meter.flush_forever,
        meter.deliver_forever,
        journal.write_forever,
        partial(archiver.archive_forever, identity.cluster_id()),
        recorder.flush_forever,
        blob_leases.renew_forever,
        collector.collect_forever,
    )
    routes = [*openai_routes(pipeline), metrics_route(registry, auth)]
    placement = PlacementMap(resolver.sources.values(), dispatcher.views, catalog, Tenants(store))
    routes += Console(auth, services, placement, Activity(store)).routes()
    app = create_app(routes, readiness)
    last_steps = (meter.close, recorder.flush, tokenizers.close, tracing.close)
    reconfigure = partial(_reconfigure, resolver, dispatcher)
    return GatewayParts(
        services,
        app,
        registry,
        loops,
        meter,
        last_steps,
        pushes.states.drain,
        limiter.stop_throttling,
        auth.revoker.revoke_all,
        reconfigure,
    )


def _reconfigure(resolver: ModelResolver, dispatcher: Dispatcher, source: BaseSource) -> None:
    resolver.sources[source.id] = source
    dispatcher.reconfigure(source)


def _why_not_serving(monitor: RedisMonitor, dispatcher: Dispatcher) -> str | None:
    if monitor.is_stale:
        return "Redis cannot be reached"
    return None if dispatcher.is_ready() else "no replica is running"

"""Builds a gateway from its parts."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from ray.serve.handle import DeploymentHandle

from lorafleet.errors import LorafleetError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.access.auth import Authenticator
from lorafleet_cluster.gateway.access.cache import RedisMonitor
from lorafleet_cluster.gateway.access.metering import UsageMeter
from lorafleet_cluster.gateway.access.rate_limits import LocalQuotas, RateLimiter
from lorafleet_cluster.gateway.access.resolver import MixResolver, ModelResolver
from lorafleet_cluster.gateway.api.anthropic.routes import MESSAGES, anthropic_routes
from lorafleet_cluster.gateway.api.console.activity import ActivityRecorder
from lorafleet_cluster.gateway.api.console.reports import PlacementMap
from lorafleet_cluster.gateway.api.console.routes import Console
from lorafleet_cluster.gateway.api.drain import Readiness
from lorafleet_cluster.gateway.api.grpc.inference import InferenceService
from lorafleet_cluster.gateway.api.grpc.server import GrpcServices
from lorafleet_cluster.gateway.api.http import create_app
from lorafleet_cluster.gateway.api.metrics import metrics_route, new_registry
from lorafleet_cluster.gateway.api.openai.batches import BATCH_ENDPOINTS
from lorafleet_cluster.gateway.api.openai.routes import DIALECTS, openai_routes
from lorafleet_cluster.gateway.api.responses.routes import RESPONSES, responses_routes
from lorafleet_cluster.gateway.api.rest.routes import mount, rest_routes
from lorafleet_cluster.gateway.api.tokenizing import tokenizing_routes
from lorafleet_cluster.gateway.batches.answering import BackgroundLane
from lorafleet_cluster.gateway.batches.runner import BatchRunner
from lorafleet_cluster.gateway.inference.admission import Admission
from lorafleet_cluster.gateway.inference.pipeline import InferencePipeline
from lorafleet_cluster.gateway.inference.preprocess import Preprocessor
from lorafleet_cluster.gateway.inference.tokenizer import TokenizerCache
from lorafleet_cluster.gateway.management.batch_files import FileTransfers
from lorafleet_cluster.gateway.management.pull import AdapterPuller
from lorafleet_cluster.gateway.management.push import AdapterPusher
from lorafleet_cluster.gateway.management.verbs import ManagementContext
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
from lorafleet_store.fleet.starts import Starts
from lorafleet_store.tenants.api_keys import ApiKeys
from lorafleet_store.tenants.rate_limits import MixLimiter, RedisRateLimiter
from lorafleet_store.tenants.tenants import Tenants
from lorafleet_store.tenants.usage import UsageLedger, UsageSpool

AsyncStep = Callable[[], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class GatewayParts:
    """What the deployment needs in order to serve, reconfigure and stop a gateway."""

    services: GrpcServices
    app: FastAPI
    metrics: CollectorRegistry
    loops: Sequence[AsyncStep]  # run for as long as the gateway does
    meter: UsageMeter
    shutdown_steps: Sequence[AsyncStep]  # in order, once its sockets have closed
    wait_for_pushes: AsyncStep  # they go on when their callers leave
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
    """Builds a gateway's parts. It opens no socket and starts no task."""
    catalog, blob_leases = Catalog(store), BlobLeases(store)
    bases, monitor = config.bases, RedisMonitor(AuditLog(store), config.gateway.redis_outage_s)
    resolver = ModelResolver(bases, catalog, Tenants(store), monitor)
    auth = Authenticator(ApiKeys(store), resolver, monitor)

    starts = Starts(store, identity.cluster_id())
    dispatcher = Dispatcher(
        bases, handles, starts, identity.replica_id(), config.gateway.max_queued
    )
    mirror = PlacementMirror(handles, store, identity.cluster_id(), dispatcher.observe)

    def new_limiter(is_background: bool) -> RateLimiter:
        local_quotas = LocalQuotas(config.gateway.max_replicas)
        shared = RedisRateLimiter(store, is_background)
        return RateLimiter(shared, local_quotas, monitor, resolver.tenant)

    limiter = new_limiter(is_background=False)
    meter, slicer = UsageMeter(UsageLedger(store), UsageSpool(store, blobs)), TimeSlicer()
    tokenizers = TokenizerCache(blobs, slicer)

    journal, archiver = AuditJournal(store, blobs), Archiver(store, blobs)
    collector, write_probe = GarbageCollector(store, blobs), WriteProbe(store)

    registry = new_registry()
    registry.register(FleetMetrics(dispatcher, monitor, collector, write_probe, journal, archiver))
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

    lane = BackgroundLane(
        pipeline,
        {each.path: each.batch_endpoint() for each in (*DIALECTS, RESPONSES, MESSAGES)},
        new_limiter(is_background=True),
        MixLimiter(store, is_background=True),
        meter,
        blob_leases,
    )
    runner = BatchRunner(store, blobs, lane)

    warmer = AdapterWarmer(store, resolver, mirror, dispatcher.views, handles, starts)
    management = ManagementContext(
        database=store,
        auth=auth,
        resolver=resolver,
        pusher=AdapterPusher(store, resolver, warmer, journal, blobs, blob_leases, intake),
        puller=AdapterPuller(resolver, blobs, blob_leases, intake),
        file_transfers=FileTransfers(store, blobs, blob_leases, slicer),
        batch_runner=runner,
        warmer=warmer,
        mirror=mirror,
        views=dispatcher.views,
        handles=handles,
        starts=starts,
        meter=meter,
        archiver=archiver,
        journal=journal,
        write_probe=write_probe,
    )

    loops = (
        monitor.follow_forever,
        mirror.refresh_forever,
        mirror.poll_replicas_forever,
        write_probe.probe_forever,
        dispatcher.report_queues_forever,
        warmer.reconcile_warm_adapters,
        limiter.settle_forever,
        lane.limiter.settle_forever,
        runner.run_forever,
        runner.renew_forever,
        runner.expire_forever,
        meter.flush_forever,
        meter.deliver_forever,
        journal.write_forever,
        partial(archiver.archive_forever, identity.cluster_id()),
        recorder.flush_forever,
        blob_leases.renew_forever,
        collector.collect_forever,
    )

    routes = [*openai_routes(pipeline), metrics_route(registry, auth)]
    routes += responses_routes(pipeline) + anthropic_routes(pipeline) + tokenizing_routes(pipeline)
    placement = PlacementMap(resolver.sources.values(), dispatcher.views, catalog, Tenants(store))
    routes += Console(management, placement, Activity(store)).routes()
    routes += rest_routes(management) + mount(management, BATCH_ENDPOINTS)
    readiness = Readiness(partial(_why_not_serving, monitor, dispatcher))
    return GatewayParts(
        services=GrpcServices(InferenceService(pipeline), management, readiness),
        app=create_app(routes, readiness),
        metrics=registry,
        loops=loops,
        meter=meter,
        shutdown_steps=(runner.close, meter.close, recorder.flush, tokenizers.close, tracing.close),
        wait_for_pushes=management.pusher.drain,
        stop_throttling=limiter.stop_throttling,
        abort_requests=auth.revoker.revoke_all,
        reconfigure=partial(_reconfigure, resolver, dispatcher),
    )


def _reconfigure(resolver: ModelResolver, dispatcher: Dispatcher, source: BaseSource) -> None:
    resolver.sources[source.id] = source
    dispatcher.reconfigure(source)


def _why_not_serving(monitor: RedisMonitor, dispatcher: Dispatcher) -> str | None:
    if monitor.is_stale:
        return "Redis cannot be reached"
    return None if dispatcher.is_ready() else "no replica is running"

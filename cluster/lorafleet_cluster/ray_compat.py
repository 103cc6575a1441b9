"""The uses of Ray's private and unstable APIs. Recheck this and `local/` with each new Ray."""

from __future__ import annotations

import asyncio
import contextvars
import json
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
from ray.experimental.internal_kv import _internal_kv_get, _internal_kv_put
from ray.job_config import JobConfig
from ray.serve import Deployment
from ray.serve._private.application_state import StatusOverview
from ray.serve._private.config import DeploymentConfig
from ray.serve.config import RequestRouterConfig
from ray.serve.context import _get_global_client
from ray.serve.generated import serve_pb2
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

if TYPE_CHECKING:  # Serve's controller imports this module for the router, and needs none of these
    from lorafleet_deployments.protocol import EngineRequest
    from lorafleet_deployments.replica.requests import ReplicaOutput
    from lorafleet_store.records import Content


NOTIFY_TIMEOUT_S = 30
ACCEPTED_SETTINGS_KEY = "lorafleet/accepted"
HEAD_NODE = {"node:__internal_head__": 0.001}  # a resource that only the head has

# Calls stay on one loop at each end, which saves thread hops for every message.
REPLICA_ENVIRONMENT = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    # A long prompt's log-probabilities come in one reply, of several times the default 4 MiB.
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(64 << 20),
}
GATEWAY_ENVIRONMENT = REPLICA_ENVIRONMENT | {
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    # Serve probes a replica after a lull. After its default 0.1 s it warns, pauses and asks again.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",
}

# Or a replica that has hung keeps its devices, and a gateway its ports, for the whole of `drain_s`.
CONTROLLER_ENVIRONMENT = {"RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1"}
CONTROLLER_OPTIONS = {"runtime_env": {"env_vars": CONTROLLER_ENVIRONMENT}}
HEALTH_CHECK_FAILURE_THRESHOLD = 3  # failed checks in a row, after which Serve replaces a replica


class PoolHandle:
    """Calls one pool's replicas. Each call names the replica that it is for as `target`."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        # Over gRPC, at a third of the CPU a message.
        self._handle: Any = handle.options(_by_reference=False)
        # Serve's own cloudpickle runs Python for each class in a reply, with the engine's GIL.
        self._generate: Any = self._handle.options(
            method_name="generate", stream=True, response_serialization="pickle"
        )
        self._notifications: set[asyncio.Task[None]] = set()

    def replicas(self) -> list[str]:
        """Return the ids of the replicas that Serve considers running."""
        router = self._generate._init_router()._asyncio_router.request_router
        return [replica.unique_id for replica in router.curr_replicas] if router else []

    async def generate(
        self, request: EngineRequest, content: Content | None, gateway: str, target: str
    ) -> AsyncGenerator[ReplicaOutput | None, None]:
        """Stream a request's outputs, and abort it on the replica if the caller stops early."""
        response = _call(self._generate, request, content, gateway=gateway, target=target)
        finished = False
        try:
            async for reply in response:
                if reply:
                    target, finished = reply.replica, reply.output.finish_reason is not None
                yield reply
        finally:
            response.cancel()
            # Serve loses a cancellation that comes while it is writing a reply.
            if not finished and target in self.replicas():
                self.notify("abort", target, request.id)

    async def call(self, method: str, target: str, *args: Any) -> Any:
        """Call a replica's method. If the pool has none, Serve holds the call and starts one."""
        response = _call(self._handle.options(method_name=method), *args, target=target)
        return await await_or_cancel(response)

    def notify(self, method: str, target: str, *args: Any) -> None:
        """Call a replica's method in the background, ignoring its result and any failure."""

        async def try_to_call() -> None:
            with suppress(Exception):
                async with asyncio.timeout(NOTIFY_TIMEOUT_S):
                    await self.call(method, target, *args)

        task = asyncio.create_task(try_to_call())
        self._notifications.add(task)
        task.add_done_callback(self._notifications.discard)


async def await_or_cancel(response: Any) -> Any:
    """Await a Serve call, and cancel it if the wait is cancelled. Serve would let it run on."""
    try:
        return await response
    finally:
        response.cancel()


def _call(method: Any, *args: Any, **kwargs: Any) -> Any:
    # Calls that share a context share Serve's request id, and its router then spins for ever.
    return contextvars.Context().run(method.remote, *args, **kwargs)


class PinningRouter(RequestRouter):
    """Sends a call to the replica named by its `target`, or to any if that one has gone."""

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # or Serve retries without yielding
        target = pending_request.kwargs.get("target")
        named = [r for r in candidate_replicas if r.replica_id.unique_id == target]
        return [named or candidate_replicas]


def pinning_router() -> RequestRouterConfig:
    return RequestRouterConfig(request_router_class=PinningRouter)  # type: ignore[arg-type]


def with_version(deployment: Deployment, version: str) -> Deployment:
    """Set a deployment's version. Serve keeps its replicas for as long as that is unchanged."""
    fields: dict[str, Any] = dict(deployment._deployment_config) | {"version": version}
    deployment._deployment_config = _FixedVersionConfig.model_construct(**fields)
    return deployment


class _FixedVersionConfig(DeploymentConfig):
    """Ignores Serve's attempt to set the version.

    Serve would give all of a declared application one version, a hash of its arguments.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


@dataclass(frozen=True)
class RunningDeployment:
    """A deployment's current state on the cluster. The defaults mean that it does not exist."""

    version: str = ""
    running: int = 0  # replicas
    has_failed: bool = False


def running_deployments(app: str) -> dict[str, RunningDeployment]:
    """Return an application's deployments by name.

    This asks the controller, because `serve.status` lists none while a declared application is
    being built.
    """
    controller: Any = _get_global_client()._controller  # type: ignore[union-attr]
    messages: Any = serve_pb2  # which has no types

    def call_controller(method: str, *args: Any) -> Any:
        return ray.get(getattr(controller, method).remote(*args))

    found = {}
    for deployment_id, replicas in call_controller("_all_running_replicas").items():
        if deployment_id.app_name == app:
            config = call_controller("get_deployment_config", deployment_id)
            status = call_controller("get_deployment_status", deployment_id.name, app)
            if config and status:  # or it has just been deleted
                state = messages.DeploymentStatusInfo.FromString(status).status
                has_failed = state == messages.DEPLOYMENT_STATUS_DEPLOY_FAILED
                found[deployment_id.name] = RunningDeployment(
                    config.version, len(replicas), has_failed
                )
    return found


def application_status(app: str) -> StatusOverview:
    """Return the status of an application and its deployments, cheaply enough to poll.

    `serve.status` also fetches every deployment's configuration, and pickles each one's router.
    """
    client: Any = _get_global_client()
    status: StatusOverview = client.get_serve_status(app)
    return status


def save_accepted_settings(settings: dict[str, Any]) -> None:
    """Store the last valid configuration in Ray's key-value store.

    There it outlasts the head node, and a second cluster does not inherit it.
    """
    _internal_kv_put(ACCEPTED_SETTINGS_KEY, json.dumps(settings))


def load_accepted_settings() -> dict[str, Any] | None:
    return json.loads(text) if (text := _internal_kv_get(ACCEPTED_SETTINGS_KEY)) else None


class IsolatedJobConfig(JobConfig):
    """Keeps the driver's working directory and script folder off its workers' `sys.path`.

    `ray.init` adds both, ahead of everything else, and has no option against it.
    """

    def _serialize(self) -> Any:
        self._py_driver_sys_path.clear()
        return super()._serialize()

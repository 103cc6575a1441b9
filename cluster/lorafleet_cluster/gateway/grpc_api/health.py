"""grpc.health.v1.Health, which says what `/readyz` does."""

import asyncio
from collections.abc import Collection

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from lorafleet_cluster.gateway.grpc_api.calls import Context
from lorafleet_cluster.gateway.readiness import Readiness

POLL_S = 0.2


class Health(HealthServicer):
    def __init__(self, readiness: Readiness, services: Collection[str]) -> None:
        self._readiness = readiness
        self._known = {"", *services}
        self._changed = asyncio.Event()
        self._is_ready = False  # as watchers have been told

    async def Check(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        if request.service not in self._known:
            await context.abort(grpc.StatusCode.NOT_FOUND)
        self._refresh()
        return self._reply(request.service)

    async def Watch(self, request: HealthCheckRequest, context: Context) -> None:
        self._refresh()
        sent = None
        while True:
            changed = self._changed
            if (reply := self._reply(request.service)) != sent:
                await context.write(sent := reply)
            await changed.wait()

    async def keep_waking_watchers(self) -> None:
        """Polls once for all of them, since a watch needs no key and so must cost little."""
        while True:
            await asyncio.sleep(POLL_S)
            self._refresh()

    def _refresh(self) -> None:
        is_ready = not self._readiness.why_not_ready()
        if is_ready != self._is_ready:
            self._changed.set()
            self._changed, self._is_ready = asyncio.Event(), is_ready

    def _reply(self, service: str) -> HealthCheckResponse:
        if service not in self._known:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        if not self._is_ready:
            return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
        return HealthCheckResponse(status=HealthCheckResponse.SERVING)

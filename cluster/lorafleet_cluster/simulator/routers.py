"""Routing policies for a simulated gateway: the product's scheduler, or a baseline beside it."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lorafleet_cluster.scheduling.scheduler import GatewayScheduler
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView, ScheduledRequest
from lorafleet_cluster.simulator.clock import Clock
from lorafleet_store.fleet.load import ReplicaLoad
from lorafleet_store.fleet.placement import ReplicaReport


@dataclass(frozen=True)
class SimulatedGateway:
    """What a router is given: its gateway's name, its view of the pools, and a way to send."""

    name: str
    pools: list[PoolView]
    send: Callable[[ScheduledRequest, ReplicaView], None]
    clock: Clock


class LeastLoaded:
    """Sends at once to the replica with the fewest requests. Other baselines override `score`.

    It has `GatewayScheduler`'s interface and sees the same things: the reports, and its own
    dispatches at once.
    """

    def __init__(self, gateway: SimulatedGateway) -> None:
        self.gateway = gateway
        self.rng = random.Random(gateway.name)
        self.sent: dict[ScheduledRequest, ReplicaView] = {}
        self._unsent: dict[ScheduledRequest, None] = {}

    def score(self, request: ScheduledRequest, replicas: list[ReplicaView]) -> list[float]:
        return [-replica.requests for replica in replicas]

    def submit(self, request: ScheduledRequest) -> None:
        if replicas := self.candidates(request):
            scores = self.score(request, replicas)
            top = max(scores)
            best = [each for each, score in zip(replicas, scores, strict=True) if score == top]
            self.send(request, self.rng.choice(best))
        else:
            self._unsent[request] = None

    def candidates(self, request: ScheduledRequest) -> list[ReplicaView]:
        return [
            r for pool in self.gateway.pools if pool.name in request.pools for r in pool.serving
        ]

    def send(self, request: ScheduledRequest, replica: ReplicaView) -> None:
        self.gateway.send(request, replica)
        self.sent[request] = replica
        replica.add(request)

    def advance(self, request: ScheduledRequest, num_tokens: int) -> None:
        self.sent[request].advance(request, num_tokens)

    def finish(self, request: ScheduledRequest) -> None:
        self.sent.pop(request).remove(request)

    def observe(self, reports: Mapping[str, Mapping[str, ReplicaReport]]) -> None:
        for pool in self.gateway.pools:
            pool.observe(self.gateway.name, reports[pool.name])
        unsent, self._unsent = self._unsent, {}
        for request in unsent:
            self.submit(request)

    def queued(self) -> dict[str, ReplicaLoad]:
        loads: dict[str, ReplicaLoad] = {}
        for request in self._unsent:
            loads.setdefault(request.pools[0], ReplicaLoad()).add(request)
        return loads


@dataclass(frozen=True)
class RoutingPolicy:
    router: Callable[[SimulatedGateway], GatewayScheduler | LeastLoaded]
    has_plain_replicas: bool = False  # they evict by LRU, with no aging and no tenants


OURS = RoutingPolicy(lambda gateway: GatewayScheduler(gateway.name, gateway.pools, gateway.send))
LEAST_LOADED = RoutingPolicy(LeastLoaded)

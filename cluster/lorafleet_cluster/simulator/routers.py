"""What a simulated gateway routes by: the product's scheduler, or a rival to compare it with."""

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
    name: str
    pools: list[PoolView]
    send: Callable[[ScheduledRequest, ReplicaView], None]
    clock: Clock


class LeastLoaded:
    """Sends at once to the replica with the fewest requests. Other rivals override `score`.

    It sees what the product's scheduler does: the reports, and its own dispatches at once.
    """

    def __init__(self, gateway: SimulatedGateway) -> None:
        self.gateway = gateway
        self.rng = random.Random(gateway.name)
        self.sent: dict[ScheduledRequest, ReplicaView] = {}
        self._unsent: dict[ScheduledRequest, None] = {}

    def score(self, job: ScheduledRequest, replicas: list[ReplicaView]) -> list[float]:
        return [-replica.requests for replica in replicas]

    def submit(self, job: ScheduledRequest) -> None:
        if replicas := self.candidates(job):
            scores = self.score(job, replicas)
            top = max(scores)
            best = [each for each, score in zip(replicas, scores, strict=True) if score == top]
            self.send(job, self.rng.choice(best))
        else:
            self._unsent[job] = None

    def candidates(self, job: ScheduledRequest) -> list[ReplicaView]:
        return [r for pool in self.gateway.pools if pool.name in job.pools for r in pool.serving]

    def send(self, job: ScheduledRequest, replica: ReplicaView) -> None:
        self.gateway.send(job, replica)
        self.sent[job] = replica
        replica.add(job)

    def advance(self, job: ScheduledRequest, num_tokens: int) -> None:
        self.sent[job].advance(job, num_tokens)

    def finish(self, job: ScheduledRequest) -> None:
        self.sent.pop(job).remove(job)

    def observe(self, reports: Mapping[str, Mapping[str, ReplicaReport]]) -> None:
        for pool in self.gateway.pools:
            pool.observe(self.gateway.name, reports[pool.name])
        unsent, self._unsent = self._unsent, {}
        for job in unsent:
            self.submit(job)

    def queued(self) -> dict[str, ReplicaLoad]:
        work: dict[str, ReplicaLoad] = {}
        for job in self._unsent:
            work.setdefault(job.pools[0], ReplicaLoad()).add(job)
        return work


@dataclass(frozen=True)
class RoutingPolicy:
    router: Callable[[SimulatedGateway], GatewayScheduler | LeastLoaded]
    has_plain_replicas: bool = False  # they evict by recency, age nobody and know no tenants


OURS = RoutingPolicy(lambda gateway: GatewayScheduler(gateway.name, gateway.pools, gateway.send))
LEAST_LOADED = RoutingPolicy(LeastLoaded)

"""Other systems' routing, written from their sources' descriptions. None of them was run.

Each sees what our scheduler sees, its own dispatches included, which is kinder than the scraped
metrics that some of them have.
"""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lorafleet_cluster.scheduling.routing import rendezvous_order
from lorafleet_cluster.scheduling.view import ReplicaView, ScheduledRequest, stable_hash
from lorafleet_cluster.simulator.routers import LeastLoaded, RoutingPolicy, SimulatedGateway
from lorafleet_store.fleet.placement import Tier

HOST_ENTRIES = 128  # about as many adapters as a replica's memory holds


class Ray(LeastLoaded):
    """Ray Serve's multiplexing: the holders, then those with the fewest models, then anyone.

    Its cache is as large as the slots. With `has_host`, which Ray lacks, memory counts too.
    """

    def __init__(self, gateway: SimulatedGateway, has_host: bool, max_ongoing: float) -> None:
        super().__init__(gateway)
        self._held = (Tier.SLOT, Tier.HOST) if has_host else (Tier.SLOT,)
        self._max_ongoing = max_ongoing

    def submit(
        self, request: ScheduledRequest, attempt: int = 0, deadline: float | None = None
    ) -> None:
        clock, replicas = self.gateway.clock, self.candidates(request)
        deadline = deadline or clock.now + self.rng.uniform(1, 2)
        digest = request.digest or ""
        holders = [r for r in replicas if digest in r.adapters or r.tiers.get(digest) in self._held]
        if holders and not attempt:
            replicas = holders
        elif clock.now < deadline:
            size = HOST_ENTRIES if Tier.HOST in self._held else replicas[0].limits.slots
            counts = [min(len(replica.tiers), size) for replica in replicas]
            fewest = min(counts)
            replicas = [r for r, count in zip(replicas, counts, strict=True) if count == fewest]
        best = min(self.rng.sample(replicas, min(2, len(replicas))), key=lambda r: r.requests)
        if best.requests < self._max_ongoing * best.limits.slots:
            self.send(request, best)
        else:
            backoff_s = min(0.025 * 2 ** min(attempt, 5), 0.5)
            clock.after(backoff_s, lambda: self.submit(request, attempt + 1, deadline))


class LlmD(LeastLoaded):
    """llm-d's weighted scorers: adapter, queue length and KV use.

    The released adapter scorer knows only what is in flight. The residency scorer is a proposal.
    """

    def __init__(
        self, gateway: SimulatedGateway, knows_tiers: bool, queue: float, kv: float
    ) -> None:
        super().__init__(gateway)
        self._adapter_score = self._residency if knows_tiers else self._released
        self._queue_weight, self._kv_weight = queue, kv  # the adapter's is 1
        self._unanswered: Counter[str] = Counter()  # by replica

    def score(self, request: ScheduledRequest, replicas: list[ReplicaView]) -> list[float]:
        queues = []
        for replica in replicas:
            reported = replica.report.status.counters
            others = sum(reported.values()) - reported.get(self.gateway.name, 0)
            queues.append(others + self._unanswered.get(replica.id, 0))
        longest, spread = max(queues), max(queues) - min(queues) or 1
        return [
            self._adapter_score(request.digest or "", replica)
            + self._queue_weight * (longest - queue) / spread
            + self._kv_weight * (1 - replica.kv_tokens / replica.limits.kv_tokens)
            for replica, queue in zip(replicas, queues, strict=True)
        ]

    def send(self, request: ScheduledRequest, replica: ReplicaView) -> None:
        super().send(request, replica)
        self._unanswered[replica.id] += 1

    def advance(self, request: ScheduledRequest, num_tokens: int) -> None:
        self._unanswered[self.sent[request].id] -= not request.output_tokens
        super().advance(request, num_tokens)

    @staticmethod
    def _released(digest: str, replica: ReplicaView) -> float:
        if digest in replica.adapters and replica.tiers.get(digest) is Tier.SLOT:
            return 1.0
        if len(replica.adapters) < replica.limits.slots:
            return 0.8
        return 0.6 if digest in replica.adapters else 0.0

    @staticmethod
    def _residency(digest: str, replica: ReplicaView) -> float:
        tier = replica.tiers.get(digest)
        if tier is Tier.SLOT or digest in replica.adapters:
            return 1.0
        if tier is Tier.HOST:
            return 0.7
        if len(replica.tiers) < replica.limits.slots:
            return 0.6
        return 0.3 if len(replica.adapters) < replica.limits.slots else 0.0


class Placement:
    """Dynamo's controller, which all gateways share: copies in proportion to recent arrivals.

    Each goes to the first replica by rendezvous hash that is not full. Kinder than the original,
    every adapter keeps a home, and a spent budget takes no copy away.
    """

    def __init__(self, budget: float, window_s: float) -> None:
        self._budget, self._window_s = budget, window_s  # the budget is copies for each slot
        self._orders: dict[str, list[str]] = {}  # the home first. Replicas never change here
        self._homes: Counter[str] = Counter()
        self._copies: dict[str, list[str]] = {}  # of those that have more than one
        self._arrivals: dict[str, float] = {}
        self._updated = 0.0

    def assigned(self, digest: str, replicas: list[ReplicaView], now: float) -> list[str]:
        if digest not in self._orders:
            order = [replica.id for replica in rendezvous_order(digest, replicas)]
            full = len(self._orders) // len(order) + 1
            order.sort(key=lambda replica: self._homes[replica] >= full)
            self._homes[order[0]] += 1
            self._orders[digest] = order
        self._arrivals[digest] = self._arrivals.get(digest, 0) + 1
        if now - self._updated >= 3:
            self._place(len(replicas), replicas[0].limits.slots)
            kept = math.exp((self._updated - now) / self._window_s)
            self._arrivals = {each: count * kept for each, count in self._arrivals.items()}
            self._updated = now
        return self._copies.get(digest) or self._orders[digest][:1]

    def _place(self, num_replicas: int, slots: int) -> None:
        scale = self._budget * num_replicas * slots / sum(self._arrivals.values())
        wanted = {
            digest: min(math.ceil(count * scale), num_replicas)
            for digest, count in self._arrivals.items()
            if count * scale > 1
        }
        full = math.ceil(sum(wanted.values()) / num_replicas)
        placed: Counter[str] = Counter()
        self._copies = {}
        for digest in sorted(wanted, key=lambda digest: -self._arrivals[digest]):
            order = sorted(self._orders[digest], key=lambda replica: placed[replica] >= full)
            self._copies[digest] = order[: wanted[digest]]
            placed.update(self._copies[digest])


class Dynamo(LeastLoaded):
    """Among an adapter's assigned replicas, the least prefill and decode work."""

    def __init__(self, gateway: SimulatedGateway, placement: Placement, prefill: float) -> None:
        super().__init__(gateway)
        self._placement, self._prefill_weight = placement, prefill

    def candidates(self, request: ScheduledRequest) -> list[ReplicaView]:
        [pool] = self.gateway.pools
        assigned = self._placement.assigned(
            request.digest or "", pool.serving, self.gateway.clock.now
        )
        return [pool.replicas[name] for name in assigned]

    def score(self, request: ScheduledRequest, replicas: list[ReplicaView]) -> list[float]:
        return [-self._prefill_weight * r.prefill_tokens - r.kv_tokens for r in replicas]


class BoundedLoads(LeastLoaded):
    """Consistent hashing: the first replica round the ring that is not too far above the mean."""

    def __init__(self, gateway: SimulatedGateway, factor: float) -> None:
        super().__init__(gateway)
        self._factor = factor
        self._ring: list[tuple[int, int]] = []

    def candidates(self, request: ScheduledRequest) -> list[ReplicaView]:
        replicas = super().candidates(request)
        self._ring = self._ring or sorted(
            (stable_hash(f"{replica.id} {point}"), number)
            for number, replica in enumerate(replicas)
            for point in range(256)
        )
        bound = self._factor * (sum(replica.requests for replica in replicas) + 1) / len(replicas)
        point = bisect.bisect(self._ring, (stable_hash(request.digest or ""), 0))
        while (replica := replicas[self._ring[point % len(self._ring)][1]]).requests >= bound:
            point += 1
        return [replica]


@dataclass(frozen=True)
class Peer:
    """A router for any setting, the values to try for each of its knobs, and where to start."""

    router: Callable[..., Callable[[SimulatedGateway], LeastLoaded]]
    grid: Sequence[Sequence[float]] = ()
    start: tuple[float, ...] = ()
    restarts: Sequence[tuple[float, ...]] = ()  # in case the search is stuck on a plateau

    def policy(self, setting: Sequence[float]) -> RoutingPolicy:
        return RoutingPolicy(self.router(*setting), has_plain_replicas=True)


def _with(
    router: Callable[..., LeastLoaded], *fixed: bool
) -> Callable[..., Callable[[SimulatedGateway], LeastLoaded]]:
    return lambda *setting: lambda gateway: router(gateway, *fixed, *setting)


def _dynamo(
    budget: float, window_s: float, prefill: float
) -> Callable[[SimulatedGateway], LeastLoaded]:
    return functools.partial(Dynamo, placement=Placement(budget, window_s), prefill=prefill)


ONGOING = [(0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6.5, 8, 12, 16, 1e9)]  # for each slot
WEIGHTS = [(0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2), (0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)]
COPIES = [(1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4), (1, 3, 10, 30, 90), (0, 1, 4, 16, 64)]
PEERS = {
    "llm-d residency": Peer(_with(LlmD, True), WEIGHTS, (0.4, 0.8), [(0.4, 1.6)]),
    "llm-d released": Peer(_with(LlmD, False), WEIGHTS, (0.1, 0.2)),
    "Dynamo": Peer(_dynamo, COPIES, (1 / 2, 30, 4), [(1 / 8, 30, 16)]),
    "Ray": Peer(_with(Ray, False), ONGOING, (2,)),
    "Ray with host": Peer(_with(Ray, True), ONGOING, (3,), [(2.5,)]),
    "Bounded loads": Peer(_with(BoundedLoads), [(1, 1.05, 1.1, 1.25, 1.5, 2, 3)], (1.25,)),
    "Least loaded": Peer(_with(LeastLoaded)),
}

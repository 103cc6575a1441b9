"""A gateway's queue of background requests, which take only what interactive ones leave."""

from collections.abc import Callable, Container, Mapping, Sequence

from lorafleet_cluster.scheduling.fair_queue import FairQueue
from lorafleet_cluster.scheduling.view import (
    PoolView,
    ReplicaView,
    ScheduledRequest,
    background_depth,
)

# A window fills the replicas this many times. The rest is queued, so that each can pick its own.
WINDOW_FILLS = 2


class BackgroundScheduler:
    """Keeps replicas full of background requests, with each adapter on as few as it can.

    Its tenants' service is counted apart from that of their interactive requests.
    """

    def __init__(
        self, pools: Mapping[str, PoolView], send: Callable[[ScheduledRequest, ReplicaView], None]
    ) -> None:
        self.queue = FairQueue(adapters_take_turns=False)
        self._pools = pools
        self._send = send
        self._sent: dict[ScheduledRequest, ReplicaView] = {}

    def window(self) -> int:
        """Return how many requests to keep open, sent or queued. One wakes a pool at zero."""
        depth = sum(background_depth(replica.limits) for replica in self._serving())
        return max(WINDOW_FILLS * depth, 1)

    def advance(self, request: ScheduledRequest, num_tokens: int) -> None:
        self._sent[request].background.own.advance(request, num_tokens)
        self.queue.advance(request, num_tokens)

    def finish(self, request: ScheduledRequest) -> None:
        self.queue.remove(request)
        if replica := self._sent.pop(request, None):
            replica.background.own.remove(request)

    def dispatch(self, awaited_pools: Container[str]) -> None:
        """Send what fits, except to the pools that interactive requests are queued for."""
        replicas = [each for each in self._serving() if each.pool not in awaited_pools]
        while (replicas := [each for each in replicas if each.accepts_background]) and (
            request := self._next_request(replicas)
        ):
            replica = self._choose_replica(request, replicas)
            self._send(request, replica)
            self._sent[request] = replica
            replica.background.own.add(request)
            self.queue.start(request)

    def _next_request(self, replicas: Sequence[ReplicaView]) -> ScheduledRequest | None:
        """Return the least served tenant's first request that one of these replicas can take.

        One whose adapter runs only on full replicas is left for those, if the tenant has another.
        """
        pools = {replica.pool for replica in replicas}
        first = self.queue.first(lambda request, _: not pools.isdisjoint(request.pools))

        def needs_no_second_copy(request: ScheduledRequest, _: bool) -> bool:
            if not first or request.tenant != first.tenant or pools.isdisjoint(request.pools):
                return False
            running = [each for each in self._serving() if each.background.runs(request.digest)]
            return not running or any(each in replicas for each in running)

        return first and (self.queue.first(needs_no_second_copy) or first)

    def _choose_replica(
        self, request: ScheduledRequest, replicas: Sequence[ReplicaView]
    ) -> ReplicaView:
        def cost(replica: ReplicaView) -> tuple[int, ...]:
            return (
                not replica.background.runs(request.digest),
                self._pools[replica.pool].rank_class,
                replica.requests,  # beside which it would get little of each step
                request.digest not in replica.tiers,
                replica.background.requests,
            )

        return min((each for each in replicas if each.pool in request.pools), key=cost)

    def _serving(self) -> list[ReplicaView]:
        return [replica for pool in self._pools.values() for replica in pool.serving]

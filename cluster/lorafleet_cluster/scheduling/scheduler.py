"""A gateway's scheduler for one base: sends each request to a replica, or queues it."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from lorafleet_cluster.scheduling import routing
from lorafleet_cluster.scheduling.background import BackgroundScheduler
from lorafleet_cluster.scheduling.fair_queue import OUTPUT_COST, FairQueue
from lorafleet_cluster.scheduling.routing import PrefixIndex
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView, ScheduledRequest
from lorafleet_store.fleet.load import ReplicaLoad
from lorafleet_store.fleet.placement import ReplicaReport


class GatewayScheduler:
    """Call `submit` for each request, `advance` as its tokens come, and `finish` at its end.

    After every call, no queued request fits any replica. So a new request that does fit can go at
    once without being unfair to those in the queue. Background requests have a queue of their own.
    """

    def __init__(
        self,
        gateway: str,
        pools: Iterable[PoolView],
        send: Callable[[ScheduledRequest, ReplicaView], None],
    ) -> None:
        """`send` is called with each request and its replica, just before the replica counts it."""
        self.pools = {pool.name: pool for pool in pools}
        self.background = BackgroundScheduler(self.pools, send)
        self._gateway = gateway
        self._send = send
        self._queue = FairQueue()
        self._prefixes = PrefixIndex()
        self._sent: dict[ScheduledRequest, ReplicaView] = {}

    def submit(self, request: ScheduledRequest) -> None:
        """Send the request to the cheapest replica, or queue it if all are full."""
        if request.is_background:
            self.background.queue.push(request)
            self._dispatch_background()
        elif not self._dispatch(request, may_overtake=not self._queue.has_queued(request.tenant)):
            self._queue.push(request)

    def has_room(self, tenant: str, queue_size: int, num_requests: int = 1) -> bool:
        """Return whether the queue can take this many more of a tenant's requests."""
        return self._queue.has_room(tenant, queue_size, num_requests)

    def advance(self, request: ScheduledRequest, num_tokens: int) -> None:
        """Count a request's new output tokens."""
        if request.is_background:
            self.background.advance(request, num_tokens)
            return
        replica, is_first = self._sent[request], not request.output_tokens
        replica.advance(request, num_tokens)
        self._queue.advance(request, num_tokens)
        if is_first:
            self._dispatch_queued([replica])

    def finish(self, request: ScheduledRequest) -> None:
        """Release a request that has ended in any way, whether or not it was sent."""
        (self.background.finish if request.is_background else self._queue.remove)(request)
        if replica := self._sent.pop(request, None):
            replica.remove(request)
        self._dispatch_queued([replica] if replica else [])

    def observe(self, reports: Mapping[str, Mapping[str, ReplicaReport]]) -> None:
        """Take in the replicas' latest reports, by pool and then by replica."""
        for name, pool in self.pools.items():
            pool.observe(self._gateway, reports.get(name, {}))
        replicas = [replica for pool in self.pools.values() for replica in pool.serving]
        kv_tokens = sum(replica.limits.kv_tokens for replica in replicas)
        self._queue.max_lead = self.background.queue.max_lead = float(OUTPUT_COST * kv_tokens)
        self._dispatch_queued(replicas)

    def set_suspect(self, replica: ReplicaView, is_suspect: bool) -> None:
        """Take a replica that has failed out of rotation, or put it back."""
        replica.is_suspect = is_suspect
        pool = self.pools[replica.pool]
        pool.refresh_serving()
        self._dispatch_queued(pool.serving)

    def costs(self, request: ScheduledRequest) -> Iterable[routing.ReplicaCost]:
        """Return the request's cost on each replica, to explain a routing decision."""
        cached = self._prefixes.cached_tokens(request.prefixes)
        return routing.replica_costs(request, self._pools_of(request), cached)

    def queued(self, is_background: bool = False) -> dict[str, ReplicaLoad]:
        """Return the queued load, by the pool that should scale up to take it.

        That is the smallest rank class that fits a request and can still grow.
        """
        loads: dict[str, ReplicaLoad] = {}
        for request in self.background.queue if is_background else self._queue:
            pool = min(
                self._pools_of(request), key=lambda pool: (not pool.can_grow, pool.rank_class)
            )
            loads.setdefault(pool.name, ReplicaLoad()).add(request)
        return loads

    def _dispatch(self, request: ScheduledRequest, may_overtake: bool) -> bool:
        cached = self._prefixes.cached_tokens(request.prefixes)
        replica = routing.choose_replica(request, self._pools_of(request), cached, may_overtake)
        if replica:
            self._send(request, replica)
            self._sent[request] = replica
            replica.add(request)
            self._queue.start(request)
            self._prefixes.record(request.prefixes, replica.id)
        return replica is not None

    def _dispatch_queued(self, replicas: Sequence[ReplicaView]) -> None:
        """Send queued requests into whatever capacity these replicas have gained."""
        while self._queue and (request := self._next_request(replicas)):
            if not self._dispatch(request, may_overtake=True):
                break
        self._dispatch_background()

    def _dispatch_background(self) -> None:
        if self.background.queue:
            self.background.dispatch(awaited_pools=self._queue.pools())

    def _next_request(self, replicas: Sequence[ReplicaView]) -> ScheduledRequest | None:
        """Return the next queued request that one of these replicas would accept."""
        open_pools = {replica.pool for replica in replicas if replica.accepts_any}
        joinable = {
            (replica.pool, digest)
            for replica in replicas
            if replica.utilization < 1 and replica.pool not in open_pools
            for digest in (None, *replica.adapters)
        }
        # Replicas that could preempt a tenant: for any adapter, or only for those that they run.
        for_any = [replica for replica in replicas if replica.has_preemptible(needs_slot=True)]
        by_digest: dict[str | None, list[ReplicaView]] = {}
        for replica in replicas:
            if replica.has_preemptible(needs_slot=False) and not replica.has_preemptible(
                needs_slot=True
            ):
                for digest in (None, *replica.adapters):
                    by_digest.setdefault(digest, []).append(replica)
        if not (open_pools or joinable or for_any or by_digest):
            return None
        preempts: dict[tuple[str, tuple[str, ...]], bool] = {}  # cached, by tenant and pools

        def can_preempt(request: ScheduledRequest, among: Sequence[ReplicaView]) -> bool:
            return any(
                replica.pool in request.pools and replica.can_preempt_for(request)
                for replica in among
            )

        def fits(request: ScheduledRequest, is_furthest_ahead: bool) -> bool:
            if any(
                pool in open_pools or (pool, request.digest) in joinable for pool in request.pools
            ):
                return True
            if is_furthest_ahead:
                return False
            if (key := (request.tenant, request.pools)) not in preempts:
                preempts[key] = can_preempt(request, for_any)
            return preempts[key] or can_preempt(request, by_digest.get(request.digest, ()))

        return self._queue.first(fits)

    def _pools_of(self, request: ScheduledRequest) -> list[PoolView]:
        return [self.pools[name] for name in request.pools]

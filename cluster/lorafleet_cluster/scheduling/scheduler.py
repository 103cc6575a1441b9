"""One gateway's decisions for one base: send a request now, or queue it until there is room."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from lorafleet_cluster.scheduling import routing
from lorafleet_cluster.scheduling.fair_queue import OUTPUT_COST, FairQueue
from lorafleet_cluster.scheduling.routing import PrefixIndex
from lorafleet_cluster.scheduling.view import PoolView, ReplicaView, ScheduledRequest
from lorafleet_store.fleet.load import ReplicaLoad
from lorafleet_store.fleet.placement import ReplicaReport


class GatewayScheduler:
    """After every call, no queued job fits any replica. So a new job that fits wrongs nobody."""

    def __init__(
        self,
        gateway: str,
        pools: Iterable[PoolView],
        send: Callable[[ScheduledRequest, ReplicaView], None],
    ) -> None:
        """`send` is told of each choice just before it is counted."""
        self.pools = {pool.name: pool for pool in pools}
        self._gateway = gateway
        self._send = send
        self._queue = FairQueue()
        self._prefixes = PrefixIndex()
        self._sent: dict[ScheduledRequest, ReplicaView] = {}

    def submit(self, job: ScheduledRequest) -> None:
        if not self._dispatch(job, may_overtake=not self._queue.has_jobs_of(job.tenant)):
            self._queue.push(job)

    def has_room(self, tenant: str, queue_size: int, num_jobs: int = 1) -> bool:
        return self._queue.has_room(tenant, queue_size, num_jobs)

    def advance(self, job: ScheduledRequest, num_tokens: int) -> None:
        replica, is_first = self._sent[job], not job.output_tokens
        replica.advance(job, num_tokens)
        self._queue.advance(job, num_tokens)
        if is_first:
            self._fill([replica])

    def finish(self, job: ScheduledRequest) -> None:
        """It has ended in any way, sent or not."""
        self._queue.remove(job)
        if replica := self._sent.pop(job, None):
            replica.remove(job)
            self._fill([replica])

    def observe(self, reports: Mapping[str, Mapping[str, ReplicaReport]]) -> None:
        """Reports by pool, and then by replica."""
        for name, pool in self.pools.items():
            pool.observe(self._gateway, reports.get(name, {}))
        replicas = [replica for pool in self.pools.values() for replica in pool.serving]
        kv_tokens = sum(replica.limits.kv_tokens for replica in replicas)
        self._queue.max_lead = float(OUTPUT_COST * kv_tokens)
        self._fill(replicas)

    def set_suspect(self, replica: ReplicaView, is_suspect: bool) -> None:
        replica.is_suspect = is_suspect
        pool = self.pools[replica.pool]
        pool.refresh_serving()
        self._fill(pool.serving)

    def costs(self, job: ScheduledRequest) -> Iterable[routing.ReplicaCost]:
        return routing.replica_costs(
            job, self._pools_of(job), self._prefixes.cached_tokens(job.prefixes)
        )

    def queued(self) -> dict[str, ReplicaLoad]:
        """By the pool that should grow to take it: the smallest rank class that fits and can."""
        work: dict[str, ReplicaLoad] = {}
        for job in self._queue:
            pool = min(self._pools_of(job), key=lambda pool: (not pool.can_grow, pool.rank_class))
            work.setdefault(pool.name, ReplicaLoad()).add(job)
        return work

    def _dispatch(self, job: ScheduledRequest, may_overtake: bool) -> bool:
        cached = self._prefixes.cached_tokens(job.prefixes)
        replica = routing.choose_replica(job, self._pools_of(job), cached, may_overtake)
        if replica:
            self._send(job, replica)
            self._sent[job] = replica
            replica.add(job)
            self._queue.start(job)
            self._prefixes.note(job.prefixes, replica.id)
        return replica is not None

    def _fill(self, replicas: Sequence[ReplicaView]) -> None:
        """Give out whatever room these replicas have gained."""
        while self._queue and (job := self._next_for(replicas)):
            if not self._dispatch(job, may_overtake=True):
                return

    def _next_for(self, replicas: Sequence[ReplicaView]) -> ScheduledRequest | None:
        open_pools = {replica.pool for replica in replicas if replica.accepts_any}
        joinable = {
            (replica.pool, digest)
            for replica in replicas
            if replica.fullness < 1 and replica.pool not in open_pools
            for digest in (None, *replica.adapters)
        }
        # Those where a tenant may be made to give way: for any adapter, or for some.
        for_any = [replica for replica in replicas if replica.can_free(needs_slot=True)]
        by_digest: dict[str | None, list[ReplicaView]] = {}
        for replica in replicas:
            if replica.can_free(needs_slot=False) and not replica.can_free(needs_slot=True):
                for digest in (None, *replica.adapters):
                    by_digest.setdefault(digest, []).append(replica)
        if not (open_pools or joinable or for_any or by_digest):
            return None
        owed: dict[tuple[str, tuple[str, ...]], bool] = {}  # a tenant may have many adapters

        def is_owed(job: ScheduledRequest, among: Sequence[ReplicaView]) -> bool:
            return any(
                replica.pool in job.pools and replica.can_preempt_for(job) for replica in among
            )

        def fits(job: ScheduledRequest, is_furthest_ahead: bool) -> bool:
            if any(pool in open_pools or (pool, job.digest) in joinable for pool in job.pools):
                return True
            if is_furthest_ahead:
                return False
            if (key := (job.tenant, job.pools)) not in owed:
                owed[key] = is_owed(job, for_any)
            return owed[key] or is_owed(job, by_digest.get(job.digest, ()))

        return self._queue.first(fits)

    def _pools_of(self, job: ScheduledRequest) -> list[PoolView]:
        return [self.pools[name] for name in job.pools]

"""A gateway's view of its requests and replicas: their last reports, plus what it has sent since."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lorafleet_store.fleet.load import LatencyEstimates, ReplicaLimits, ReplicaLoad, RequestProgress
from lorafleet_store.fleet.placement import ReplicaReport, Tier

# A request, as scheduling sees it.


@dataclass(eq=False, slots=True, kw_only=True)
class ScheduledRequest(RequestProgress):
    tenant: str
    pools: tuple[str, ...]  # those that can serve it
    size_bytes: int = 0  # its adapter's
    weight: float = 1.0  # its tenant's
    prefixes: Sequence[int] = ()  # from `prefixes.hash_prefixes`


# A gateway's picture of the replicas: their last reports, and all that it has sent them since.


def max_waiting(limits: ReplicaLimits) -> int:
    """How many requests a gateway keeps waiting on a full replica. The rest go in its fair queue.

    Those few are fetched while they wait, and start without a round trip when room comes. With
    fewer, a moment's crowd sends adapters to replicas that do not hold them.
    """
    return max(3, min(limits.slots, limits.requests) // 2)


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class ReplicaView:
    def __init__(self, replica: str, pool: str, gateway: str, report: ReplicaReport) -> None:
        self.id = replica
        self.pool = pool
        self.seed = stable_hash(replica)
        self.is_suspect = False  # it has failed a request, and not answered since
        self._gateway = gateway
        self._own = ReplicaLoad()  # exact, so our share of a report is ignored
        self._waiting: set[ScheduledRequest] = set()  # sent while it was full, and not yet started
        self._weights: dict[str, float] = {}  # of the tenants that we have sent work for
        self._num_sent: Counter[str] = Counter()  # by tenant
        self._num_waiting: Counter[str] = Counter()
        self._num_with_adapters: Counter[str] = Counter()
        self.report = report
        self.tiers = report.tiers.copy()
        self.observe(report)

    def observe(self, report: ReplicaReport) -> None:
        if report.tiers is not self.report.tiers:
            self.tiers = report.tiers.copy()  # `advance` writes to it
        self.report = report
        self.limits = report.status.limits
        self._depth = max_waiting(self.limits)
        work = report.status.work
        self._others = ReplicaLoad.total([work[each] for each in work if each != self._gateway])
        self._add_up()

    def has_room_for(self, digest: str | None) -> bool:
        """Whether a request would start without waiting for another to end."""
        return self.fullness < 1 and (
            len(self.adapters) < self.limits.slots or digest is None or digest in self.adapters
        )

    def accepts(self, digest: str | None) -> bool:
        return self.accepts_any or self.has_room_for(digest)

    def can_free(self, needs_slot: bool) -> bool:
        """With a tenant for each place or slot, it may be that nobody has one to spare."""
        has_slots = min(len(self.adapters), len(self._num_with_adapters)) < self.limits.slots
        return len(self._weights) < self.limits.requests and (has_slots or not needs_slot)

    def can_preempt_for(self, job: ScheduledRequest) -> bool:
        """Whether other tenants have this one's part of the waiting room, which is at least 1.

        The job may then go all the same, since only a replica can make another tenant give way.
        """
        if not self.can_free(needs_slot=job.digest is not None and job.digest not in self.adapters):
            return False
        part = job.weight / sum((self._weights | {job.tenant: job.weight}).values())
        return self._num_waiting[job.tenant] < max(part * self._depth, 1)

    def add(self, job: ScheduledRequest) -> None:
        if not self.has_room_for(job.digest):
            self._waiting.add(job)
            self._num_waiting[job.tenant] += 1
        self._weights[job.tenant] = job.weight
        self._num_sent[job.tenant] += 1
        if job.digest:
            self._num_with_adapters[job.tenant] += 1
        self._own.add(job)
        self._add_up()

    def advance(self, job: ScheduledRequest, num_tokens: int) -> None:
        is_first = num_tokens > 0 and not job.output_tokens
        self._own.advance(job, num_tokens)
        if is_first:
            self._stop_waiting(job)
            if job.digest:
                self.tiers[job.digest] = Tier.SLOT  # ahead of its next report
            self._add_up()

    def remove(self, job: ScheduledRequest) -> None:
        self._stop_waiting(job)
        self._num_sent[job.tenant] -= 1
        if not self._num_sent[job.tenant]:
            del self._num_sent[job.tenant], self._num_waiting[job.tenant], self._weights[job.tenant]
        if job.digest:
            self._num_with_adapters[job.tenant] -= 1
            if not self._num_with_adapters[job.tenant]:
                del self._num_with_adapters[job.tenant]
        self._own.remove(job)
        self._add_up()

    def _stop_waiting(self, job: ScheduledRequest) -> None:
        if job in self._waiting:
            self._waiting.remove(job)
            self._num_waiting[job.tenant] -= 1

    def _add_up(self) -> None:
        """Once for each change, rather than for each replica in each decision."""
        own, others, limits = self._own, self._others, self.limits
        self.adapters = own.adapters.keys() | others.adapters.keys()  # running or waiting
        self.requests = own.requests + others.requests
        self.kv_tokens = own.kv_tokens + others.kv_tokens
        self.prefill_tokens = own.prefill_tokens + others.prefill_tokens
        self.fullness = max(self.requests / limits.requests, self.kv_tokens / limits.kv_tokens)
        self.accepts_any = len(self._waiting) < self._depth or (
            self.fullness < 1 and len(self.adapters) < limits.slots
        )


@dataclass
class PoolView:
    name: str
    rank_class: int  # its largest rank; 0 for a fixed set, which holds its adapters already
    can_grow: bool = False
    latency: LatencyEstimates = field(default_factory=LatencyEstimates)
    replicas: dict[str, ReplicaView] = field(default_factory=dict)
    serving: list[ReplicaView] = field(default_factory=list)  # neither cordoned nor suspect

    def observe(self, gateway: str, reports: Mapping[str, ReplicaReport]) -> None:
        """A replica that has no report here has gone."""
        known, self.replicas = self.replicas, {}
        for replica, report in sorted(reports.items()):
            view = known.get(replica) or ReplicaView(replica, self.name, gateway, report)
            if view.report is not report:
                view.observe(report)
            self.replicas[replica] = view
        self.refresh_serving()
        if any(measured := [report.status.latency for report in reports.values()]):
            self.latency = LatencyEstimates.pooled(measured)

    def refresh_serving(self) -> None:
        self.serving = [
            replica
            for replica in self.replicas.values()
            if not replica.report.status.is_cordoned and not replica.is_suspect
        ]

"""A gateway's picture of the replicas: their last reports, and all that it has sent them since."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from adapter_store.pace import Pace
from adapter_store.placement import Report, Tier
from adapter_store.work import Limits, Work
from cluster.scheduling.job import Job


def depth(limits: Limits) -> int:
    """How many requests a gateway keeps waiting on a full replica. The rest go in its fair queue.

    Those few are fetched while they wait, and start without a round trip when room comes. With
    fewer, a moment's crowd sends adapters to replicas that do not hold them.
    """
    return max(3, min(limits.slots, limits.requests) // 2)


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class ReplicaView:
    def __init__(self, replica: str, pool: str, gateway: str, report: Report) -> None:
        self.id = replica
        self.pool = pool
        self.seed = stable_hash(replica)
        self.is_suspect = False  # it has failed a request, and not answered since
        self._gateway = gateway
        self._own = Work()  # exact, so our share of a report is ignored
        self._waiting: set[Job] = set()  # sent while it was full, and not yet started
        self.report = report
        self.tiers = report.tiers.copy()
        self.observe(report)

    def observe(self, report: Report) -> None:
        if report.tiers is not self.report.tiers:
            self.tiers = report.tiers.copy()  # `advance` writes to it
        self.report = report
        self.limits = report.status.limits
        self._depth = depth(self.limits)
        work = report.status.work
        self._others = Work.total([work[each] for each in work if each != self._gateway])
        self._add_up()

    def has_room_for(self, digest: str | None) -> bool:
        """Whether a request would start without waiting for another to end."""
        return self.fullness < 1 and (
            len(self.adapters) < self.limits.slots or digest is None or digest in self.adapters
        )

    def takes(self, digest: str | None) -> bool:
        return self.takes_any or self.has_room_for(digest)

    def add(self, job: Job) -> None:
        if not self.has_room_for(job.digest):
            self._waiting.add(job)
        self._own.add(job)
        self._add_up()

    def advance(self, job: Job, num_tokens: int) -> None:
        is_first = num_tokens > 0 and not job.output_tokens
        self._own.advance(job, num_tokens)
        if is_first:
            self._waiting.discard(job)
            if job.digest:
                self.tiers[job.digest] = Tier.SLOT  # ahead of its next report
            self._add_up()

    def remove(self, job: Job) -> None:
        self._waiting.discard(job)
        self._own.remove(job)
        self._add_up()

    def _add_up(self) -> None:
        """Once for each change, rather than for each replica in each decision."""
        own, others, limits = self._own, self._others, self.limits
        self.adapters = own.adapters.keys() | others.adapters.keys()  # running or waiting
        self.requests = own.requests + others.requests
        self.kv_tokens = own.kv_tokens + others.kv_tokens
        self.prefill_tokens = own.prefill_tokens + others.prefill_tokens
        self.fullness = max(self.requests / limits.requests, self.kv_tokens / limits.kv_tokens)
        self.takes_any = len(self._waiting) < self._depth or (
            self.fullness < 1 and len(self.adapters) < limits.slots
        )


@dataclass
class PoolView:
    name: str
    rank_class: int  # its largest rank; 0 for a fixed set, which holds its adapters already
    can_grow: bool = False
    pace: Pace = field(default_factory=Pace)
    replicas: dict[str, ReplicaView] = field(default_factory=dict)
    serving: list[ReplicaView] = field(default_factory=list)  # neither cordoned nor suspect

    def observe(self, gateway: str, reports: Mapping[str, Report]) -> None:
        """A replica that has no report here has gone."""
        known, self.replicas = self.replicas, {}
        for replica, report in sorted(reports.items()):
            view = known.get(replica) or ReplicaView(replica, self.name, gateway, report)
            if view.report is not report:
                view.observe(report)
            self.replicas[replica] = view
        self.sift()
        if any(measured := [report.status.pace for report in reports.values()]):
            self.pace = Pace.pooled(measured)

    def sift(self) -> None:
        self.serving = [
            replica
            for replica in self.replicas.values()
            if not replica.report.status.is_cordoned and not replica.is_suspect
        ]

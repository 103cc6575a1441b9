"""A gateway's view of its replicas: their last reports, plus what it has sent them since."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lorafleet_store.fleet.load import LatencyEstimates, ReplicaLimits, ReplicaLoad, RequestProgress
from lorafleet_store.fleet.placement import ReplicaReport, Tier


@dataclass(eq=False, slots=True, kw_only=True)
class ScheduledRequest(RequestProgress):
    """What scheduling needs to know about one request to an engine."""

    tenant: str
    pools: tuple[str, ...]  # those that can serve it
    size_bytes: int = 0  # its adapter's
    weight: float = 1.0  # its tenant's
    prefixes: Sequence[int] = ()  # from `routing.hash_prefixes`
    priority: int = 0  # among its tenant's in the queue, lowest first


class BackgroundView:
    """One replica's background requests, running or waiting."""

    def __init__(self) -> None:
        self.own = ReplicaLoad()
        self._others = ReplicaLoad()
        self._num_gateways = 1

    @property
    def requests(self) -> int:
        return self.own.requests + self._others.requests

    def observe(self, gateway: str, by_gateway: Mapping[str, ReplicaLoad]) -> None:
        others = [load for each, load in by_gateway.items() if each != gateway]
        self._others, self._num_gateways = ReplicaLoad.total(others), 1 + len(others)

    def runs(self, digest: str | None) -> bool:
        return digest in self.own.adapters or digest in self._others.adapters

    def has_room(self, places: int) -> bool:
        """Return whether one of `places` is free, or this gateway has less than its share of them.

        Otherwise the first gateway would keep them all, since it alone sees one come free.
        """
        return min(self.requests, self.own.requests * self._num_gateways) < places


class ReplicaView:
    """One replica's load: this gateway's own requests exactly, and others' as last reported.

    Background requests give way on the replica, so they count in `background` and nowhere else.
    """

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
        self.background = BackgroundView()
        self.report = report
        self.tiers = report.tiers.copy()
        self.observe(report)

    def observe(self, report: ReplicaReport) -> None:
        if report.tiers is not self.report.tiers:
            self.tiers = report.tiers.copy()  # `advance` writes to it
        self.report = report
        self.limits = report.status.limits
        self._max_waiting = max_waiting(self.limits)
        work = report.status.work
        self._others = ReplicaLoad.total([work[each] for each in work if each != self._gateway])
        self.background.observe(self._gateway, report.status.background)
        self._update_totals()

    @property
    def accepts_background(self) -> bool:
        """Whether this gateway may send one more background request."""
        return self.background.has_room(background_depth(self.limits) - self.requests)

    def has_room_for(self, digest: str | None) -> bool:
        """Return whether a request would start without waiting for another to end."""
        return self.utilization < 1 and (
            len(self.adapters) < self.limits.slots or digest is None or digest in self.adapters
        )

    def accepts(self, digest: str | None) -> bool:
        """Return whether a request may be sent: it would start, or few enough are waiting here."""
        return self.accepts_any or self.has_room_for(digest)

    def num_of_group(self, request: ScheduledRequest) -> int:
        """Return how many of a request's group are here."""
        return self._own.groups.get(request.group.id, 0) if request.group else 0

    def prefill_before(self, request: ScheduledRequest) -> int:
        """Return the tokens of prompts that are still to be read here, less its own group's."""
        group = request.group
        is_its_own = group and group.id in self._own.prefilling_groups
        return self.prefill_tokens - (group.prompt_tokens if group and is_its_own else 0)

    def has_preemptible(self, needs_slot: bool) -> bool:
        """Return whether some tenant could give up a place in the batch, and a slot if needed.

        With as many tenants as places or slots, it may be that none has one to spare.
        """
        has_slots = min(len(self.adapters), len(self._num_with_adapters)) < self.limits.slots
        return len(self._weights) < self.limits.requests and (has_slots or not needs_slot)

    def can_preempt_for(self, request: ScheduledRequest) -> bool:
        """Return whether the request's tenant has less than its share of those waiting here.

        A share is at least 1. The request may then be sent though the replica is full, since only
        the replica can preempt another tenant.
        """
        if not self.has_preemptible(
            needs_slot=request.digest is not None and request.digest not in self.adapters
        ):
            return False
        share = request.weight / sum((self._weights | {request.tenant: request.weight}).values())
        return self._num_waiting[request.tenant] < max(share * self._max_waiting, 1)

    def add(self, request: ScheduledRequest) -> None:
        if not self.has_room_for(request.digest):
            self._waiting.add(request)
            self._num_waiting[request.tenant] += 1
        self._weights[request.tenant] = request.weight
        self._num_sent[request.tenant] += 1
        if request.digest:
            self._num_with_adapters[request.tenant] += 1
        self._own.add(request)
        self._update_totals()

    def advance(self, request: ScheduledRequest, num_tokens: int) -> None:
        is_first = num_tokens > 0 and not request.output_tokens
        self._own.advance(request, num_tokens)
        if is_first:
            self._stop_waiting(request)
            if request.digest:
                self.tiers[request.digest] = Tier.SLOT  # ahead of its next report
            self._update_totals()

    def remove(self, request: ScheduledRequest) -> None:
        self._stop_waiting(request)
        self._num_sent[request.tenant] -= 1
        if not self._num_sent[request.tenant]:
            del (
                self._num_sent[request.tenant],
                self._num_waiting[request.tenant],
                self._weights[request.tenant],
            )
        if request.digest:
            self._num_with_adapters[request.tenant] -= 1
            if not self._num_with_adapters[request.tenant]:
                del self._num_with_adapters[request.tenant]
        self._own.remove(request)
        self._update_totals()

    def _stop_waiting(self, request: ScheduledRequest) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
            self._num_waiting[request.tenant] -= 1

    def _update_totals(self) -> None:
        """Recompute the totals once for each change, so that routing only has to read them."""
        own, others, limits = self._own, self._others, self.limits
        self.adapters = own.adapters.keys() | others.adapters.keys()  # running or waiting
        self.requests = own.requests + others.requests
        self.kv_tokens = own.kv_tokens + others.kv_tokens
        self.prefill_tokens = own.prefill_tokens + others.prefill_tokens
        self.utilization = max(self.requests / limits.requests, self.kv_tokens / limits.kv_tokens)
        self.accepts_any = len(self._waiting) < self._max_waiting or (
            self.utilization < 1 and len(self.adapters) < limits.slots
        )


@dataclass
class PoolView:
    """A pool's replicas, and the latencies that they have measured."""

    name: str
    rank_class: int  # its largest rank; 0 for a fixed set, which holds its adapters already
    can_grow: bool = False
    latency: LatencyEstimates = field(default_factory=LatencyEstimates)
    replicas: dict[str, ReplicaView] = field(default_factory=dict)
    serving: list[ReplicaView] = field(default_factory=list)  # neither cordoned nor suspect

    def observe(self, gateway: str, reports: Mapping[str, ReplicaReport]) -> None:
        """Update the replicas from their reports. One that has no report is dropped."""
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


def max_waiting(limits: ReplicaLimits) -> int:
    """Return how many requests a gateway keeps waiting on a full replica. The rest queue.

    Those few have their adapters fetched while they wait, and start without a round trip when
    capacity frees up. With fewer, a brief burst sends adapters to replicas that do not hold them.
    """
    return max(3, min(limits.slots, limits.requests) // 2)


def background_depth(limits: ReplicaLimits) -> int:
    """Return how many requests of both classes a replica may have, for more of the background."""
    return limits.requests + max_waiting(limits)


def stable_hash(text: str) -> int:
    """Hash text the same way in every process, which `hash` does not."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

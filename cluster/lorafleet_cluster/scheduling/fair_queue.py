"""The queue for when every replica is full: the tenant who has had least goes next.

This is the Virtual Token Counter of Sheng et al., "Fairness in Serving Large Language Models".
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TypeAlias

from lorafleet_cluster.scheduling.view import ScheduledRequest

OUTPUT_COST = 2  # an output token counts as this many of a prompt's

Lane: TypeAlias = tuple[str | None, tuple[str, ...]]  # its jobs all fit the same replicas


@dataclass(slots=True)
class _Account:
    service: float = 0.0  # tokens, divided by the tenant's weight
    weight: float = 1.0
    num_queued: int = 0
    lanes: dict[Lane, dict[ScheduledRequest, None]] = field(
        default_factory=dict
    )  # in turn; each oldest first
    running: set[ScheduledRequest] = field(
        default_factory=set
    )  # begun under contention: they keep it open


class FairQueue:
    """A tenant has an account only under contention: room that nobody else wanted is free."""

    def __init__(self) -> None:
        self.max_lead = math.inf  # tokens
        self._accounts: dict[str, _Account] = {}
        self._waiting: dict[str, _Account] = {}
        self._last_served = 0.0
        self._num_queued = 0

    def __len__(self) -> int:
        return self._num_queued

    def __iter__(self) -> Iterator[ScheduledRequest]:
        for account in self._waiting.values():
            for jobs in account.lanes.values():
                yield from jobs

    def push(self, job: ScheduledRequest) -> None:
        account = self._accounts.setdefault(job.tenant, _Account())
        account.weight = job.weight
        if not account.lanes:  # time away earns no credit
            least = min((a.service for a in self._waiting.values()), default=self._last_served)
            account.service = max(account.service, least)
            self._waiting[job.tenant] = account
        account.lanes.setdefault((job.digest, job.pools), {})[job] = None
        account.num_queued += 1
        self._num_queued += 1

    def has_room(self, tenant: str, size: int, num_jobs: int = 1) -> bool:
        """A tenant may hold as much as is still free, so a flood always leaves room for others."""
        account = self._waiting.get(tenant)
        return (account.num_queued + num_jobs if account else 1) <= size - self._num_queued

    def has_jobs_of(self, tenant: str) -> bool:
        return tenant in self._waiting

    def first(self, fits: Callable[[ScheduledRequest, bool], bool]) -> ScheduledRequest | None:
        """The next job among those that fit. Looking past the others leaves no room idle.

        `fits` is also told whether the job's tenant has had more than all the others.
        """
        accounts = sorted(self._waiting.values(), key=attrgetter("service"))
        for account in accounts:
            # One who is passed over, for want of a slot, must not be owed without limit.
            lead = self.max_lead / account.weight
            account.service = min(account.service, accounts[0].service + lead)
            is_furthest_ahead = account is accounts[-1] and account.service > accounts[0].service
            for jobs in account.lanes.values():
                if fits(job := next(iter(jobs)), is_furthest_ahead):
                    return job
        return None

    def start(self, job: ScheduledRequest) -> None:
        """Call it for every job that is dispatched, whether or not it was queued."""
        if account := self._accounts.get(job.tenant):
            was_queued = self._unqueue(account, job)
            if was_queued:
                self._last_served = account.service
            if was_queued or account.lanes:
                account.running.add(job)
                account.service += job.prompt_tokens / account.weight

    def advance(self, job: ScheduledRequest, num_tokens: int) -> None:
        if account := self._accounts.get(job.tenant):
            account.service += OUTPUT_COST * num_tokens / account.weight

    def remove(self, job: ScheduledRequest) -> None:
        if account := self._accounts.get(job.tenant):
            self._unqueue(account, job)
            account.running.discard(job)
            if not account.lanes and not account.running:
                del self._accounts[job.tenant]

    def _unqueue(self, account: _Account, job: ScheduledRequest) -> bool:
        lane = (job.digest, job.pools)
        if job not in account.lanes.get(lane, ()):
            return False
        jobs = account.lanes.pop(lane)
        del jobs[job]
        account.num_queued -= 1
        self._num_queued -= 1
        if jobs:
            account.lanes[lane] = jobs  # now last in turn
        elif not account.lanes:
            del self._waiting[job.tenant]
        return True

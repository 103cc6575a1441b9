"""The scheduler, its fair queue and its views, under any order of jobs and news of replicas."""

from dataclasses import replace

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lorafleet_cluster.scheduling.scheduler import GatewayScheduler
from lorafleet_cluster.scheduling.view import PoolView, background_depth, max_waiting
from lorafleet_store.fleet.load import ReplicaLimits, ReplicaLoad, RequestProgress
from tests.cluster.scheduling.gateway import job, report
from tests.stepping import PICKS, pick, repeatable

pytestmark = pytest.mark.slow

LIMITS, QUEUE_SIZE = ReplicaLimits(slots=1, requests=3, kv_tokens=40), 6
POOLS = {"small": ["small-1", "small-2"], "large": ["large-1"]}
REPLICAS = st.sampled_from([(pool, each) for pool in POOLS for each in POOLS[pool]])
DIGESTS = st.sampled_from(["a", "b", "c", None])


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        pools = [PoolView("small", 8), PoolView("large", 32)]
        self.scheduler = GatewayScheduler("gateway", pools, self.note)
        self.reports = {"small": {"small-1": report(limits=LIMITS)}, "large": {}}
        self.queued, self.sent, self.without_room = [], {}, set()
        self.suspects = set()
        self.rows = {}  # background jobs, each with its replica or None
        self.scheduler.observe(self.reports)

    def note(self, job, replica):
        assert replica.pool in job.pools
        assert replica in self.usable()
        if job.is_background:
            assert self.takes_a_row(replica)
            self.rows[job] = replica
            return
        if not self.fits(job, replica):
            assert self.is_owed(job, replica)
            assert not any(self.fits(job, each) for each in self.usable() if each.pool in job.pools)
        twins = [each for each in self.queued if lane(each) == lane(job)]
        assert job is twins[0]
        if not self.has_room(job, replica):
            self.without_room.add(job)
        self.queued.remove(job)
        self.sent[job] = replica

    @rule(
        tenant=st.sampled_from("xyz"),
        digests=st.lists(DIGESTS, min_size=1, max_size=8),
        pools=st.sampled_from([("small",), ("small", "large"), ("large",)]),
        prompt_tokens=st.sampled_from([1, 30]),
    )
    def submit(self, tenant, digests, pools, prompt_tokens):
        for digest in digests:
            own = sum(each.tenant == tenant for each in self.queued)
            has_room = self.scheduler.has_room(tenant, QUEUE_SIZE)
            assert has_room == (own < QUEUE_SIZE - len(self.queued))
            if has_room:
                self.queued.append(job(digest, prompt_tokens, tenant, pools))
                self.scheduler.submit(self.queued[-1])
                self.no_queued_job_fits_a_replica()
                if not own and (tenant, digest, pools) in map(lane, self.queued):
                    new = self.queued[-1]
                    assert not any(self.is_owed(new, r) for r in self.usable() if r.pool in pools)

    @rule(
        tenant=st.sampled_from("xy"),
        digests=st.lists(DIGESTS, min_size=1, max_size=8),
        pools=st.sampled_from([("small",), ("small", "large")]),
    )
    def submit_rows(self, tenant, digests, pools):
        for digest in digests:
            self.rows[row := job(digest, 30, tenant, pools, is_background=True)] = None
            self.scheduler.submit(row)

    @precondition(lambda self: self.rows)
    @rule(which=PICKS)
    def finish_a_row(self, which):
        if self.rows.pop(row := pick(self.rows, which)):
            self.scheduler.advance(row, 20)
        self.scheduler.finish(row)

    @precondition(lambda self: self.sent)
    @rule(which=PICKS, tokens=st.sampled_from([0, 1, 20]))
    def advance(self, which, tokens):
        job = pick(self.sent, which)
        replica, is_first = self.sent[job], not job.output_tokens
        if tokens:
            self.without_room.discard(job)
        self.scheduler.advance(job, tokens)
        if not is_first and replica in self.replicas():  # these count from its next report
            reports = self.reports[replica.pool]
            reports[replica.id] = replace(reports[replica.id])
            self.scheduler.observe(self.reports)

    @precondition(lambda self: self.without_room)
    @rule()
    def start_a_job_that_waited_on_its_replica(self):
        self.advance([job in self.without_room for job in self.sent].index(True), 1)

    @precondition(lambda self: self.sent)
    @rule(which=PICKS)
    def finish(self, which):
        job = pick(self.sent, which)
        del self.sent[job]
        self.without_room.discard(job)
        self.scheduler.finish(job)

    @precondition(lambda self: self.queued)
    @rule(which=PICKS)
    def cancel_in_the_queue(self, which):
        self.scheduler.finish(self.queued.pop(which % len(self.queued)))

    @rule(where=REPLICAS, others=st.lists(DIGESTS, max_size=3), is_cordoned=st.booleans())
    def hear_from_a_replica(self, where, others, is_cordoned):
        work = {"other": total(RequestProgress(digest, 5) for digest in others)}
        work["gateway"] = total([RequestProgress("stale", 99)])
        self.reports[where[0]][where[1]] = report(limits=LIMITS, work=work, is_cordoned=is_cordoned)
        self.scheduler.observe(self.reports)

    @rule(where=REPLICAS)
    def lose_a_replica(self, where):
        self.reports[where[0]].pop(where[1], None)
        self.scheduler.observe(self.reports)

    @precondition(lambda self: self.replicas())
    @rule(which=PICKS)
    def suspect_or_clear_a_replica(self, which):
        replica = pick(self.replicas(), which)
        self.suspects ^= {replica}
        self.scheduler.set_suspect(replica, replica in self.suspects)

    @invariant()
    def no_queued_job_fits_a_replica(self):
        for replica in self.usable():
            assert not any(self.fits(j, replica) for j in self.queued if replica.pool in j.pools)

    @invariant()
    def no_queued_row_fits_what_is_left(self):
        pools = {pool for row, replica in self.rows.items() if not replica for pool in row.pools}
        assert not any(self.takes_a_row(each) for each in self.usable() if each.pool in pools)

    @invariant()
    def views_and_queue_count_each_job_once(self):
        for replica in self.replicas():
            work = self.work_on(replica)
            assert (replica.requests, replica.kv_tokens) == (work.requests, work.kv_tokens)
            assert replica.prefill_tokens == work.prefill_tokens
            assert replica.adapters == work.adapters.keys()
        assert ReplicaLoad.total(self.scheduler.queued().values()) == total(self.queued)
        assert len(self.queued) <= QUEUE_SIZE

    def teardown(self):
        self.reports = {p: {f"new-{p}": report(limits=LIMITS)} for p in POOLS}
        self.scheduler.observe(self.reports)
        while self.sent:
            self.finish(0)
        assert self.queued == []
        while self.rows:
            assert any(self.rows.values())
            self.finish_a_row([*map(bool, self.rows.values())].index(True))
        assert self.scheduler.background.queue._counters == {}
        self.views_and_queue_count_each_job_once()
        assert self.scheduler._queue._counters == self.scheduler._sent == {}

    def replicas(self):
        return [view for pool in self.scheduler.pools.values() for view in pool.replicas.values()]

    def usable(self):
        unsuspected = (each for each in self.replicas() if each not in self.suspects)
        return [each for each in unsuspected if not self.status(each).is_cordoned]

    def status(self, replica):
        return self.reports[replica.pool][replica.id].status

    def work_on(self, replica):
        own = total(job for job in self.sent if self.sent[job] is replica)
        return ReplicaLoad.total([own, self.status(replica).work.get("other", ReplicaLoad())])

    def has_room(self, job, replica):
        work = self.work_on(replica)
        has_slot = job.digest in (None, *work.adapters) or len(work.adapters) < LIMITS.slots
        return has_slot and work.requests < LIMITS.requests and work.kv_tokens < LIMITS.kv_tokens

    def fits(self, job, replica):
        waiting = sum(self.sent[each] is replica for each in self.without_room)
        return self.has_room(job, replica) or waiting < max_waiting(LIMITS)

    def takes_a_row(self, replica):
        num_requests = self.work_on(replica).requests + [*self.rows.values()].count(replica)
        is_awaited = any(replica.pool in each.pools for each in self.queued)
        return num_requests < background_depth(LIMITS) and not is_awaited

    def is_owed(self, job, replica):
        here = [each for each in self.sent if self.sent[each] is replica]
        tenants = {each.tenant for each in here}
        adapters = self.work_on(replica).adapters
        in_slots = {each.tenant for each in here if each.digest}
        needs_slot = job.digest not in (None, *adapters) and len(adapters) >= LIMITS.slots
        if len(tenants) >= LIMITS.requests or (needs_slot and len(in_slots) >= LIMITS.slots):
            return False
        waiting = sum(each.tenant == job.tenant for each in self.without_room.intersection(here))
        return waiting < max_waiting(LIMITS) / len(tenants | {job.tenant})


def lane(job):
    return job.tenant, job.digest, job.pools


def total(tasks):
    work = ReplicaLoad()
    for task in tasks:
        work.add(task)
    return work


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = repeatable(examples=60, steps=40)

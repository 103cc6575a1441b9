"""Two gateways' claims on one tenant's quota, with callers who leave at every await.

Redis is real. Each call to it waits at a gate on its way there, and at another on its way back.
"""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
import redis
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from lorafleet.errors import QuotaExceededError, UnavailableError
from lorafleet_cluster.gateway.access.cache import RedisMonitor
from lorafleet_cluster.gateway.access.rate_limits import LocalQuotas, RateLimiter
from lorafleet_cluster.gateway.inference.admission import Admission
from lorafleet_store.blobs.garbage_collection import BlobLeases
from lorafleet_store.tenants.rate_limits import CONCURRENCY_LEASE_S, RedisRateLimiter
from lorafleet_store.tenants.tenants import Tenant
from tests.stepping import ALL, PICKS, TURNS, SteppedLoop, pick, repeatable

pytestmark = pytest.mark.slow

QUOTA, SHARE, CLAIMS = 2, 1, "lorafleet:tenant:t:running"
LIMITED, UNLIMITED = Tenant(name="t", quotas={"concurrent_requests": QUOTA}), Tenant(name="t")
MODEL = SimpleNamespace(
    billed_as=("a", 0), base=SimpleNamespace(id="b"), content=SimpleNamespace(parts=["blob"])
)
GATEWAYS = st.sampled_from([0, 1])


class AdmissionMachine(RuleBasedStateMachine):
    def __init__(self, store, health):
        super().__init__()
        self.store, self.health, self.loop = store, health, SteppedLoop()
        self.store.delete(CLAIMS)
        self.tasks, self.settling = [], {}
        self.running = {}  # each request's ending -> its gateway, and whether it had a quota
        self.owed, self.billed, self.blob_leases = Counter(), Counter(), BlobLeases(None)
        self.limiters = [self.loop.run_until_complete(self.new_limiter()) for _ in range(2)]

    async def new_limiter(self):
        monitor = RedisMonitor(None, outage_s=3600)
        monitor.last_heard = time.monotonic()
        return RateLimiter(RedisRateLimiter(self), LocalQuotas(2), monitor, self.look_up)

    def register_script(self, source):
        async def call(keys, arguments):
            await self.loop.gate(redis.ConnectionError())
            if self.health == "down":
                raise redis.ConnectionError
            answer = self.store.eval(source, len(keys), *keys, *arguments)
            await self.loop.gate(redis.ConnectionError())
            return answer

        return call

    async def look_up(self, name):
        if not self.knows_the_tenant:
            await self.loop.gate(redis.ConnectionError())
        return self.tenant

    @initialize(tenant=st.sampled_from([LIMITED, UNLIMITED]), is_known=st.booleans())
    def start(self, tenant, is_known):
        self.tenant, self.knows_the_tenant = tenant, is_known

    @precondition(lambda self: self.tenant is UNLIMITED and self.running)
    @rule()
    def set_a_quota(self):
        self.tenant = LIMITED
        self.renew(gateway=0, turns=ALL)

    @rule(
        gateway=GATEWAYS,
        count=st.integers(1, 2),
        is_streamed=st.booleans(),
        is_quick=st.booleans(),
        turns=TURNS,
    )
    def request(self, gateway, count, is_streamed, is_quick, turns):
        async def generate(tenant):
            meter = SimpleNamespace(add=lambda account, counts: self.billed.update(counts))
            admission = Admission(self.limiters[gateway], meter, self.blob_leases)
            with suppress(QuotaExceededError, UnavailableError):
                async with admission.admit(tenant, MODEL, 3, is_streamed) as tab:
                    ending, fails = self.loop.create_future(), False
                    self.running[ending] = (gateway, tenant is LIMITED)
                    tab.count(3, 5)
                    try:
                        if fails := await ending:
                            raise UnavailableError("Its replica was lost.")
                    finally:
                        del self.running[ending]
                        if is_streamed or not fails:
                            self.owed.update(requests=1, prompt_tokens=3, output_tokens=5)

        self.tasks += [self.loop.create_task(generate(self.tenant)) for _ in range(count)]
        self.loop.turn(turns)
        if is_quick:
            self.loop.open_all()

    @precondition(lambda self: self.open_endings())
    @rule(which=PICKS, fails=st.booleans(), turns=TURNS)
    def end_a_request(self, which, fails, turns):
        pick(self.open_endings(), which).set_result(fails)
        self.loop.turn(turns)

    @precondition(lambda self: not all(task.done() for task in self.tasks))
    @rule(which=PICKS, turns=TURNS)
    def leave(self, which, turns):
        pick((task for task in self.tasks if not task.done()), which).cancel()
        self.loop.turn(turns)

    @rule(gateway=GATEWAYS, turns=TURNS)
    def renew(self, gateway, turns):
        if gateway not in self.settling or self.settling[gateway].done():
            self.settling[gateway] = self.loop.create_task(self.limiters[gateway].settle())
        self.loop.turn(turns)

    @precondition(lambda self: self.loop.gates)
    @rule(gates=st.lists(PICKS, min_size=1, max_size=3), fails=st.booleans(), turns=TURNS)
    def deliver(self, gates, fails, turns):
        for which in gates:
            if self.loop.gates:
                self.loop.open(pick(self.loop.gates, which), fails and self.health == "flaky")
                self.loop.turn(turns)

    @precondition(lambda self: len(self.loop.gates) > 1)
    @rule()
    def deliver_all_at_once(self):
        for gate in self.loop.gates:
            self.loop.open(gate)
        self.loop.turn()

    @invariant()
    def no_more_run_than_the_quota_allows(self):
        counts = Counter(gateway for gateway, is_limited in self.running.values() if is_limited)
        if self.health == "down":
            assert max(counts.values(), default=0) <= SHARE
        elif self.health == "flaky":  # each may have granted its share alone
            assert counts.total() <= QUOTA + 2 * SHARE
        else:
            assert counts.total() <= min(QUOTA, self.store.zcard(CLAIMS))

    def teardown(self):
        try:
            self.everything_returns_to_zero()
        finally:
            self.loop.close()

    def everything_returns_to_zero(self):
        self.loop.turn()
        while self.loop.gates or self.open_endings():
            for ending in self.open_endings():
                ending.set_result(False)
            self.loop.open_all()
        assert not asyncio.all_tasks(self.loop)
        tasks = [*self.tasks, *self.settling.values()]
        assert not any(task.exception() for task in tasks if not task.cancelled())
        assert not any([self.blob_leases._held, *(limiter._open for limiter in self.limiters)])
        assert self.billed == self.owed
        if self.store.exists(CLAIMS):  # one whose release was lost must lapse
            assert self.health == "flaky"
            assert 0 <= self.store.ttl(CLAIMS) <= CONCURRENCY_LEASE_S

    def open_endings(self):
        return [ending for ending in self.running if not ending.done()]


@pytest.mark.parametrize(("health", "examples"), [("up", 60), ("flaky", 25), ("down", 15)])
def test_claims(redis_url, health, examples):
    with redis.from_url(redis_url) as store:
        machine = partial(AdmissionMachine, store, health)
        run_state_machine_as_test(machine, settings=repeatable(examples, steps=30))
        store.flushall()

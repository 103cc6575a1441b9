import random
from collections import Counter

import pytest

from lorafleet_cluster.scheduling.fair_queue import OUTPUT_COST, FairQueue
from lorafleet_cluster.scheduling.view import max_waiting
from lorafleet_store.fleet.load import ReplicaLimits, ReplicaLoad
from tests.cluster.scheduling.gateway import Gateway, job, report

LONGEST_PROMPT, LONGEST_OUTPUT, PLACES = 40, 8, 6


class Contest:
    """One replica that gives each running request a token a step, behind some gateways."""

    def __init__(self, num_gateways=1, slots=PLACES):
        self.limits = ReplicaLimits(slots, PLACES, 100_000)
        self.gateways = {
            f"g{n}": Gateway({"r": report(limits=self.limits)}, f"g{n}")
            for n in range(num_gateways)
        }
        self.rng = random.Random(0)
        self.at_replica = {}  # jobs, oldest first, with their gateways and lengths
        self.service = Counter()

    def flood(self, tenant, count, weight=1, num_adapters=1, longest_prompt=LONGEST_PROMPT):
        for gateway in self.gateways.values():
            for _ in range(count):
                digest = f"{tenant}{self.rng.randrange(num_adapters)}"
                prompt_tokens = self.rng.randint(1, longest_prompt)
                gateway.submit(job(digest, prompt_tokens, tenant, weight=weight))

    def step(self):
        """Gives the number of requests that ran."""
        work = {name: ReplicaLoad() for name in self.gateways}
        for name, gateway in self.gateways.items():
            for each in gateway.sent:
                self.at_replica[each] = (name, self.rng.randint(1, LONGEST_OUTPUT))
                self.service[each.tenant] += each.prompt_tokens
            gateway.sent.clear()
        for each, (name, _) in self.at_replica.items():
            work[name].add(each)
        running = list(self.at_replica.items())[:PLACES]
        for each, (name, length) in running:
            self.gateways[name].advance(each, 1)
            self.service[each.tenant] += OUTPUT_COST
            if each.output_tokens == length:
                self.gateways[name].finish(each)
                del self.at_replica[each]
        for gateway in self.gateways.values():
            gateway.observe({"pool": {"r": report(limits=self.limits, work=work)}})
        return len(running)

    def run(self, num_steps):
        self.step()  # what was sent before the contest began does not count
        self.service.clear()
        for _ in range(num_steps):
            self.step()
        return self.service


def test_service_in_tokens_is_in_proportion_to_weights():
    contest = Contest()
    contest.flood("heavy", 900, weight=3)
    contest.flood("light", 900, longest_prompt=4)
    service = contest.run(400)
    assert service["heavy"] / service["light"] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("slots", [3, PLACES, 64])
def test_500_adapters_buy_no_more_than_one(slots):
    contest = Contest(slots=slots)
    contest.flood("many", 1000, num_adapters=500)
    contest.flood("one", 500)
    service = contest.run(200)
    assert 0.5 < service["many"] / service["one"] < 1.05


def test_idle_capacity_is_never_withheld():
    contest = Contest()
    contest.flood("slight", 300, weight=0.001)
    contest.flood("mighty", 10, weight=1000)
    assert {contest.step() for _ in range(150)} == {PLACES}


def test_a_job_that_fits_goes_past_one_that_needs_a_slot():
    limits = ReplicaLimits(1, 100, 100_000)
    gateway = Gateway({"r": report(limits=limits)})
    gateway.run(job("running", tenant="rich"))
    for number in range(max_waiting(limits) + 1):
        gateway.submit(job(f"cold{number}", tenant="poor"))
    assert gateway.queued()["pool"].requests == 1
    assert gateway.run(job("running", tenant="rich")) == "r"


def test_a_quiet_tenant_goes_ahead_of_a_flood():
    contest = Contest()
    contest.flood("flood", 500, num_adapters=50)
    contest.run(20)
    contest.flood("quiet", 1)
    assert contest.run(2 * LONGEST_OUTPUT)["quiet"]


def test_time_away_earns_no_credit():
    contest = Contest()
    contest.flood("early", 900)
    contest.run(300)
    contest.flood("late", 300)
    service = contest.run(200)
    assert service["late"] / service["early"] == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize("num_gateways", [1, 2, 4])
def test_the_gap_between_backlogged_tenants_is_bounded(num_gateways):
    """Over any interval it is at most 2 G (P + 2 O N) tokens, for each unit of the lesser weight.

    G is the number of gateways, P the longest prompt, O the longest output, and N the most
    requests that one gateway has in flight.
    """
    contest = Contest(num_gateways)
    in_flight = PLACES + max_waiting(contest.limits)
    bound = 2 * num_gateways * (LONGEST_PROMPT + OUTPUT_COST * LONGEST_OUTPUT * in_flight)
    contest.flood("single", 1200 // num_gateways)
    contest.flood("double", 1200 // num_gateways, weight=2)
    service, gaps = contest.run(0), []
    for _ in range(900):
        contest.step()
        gaps.append(service["single"] - service["double"] / 2)
    assert max(gaps) - min(gaps) <= bound
    assert service.total() / 4 > 3 * bound  # the gap that equal shares would have opened


def test_a_flood_does_not_keep_a_quiet_tenant_from_reaching_the_replica():
    limits = ReplicaLimits(8, 8, 100_000)
    gateway = Gateway({"r": report(limits=limits)})
    for tenant in ("first", "second", "third"):
        for _ in range(50):
            gateway.submit(job(tenant, tenant=tenant))
    gateway.submit(quiet := job("quiet", tenant="quiet"))
    assert quiet in gateway.sent
    assert len(gateway.sent) <= limits.requests + 3 * max_waiting(limits)


@pytest.mark.parametrize(("digest", "is_sent"), [("t0", True), (None, True), ("new", False)])
def test_with_a_tenant_in_each_slot_a_flood_still_gives_up_its_places(digest, is_sent):
    gateway = Gateway({"r": report(limits=ReplicaLimits(8, 64, 100_000))})
    for number in range(7):
        gateway.run(job(f"t{number}", tenant=f"t{number}"))
    for _ in range(100):
        gateway.submit(job("flood", tenant="flood"))
    gateway.submit(second := job(digest, tenant="t0"))
    assert (second in gateway.sent) == is_sent


def test_a_crowd_of_tenants_waits_in_the_gateway_for_whichever_replica_comes_free():
    limits = ReplicaLimits(8, 8, 100_000)
    gateway = Gateway({"r": report(limits=limits)})
    for number in range(100):
        gateway.submit(job(f"a{number}", tenant=f"t{number}"))
    assert len(gateway.sent) == limits.requests + max_waiting(limits)


def test_priority_orders_a_tenants_own_queue_and_takes_no_other_tenants_turn():
    def order(priorities):
        queue, served = FairQueue(), []
        for number, priority in enumerate(priorities):
            queue.push(job(f"a{number}", tenant="acme", priority=priority))
            queue.push(job(f"b{number}", tenant="other"))
        while request := queue.first(lambda *_: True):
            queue.start(request)
            served.append(request.digest)
        return served

    assert order([0, 0, 0]) == ["a0", "b0", "a1", "b1", "a2", "b2"]
    assert order([-1, -1, -9]) == ["a2", "b0", "a0", "b1", "a1", "b2"]
    assert order([5, 0, 5]) == ["a1", "b0", "a0", "b1", "a2", "b2"]

"""24 adapters over two replicas with four slots each, against PEFT."""

import asyncio
from dataclasses import dataclass

import pytest
import redis

import lorafleet
from tests import models
from tests.fleet import wait_until
from tests.scraping import Scrape

pytestmark = pytest.mark.slow

RANKS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 20, 24, 28, 31, 32, 33, 40, 48, 56, 63, 64]
NUM_TOKENS = 24


@dataclass
class Case:
    model: str
    prompt: list
    expected: models.Answer

    def is_met_by(self, answer):
        logprobs = [token.logprob for token in answer.logprobs]
        return answer.token_ids == self.expected.token_ids and (
            logprobs == pytest.approx(self.expected.logprobs, abs=1e-3)
        )


@pytest.fixture(scope="module")
def cases(fleet, base, tmp_path_factory):
    def case(name, folder, seed):
        prompt = models.random_prompt(seed, length=5 + 7 * seed % 200)
        return Case(name, prompt, models.greedy(models.load_peft(base, folder), prompt, NUM_TOKENS))

    cases = []
    with fleet.client() as client:
        for index, rank in enumerate(RANKS):
            folder = models.make_adapter(base, tmp_path_factory.mktemp("rank"), index, rank)
            client.model(f"rank-{rank}").push(folder)
            cases.append(case(f"rank-{rank}", folder, index))
            if index % 4 == 0:
                cases.append(case("tiny", None, 100 + index))
    return cases


def ask(client, case, model=None):
    return client.model(model or case.model).complete(
        case.prompt, max_tokens=NUM_TOKENS, temperature=0, logprobs=0, ignore_eos=True
    )


@pytest.fixture(scope="module")
def rounds(fleet, cases):
    """Every case at once, twice."""

    async def run():
        async with fleet.client(lorafleet.AsyncClient) as client:
            return [await asyncio.gather(*(ask(client, case) for case in cases)) for _ in range(2)]

    answers = asyncio.run(run())
    fleet.wait_until_idle()
    return answers


def test_every_answer_is_pefts(cases, rounds):
    for answers in rounds:
        assert [c.model for c, a in zip(cases, answers, strict=True) if not c.is_met_by(a)] == []


def test_the_check_fails_when_the_base_model_answers(client, cases):
    for case in cases:
        assert case.is_met_by(ask(client, case, "tiny")) == (case.model == "tiny")


def test_adapters_shared_batches_within_the_slots(fleet, rounds):
    for replica in fleet.replicas():
        assert 2 <= replica.counters["max_adapters_in_batch"] <= 4


def test_adapters_were_evicted_from_every_tier_and_loaded_again(fleet, rounds):
    first, second = ([a.served for a in answers if a.served.digest] for answers in rounds)
    assert {served.tier for served in first} == {"store"}
    assert sum(served.tier != "slot" for served in second) >= len(RANKS) - 8
    assert fleet.total("slot_loads") > len(RANKS)
    for tier in ("slot", "host", "disk"):
        assert fleet.total(f"{tier}_evictions") > 0


@pytest.mark.parametrize("tier", ["slot", "host", "disk"])
def test_the_metrics_show_those_loads_and_evictions(http, rounds, tier):
    scrape = Scrape(http.get("/metrics").text)
    assert scrape.total("replica_loads_total", tier=tier) >= len(RANKS)
    assert scrape.total("replica_evictions_total", tier=tier) > 0
    assert scrape.total("replica_adapters", tier="slot") > 0


def test_a_repeated_call_goes_to_a_holder(client, cases, rounds):
    homes = set()
    for case in cases:
        if case.model != "tiny":
            first, again = ask(client, case).served, ask(client, case).served
            assert (again.replica, again.tier) == (first.replica, "slot")
            homes.add(first.replica)
    assert len(homes) == 2


def placement_in_redis(fleet):
    placement = {}
    with redis.Redis.from_url(fleet.redis_url, decode_responses=True) as store:
        for key in store.keys("lorafleet:placement:*"):
            assert store.ttl(key) > 0
            tiers = store.hgetall(key)
            del tiers["status"]
            placement[key.rpartition(":")[2]] = tiers
    return placement


def test_redis_agrees_with_the_replicas(fleet, client, cases, rounds):
    def agrees_with_their_disks():
        folders = [each for each in (fleet.data_dir / "cache").iterdir() if each.name.isdigit()]
        on_disk = sorted(sorted(entry.name for entry in folder.iterdir()) for folder in folders)
        return sorted(map(sorted, placement_in_redis(fleet).values())) == on_disk

    def settle(served):
        wait_until(lambda: placement_in_redis(fleet)[served.replica].get(served.digest) == "slot")
        wait_until(agrees_with_their_disks)
        return placement_in_redis(fleet)

    # Each reply says where the replica really found the adapter. Going back from the most
    # recently used one leads down through the tiers.
    adapters = [case for case in cases if case.model != "tiny"]
    for case in adapters[::-1]:
        placement = settle(ask(client, case).served)
    tiers_met = set()
    for case in adapters:
        served = ask(client, case).served
        assert served.tier == placement[served.replica].get(served.digest, "store")
        tiers_met.add(served.tier)
        placement = settle(served)
        assert all(list(tiers.values()).count("slot") <= 4 for tiers in placement.values())
    assert tiers_met >= {"slot", "host", "store"}

"""Routing, fairness, warming and scaling."""

import asyncio
import itertools
from collections import Counter
from contextlib import asynccontextmanager

import pytest

import lorafleet
from tests import models
from tests.end_to_end.two_gateways.calling import (
    PLACES,
    SLOTS,
    connections,
    holders,
    replicas,
    until,
)
from tests.fleet import wait_until

pytestmark = pytest.mark.slow

LENGTH = 200  # tokens, and so steps, in each of a flood's requests
HOT = [f"hot-{number}" for number in range(2 * SLOTS)]
PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def push(fleet, base, tmp_path_factory):
    seeds = itertools.count()

    def push(name, to="steady", key=None):
        folder = models.make_adapter(base, tmp_path_factory.mktemp("adapter"), next(seeds))
        with fleet.client(api_key=key or fleet.key) as client:
            return client.model(name).push(folder, base=to)

    for name in HOT:
        push(name)
    return push


@pytest.fixture(scope="module")
def other_key(fleet, push):
    with fleet.client() as client:
        client.tenant("other").create()
        key = client.tenant("other").create_key().secret
    push("theirs", key=key)
    return key


async def complete(http, model, length=1):
    body = {"model": model, "prompt": PROMPT, "max_tokens": length, "temperature": 0}
    reply = await http.post("/v1/completions", json=body | {"ignore_eos": True, "explain": True})
    assert reply.status_code == 200, reply.text
    assert reply.json()["usage"]["completion_tokens"] == length
    return reply.json()["served"]["route"]


@asynccontextmanager
async def flood(fleet, names, num_clients, key=None, length=LENGTH):
    """Clients that each ask again as soon as they are answered. Gives the answers' routes."""

    async def keep_asking(name):
        for _ in range(1000):
            routes.append(await complete(http, name, length))

    routes = []
    async with connections(fleet, key) as http, asyncio.TaskGroup() as group:
        names = itertools.islice(itertools.cycle(names), num_clients)
        clients = [group.create_task(keep_asking(name)) for name in names]
        yield routes
        for client in clients:
            client.cancel()


@asynccontextmanager
async def endless_streams(fleet, name):
    """Gives a call that opens one more, and the number of tokens from each replica."""

    async def read(parts):
        async for part in parts:
            tokens[part.served.replica] += len(part.token_ids)

    async def open_on_another_replica():
        for _ in range(100):
            parts = client.model(name).stream_complete(PROMPT, ignore_eos=True)
            if (replica := (await anext(parts)).served.replica) not in tokens:
                tokens[replica] = 0
                return readers.append(group.create_task(read(parts)))
            await parts.aclose()
        return pytest.fail("Every stream went to the same replica.")

    tokens, readers = Counter(), []
    async with fleet.client(lorafleet.AsyncClient) as client, asyncio.TaskGroup() as group:
        yield open_on_another_replica, tokens
        for reader in readers:
            reader.cancel()


async def test_100_calls_to_a_cold_adapter_load_it_at_most_once_on_each_replica(fleet, push):
    version = push("cold")
    before = {replica.id: replica.counters for replica in replicas(fleet)}
    async with connections(fleet) as http:
        routes = await asyncio.gather(*(complete(http, "cold", 8) for _ in range(100)))
    fleet.wait_until_idle()

    assert len({route["gateway"] for route in routes}) == 2
    assert holders(fleet, version) == {route["replica"] for route in routes}
    for replica in replicas(fleet):
        for counter in ("disk_loads", "host_loads", "slot_loads"):
            loads = replica.counters[counter] - before[replica.id][counter]
            assert loads == (replica.id in holders(fleet, version))


async def test_a_cold_adapter_and_a_quiet_tenant_get_through_a_flood(fleet, push, other_key):
    """In order of arrival, each would wait for 12 rounds of the flood's requests."""

    def steps_so_far():
        return {replica.id: replica.counters["steps"] for replica in replicas(fleet)}

    async def steps_to_serve(name, key):
        async with connections(fleet, key) as http:
            before = await asyncio.to_thread(steps_so_far)
            replica = (await complete(http, name))["replica"]
            return (await asyncio.to_thread(steps_so_far))[replica] - before[replica]

    push("forgotten")
    async with flood(fleet, HOT, num_clients=12 * 2 * PLACES) as routes:
        await until(lambda: len(routes) > 4 * PLACES)
        steps = [await steps_to_serve("forgotten", None), await steps_to_serve("theirs", other_key)]
    fleet.wait_until_idle()
    assert max(steps) <= 6 * LENGTH
    assert max(route["queued_seconds"] for route in routes) > 0


async def test_tenants_share_a_full_fleet_by_weight(fleet, client, other_key):
    assert client.tenant("other").update(weight=3).weight == 3
    async with (
        flood(fleet, HOT[:1], 8 * PLACES, length=50) as ours,
        flood(fleet, ["theirs"], 8 * PLACES, other_key, length=50) as theirs,
    ):
        await until(lambda: len(ours) + len(theirs) > 100)
        start = Counter(ours=len(ours), theirs=len(theirs))
        await until(lambda: len(ours) + len(theirs) > 700)
        served = Counter(ours=len(ours), theirs=len(theirs)) - start
    fleet.wait_until_idle()
    assert 2 < served["theirs"] / served["ours"] < 4.5


def test_a_request_can_ask_why_it_went_where_it_did(fleet, client, push, other_key):
    push("curious")
    first, again = (
        client.model("curious").complete(PROMPT, max_tokens=1, explain=True) for _ in "12"
    )
    chosen, other = again.served.route.offers
    assert chosen.replica == again.served.replica == first.served.replica
    assert again.served.route.deciding_term == "load"
    assert chosen.terms["load"] == 0 < other.terms["load"]
    assert chosen.cost == pytest.approx(sum(chosen.terms.values()))
    assert client.model("curious").complete(PROMPT, max_tokens=1).served.route is None
    shown = fleet.cli("chat", "curious", "Hi", "--max-tokens", 1, "--explain")
    assert chosen.replica in shown.stderr.splitlines()[2]
    with fleet.client(api_key=other_key) as tenant:
        served = tenant.model("theirs").complete(PROMPT, max_tokens=1, explain=True).served
    assert (served.route.replica, served.route.offers) == (served.replica, [])


def test_warming_takes_no_slot(fleet, client, push):
    version = push("soon")
    (replica,) = client.model("soon").warm()
    served = client.model("soon").complete(PROMPT, max_tokens=1).served
    assert (served.replica, served.tier) == (replica, "host")
    assert "No other replica" in fleet.cli("warm", "soon", "--copies", 3).stdout
    assert len(holders(fleet, version)) == 2


def test_kept_copies_follow_a_name_until_it_is_deleted(fleet, client, push):
    push("vip")
    assert fleet.cli("keep-warm", "vip", "--copies", 2).returncode == 0
    version = push("vip")
    wait_until(lambda: len(holders(fleet, version)) == 2)
    wait_until(lambda: client.status().kept == [lorafleet.KeptAdapter("default", "vip", 2, 2)])
    assert "2 of 2" in fleet.cli("status").stdout
    client.model("vip").delete()
    assert client.status().kept == []


def test_a_cordoned_replica_finishes_its_requests_and_gets_no_more(fleet, client, push):
    parts = client.model(HOT[0]).stream_complete(PROMPT, max_tokens=2000, ignore_eos=True)
    home = next(parts).served.replica
    client.cordon(home)
    assert f"{home} (cordoned)" in fleet.cli("status").stdout
    assert client.model(HOT[0]).complete(PROMPT, max_tokens=1).served.replica != home
    assert list(parts)[-1].usage.output_tokens == 2000
    client.cordon(home, undo=True)
    assert home in client.model(HOT[0]).warm(copies=2)


def test_controls_refuse_with_the_cause(fleet, client, other_key):
    for control, error, cause in [
        (lambda: client.cordon("nobody"), lorafleet.NotFoundError, "no replica 'nobody'"),
        (lambda: client.model("nothing").warm(), lorafleet.NotFoundError, "no adapter"),
        (lambda: client.model("theirs").warm(), lorafleet.NotFoundError, "no adapter"),
        (lambda: client.model("steady").warm(), lorafleet.InvalidRequestError, "base model"),
        (lambda: client.model(HOT[0]).warm(0), lorafleet.InvalidRequestError, "at least one"),
        (lambda: client.keep_warm(HOT[0], 0), lorafleet.NotFoundError, "not kept"),
        (lambda: client.keep_warm(HOT[0], 1, "a:b"), lorafleet.InvalidRequestError, "tenant's"),
        (lambda: client.tenant("nobody").update(weight=2), lorafleet.NotFoundError, "no tenant"),
        (lambda: client.tenant("other").update(weight=0), lorafleet.InvalidRequestError, "0.01"),
    ]:
        with pytest.raises(error, match=cause):
            control()
    with fleet.client(api_key=other_key) as other:
        for control in (other.cordon, other.keep_warm, lambda name: other.tenant(name).update()):
            with pytest.raises(lorafleet.PermissionDeniedError):
                control("other")


async def test_a_pool_grows_sleeps_and_wakes_with_no_failed_request(fleet, client, push):
    version = push("popular", to="elastic")

    def size():
        return len(replicas(fleet, "elastic"))

    async with flood(fleet, ["popular"], num_clients=1) as trickle:
        await until(lambda: trickle)
        assert size() == 1
    async with endless_streams(fleet, "elastic") as (open_on_another_replica, tokens):
        async with flood(fleet, ["popular"], num_clients=24) as routes:
            await until(lambda: len({route["replica"] for route in routes}) == 2)
            assert size() == 2
            for _ in range(2):  # now, since the pool may shrink once the flood has gone
                await open_on_another_replica()
        await until(lambda: size() == 1)
        at_the_shrink = tokens.copy()
        await until(lambda: all(tokens[each] > at_the_shrink[each] + 1500 for each in tokens))
    await until(lambda: size() == 0)
    assert "A request starts one" in fleet.cli("status").stdout

    served = client.model("popular").complete(PROMPT, max_tokens=1).served
    assert served.tier == "host"  # the new replica had fetched the pool's hottest adapter
    assert holders(fleet, version, "elastic") == {served.replica}

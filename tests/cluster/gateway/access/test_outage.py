"""A gateway whose Redis is cut off, by a proxy that either hangs up or says nothing."""

import asyncio
from contextlib import AsyncExitStack, suppress

import pytest

from lorafleet.errors import QuotaExceededError, UnavailableError
from lorafleet_cluster.gateway.access import cache
from lorafleet_store import database
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.names import FullName
from lorafleet_store.tenants.api_keys import ApiKeys, Grant
from tests.catalog import ACTOR, add_tenant, add_version
from tests.cluster.gateway.scripted import running_gateway, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_polls")]


class Link:
    def __init__(self, redis_url):
        self.path = redis_url.removeprefix("unix://")
        self.state = "up"

    async def serve(self, reader, writer):
        from_redis, to_redis = await asyncio.open_unix_connection(self.path)
        await asyncio.gather(self.carry(reader, to_redis), self.carry(from_redis, writer))

    async def carry(self, reader, writer):
        with suppress(ConnectionError):
            while (data := await reader.read(1 << 16)) and self.state != "down":
                await until(lambda: self.state != "silent")
                writer.write(data)
        writer.close()


@pytest.fixture
async def gateway(store, redis_url, tmp_path, monkeypatch):
    """One of two, which knows the key and the adapter of the tenant `t`."""
    monitors = []

    def remembered(*args):
        monitors.append(cache.RedisMonitor(*args))
        return monitors[0]

    monkeypatch.setattr("lorafleet_cluster.gateway.app.RedisMonitor", remembered)
    link = Link(redis_url)
    async with AsyncExitStack() as stack:
        stack.callback((await asyncio.start_unix_server(link.serve, tmp_path / "s")).close)
        linked = await stack.enter_async_context(await database.connect(f"unix://{tmp_path}/s"))
        running = running_gateway(linked, tmp_path, gateway={"replicas": 2})
        gateway = await stack.enter_async_context(running)
        stack.callback(setattr, link, "state", "up")
        gateway.link, gateway.monitor = link, monitors[0]
        await add_tenant(store, "t", quotas={"concurrent_requests": 4})
        await add_version(store, "a", "first")
        await add_version(store, "unused", "other")
        gateway.tenant = await stack.enter_async_context(await with_a_new_key(gateway, store))
        await caught_up(gateway)
        await answer(gateway.tenant)
        yield gateway


async def with_a_new_key(gateway, store, name="key"):
    grant = Grant(id=name, tenant="t", scopes={"infer", "manage"})
    return gateway.client(await ApiKeys(store).create(grant, ACTOR))


async def answer(client, name="a"):
    return await client.model(name).complete("Hi", max_tokens=3)


async def caught_up(gateway):
    """With all changes so far, by the end of a second poll."""
    for _ in range(2):
        heard = gateway.monitor.last_heard
        await until(lambda heard=heard: gateway.monitor.last_heard > heard)


def cut_off(gateway, state, for_s):
    gateway.link.state = state
    gateway.monitor.last_heard -= for_s
    gateway.parts.services.inference._pipeline.auth.invalidate()  # as it does each second


@pytest.mark.parametrize(("state", "for_s"), [("down", 0), ("silent", 200)])
async def test_what_is_known_keeps_working_and_is_billed_later(gateway, monkeypatch, state, for_s):
    monkeypatch.setattr(cache, "MAX_MISSED_POLLS", 15)
    await caught_up(gateway)
    cut_off(gateway, state, for_s)
    assert (await answer(gateway.tenant)).model == "a@1"
    async with gateway.http() as http:
        assert (await http.get("/readyz")).is_success
    gateway.link.state = "up"
    await caught_up(gateway)
    assert await gateway.bill() == {"requests": 2, "prompt_tokens": 4, "output_tokens": 6}


async def test_an_outage_shows_in_the_metrics(gateway):
    assert (await gateway.scrape_after(0)).total("redis_up") == 1
    cut_off(gateway, "down", 0)
    await until(lambda: gateway.monitor.is_down)
    assert (await gateway.scrape_after(0)).total("redis_up") == 0


async def test_all_else_fails_clearly_and_in_the_end_everything(gateway):
    cut_off(gateway, "down", 0)
    for call in (answer(gateway.tenant, "unused"), gateway.tenant.model("a").delete()):
        with pytest.raises(UnavailableError, match="cannot reach Redis"):
            await call
    cut_off(gateway, "down", 301)
    with pytest.raises(UnavailableError, match="cannot reach Redis"):
        await answer(gateway.tenant)
    async with gateway.http() as http:
        assert "Redis" in (await http.get("/readyz")).text
    gateway.link.state = "up"
    await caught_up(gateway)
    assert (await answer(gateway.tenant, "unused")).model == "unused@1"


async def test_an_outage_undoes_no_change_made_through_another_gateway(gateway, store):
    async with await with_a_new_key(gateway, store, "leaked") as leaked:
        await caught_up(gateway)
        await answer(leaked, "unused")
        await ApiKeys(store).revoke("t", "leaked", ACTOR)
        await Versions(store).delete_adapter("t", "unused", ACTOR)
        await add_version(store, "a", "second")
        await caught_up(gateway)
        cut_off(gateway, "down", 10)
        for call in (answer(leaked), answer(gateway.tenant, "unused")):
            with pytest.raises(UnavailableError):
                await call
    assert (await answer(gateway.tenant)).model == "a@2"


async def test_a_version_is_looked_up_again_only_if_it_has_gone(gateway, store, monkeypatch):
    for digest in ("second", "third"):
        await add_version(store, "a", digest)
    await caught_up(gateway)
    for name in ("a@1", "a@02", "unused@1"):
        await answer(gateway.tenant, name)
    resolve, looked_up = Catalog.resolve, set()

    def noted(catalog, tenant, reference):
        looked_up.add(str(reference))
        return resolve(catalog, tenant, reference)

    await Versions(store).delete(FullName("t", "a", 2), ACTOR)
    await Versions(store).delete_adapter("t", "unused", ACTOR)
    await caught_up(gateway)
    monkeypatch.setattr(Catalog, "resolve", noted)
    await add_version(store, "a", "fourth")
    await caught_up(gateway)
    assert looked_up == {"a"}

    cut_off(gateway, "down", 10)
    assert (await answer(gateway.tenant, "a@1")).model == "a@1"
    for name in ("a@02", "unused@1"):
        with pytest.raises(UnavailableError):
            await answer(gateway.tenant, name)


async def test_a_gateway_grants_its_share_of_concurrent_requests(gateway):
    cut_off(gateway, "down", 10)
    gateway.replicas.go.clear()
    tasks = [asyncio.create_task(answer(gateway.tenant)) for _ in range(5)]
    await until(lambda: sum(task.done() for task in tasks) >= 3)
    gateway.replicas.go.set()
    await asyncio.wait(tasks)
    refusals = [task.exception() for task in tasks if task.exception()]
    assert [(type(e), e.quota) for e in refusals] == [
        (QuotaExceededError, "concurrent_requests")
    ] * 3
    await answer(gateway.tenant)

import asyncio
import time

import pytest
import redis

from lorafleet_cluster.gateway.access.cache import FallbackCache
from lorafleet_store.audit import AuditLog
from lorafleet_store.tenants.tenants import Tenants
from tests.catalog import ACTOR, add_tenant


class Settings:
    """The tenants as a gateway knows them, from a Redis that can go."""

    def __init__(self, store, monitor):
        self._tenants, self._is_down = Tenants(store), False
        self.cache = FallbackCache(monitor, self._look_up, lambda name, _: (name, name))

    async def in_an_outage(self, name):
        self._is_down = True
        return await self.cache.get(name)

    async def _look_up(self, name):
        if self._is_down:
            raise redis.ConnectionError
        return await self._tenants.get(name)


@pytest.fixture
async def settings(store, monitor):
    await add_tenant(store, "t")
    return Settings(store, monitor)


async def suspend(store):
    await Tenants(store).update("t", lambda t: t.model_copy(update={"state": "suspended"}), ACTOR)


async def test_what_is_served_before_the_first_poll_is_known(settings):
    tenant = await settings.cache.get("t")
    assert await settings.in_an_outage("t") == tenant


async def test_a_change_before_the_first_poll_is_heard_of(settings, store, monitor):
    await settings.cache.get("t")
    await suspend(store)
    await monitor._poll()
    assert (await settings.in_an_outage("t")).state == "suspended"


async def test_what_is_served_as_a_long_outage_ends_is_known(settings, store, monitor):
    await monitor.begin()
    monitor.last_heard = time.monotonic() - 301
    await settings.cache.get("t")
    await suspend(store)
    await monitor._poll()
    assert (await settings.in_an_outage("t")).state == "suspended"


async def test_a_slower_beginning_skips_no_change(settings, store, monitor, monkeypatch):
    go, end = asyncio.Event(), AuditLog.end

    async def delayed(log):
        monkeypatch.setattr(AuditLog, "end", end)
        await go.wait()
        return await end(log)

    monkeypatch.setattr(AuditLog, "end", delayed)
    slower = asyncio.create_task(monitor.begin())
    await asyncio.sleep(0)
    await settings.cache.get("t")
    heard = monitor.last_heard
    await suspend(store)
    go.set()
    await slower
    assert monitor.last_heard == heard
    await monitor._poll()
    assert (await settings.in_an_outage("t")).state == "suspended"


async def test_a_beginning_ends_the_silence_before_it(monitor):
    monitor._mark_down()
    await monitor.begin()
    assert (monitor.is_down, monitor.is_stale) == (False, False)

import time

import pytest
import redis

from adapter_store.tenants import Tenants
from cluster.gateway.lookup.known import Known
from tests.catalog import ACTOR, add_tenant


class Settings:
    """The tenants as a gateway knows them, from a Redis that can go."""

    def __init__(self, store, contact):
        self._tenants, self._is_down = Tenants(store), False
        self.known = Known(contact, self._look_up, lambda name, _: (name, name))

    async def in_an_outage(self, name):
        self._is_down = True
        return await self.known.get(name)

    async def _look_up(self, name):
        if self._is_down:
            raise redis.ConnectionError
        return await self._tenants.get(name)


@pytest.fixture
async def settings(store, contact):
    await add_tenant(store, "t")
    return Settings(store, contact)


async def test_what_is_served_before_the_first_beat_is_known(settings):
    tenant = await settings.known.get("t")
    assert await settings.in_an_outage("t") == tenant


async def test_a_change_before_the_first_beat_is_heard_of(settings, store, contact):
    await settings.known.get("t")
    await Tenants(store).update("t", lambda t: t.model_copy(update={"state": "suspended"}), ACTOR)
    await contact._hear()
    assert (await settings.in_an_outage("t")).state == "suspended"


async def test_what_is_served_as_a_long_outage_ends_is_known(settings, store, contact):
    await contact.begin()
    contact.last_heard = time.monotonic() - 301
    tenant = await settings.known.get("t")
    await add_tenant(store, "news")  # so that the beat does not wait
    await contact._hear()
    assert await settings.in_an_outage("t") == tenant

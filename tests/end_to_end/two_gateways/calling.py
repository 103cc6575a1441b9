"""Calls and watches the fleet that these tests share."""

import asyncio

import httpx

from tests.fleet import wait_until

SLOTS, PLACES = 2, 8  # of each steady replica


def replicas(fleet, pool="steady"):
    with fleet.client() as client:
        return next(each.replicas for each in client.status().pools if each.name == pool)


def holders(fleet, version, pool="steady"):
    return {r.id for r in replicas(fleet, pool) if version.digest in [a.digest for a in r.adapters]}


def connections(fleet, key=None):
    """Each call has a connection of its own, so the two gateways share the calls."""
    return httpx.AsyncClient(
        base_url=fleet.url,
        headers={"authorization": f"Bearer {key or fleet.key}"},
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        timeout=300,
        trust_env=False,
    )


async def until(condition, seconds=200):
    return await asyncio.to_thread(wait_until, condition, seconds)

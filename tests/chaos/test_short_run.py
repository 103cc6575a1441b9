"""One of each fault, with suspensions, quotas and a restore, on a real fleet."""

import json

import pytest

from lorafleet_store.catalog.reads import adapter_key
from lorafleet_store.database import redis_key
from tests.chaos.audit import audit_stopped
from tests.chaos.checker import check, summary
from tests.chaos.run import SHORT, prepared
from tests.chaos.tenants import KEPT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


async def test_nothing_is_lost_and_the_checker_would_have_noticed(tmp_path):
    async with prepared(tmp_path, seed=1) as run:
        async with run.serving():
            for kind in SHORT:
                await run.round(kind)
            await run.delete_and_audit()
            await run.crash()
        await run.restore(keep_the_store=False)
        print(summary(run.history))
        assert check(run.history) == []

        tenant = KEPT[0]
        with run.fleet.redis.client() as store:
            assert store.delete(adapter_key(tenant, "last"))
            hour, _ = store.zrange(redis_key("tenant", tenant, "usage"), 0, 0)[0].split()
            row = json.dumps(["tiny", "steady", 1, "prompt_tokens"])
            store.hincrby(redis_key("tenant", tenant, "usage", hour), row, 1)
        run.history.add(await audit_stopped(run.fleet, run.tenants))
        rules = {finding.partition(":")[0] for finding in check(run.history)}
        assert rules == {"lost_writes", "overbilling"}

"""A chaos run: rounds of load, each with a fault in it and an audit after it."""

import asyncio
import random
from contextlib import asynccontextmanager, suppress
from time import monotonic

from lorafleet import UnavailableError
from tests import models
from tests.chaos.audit import audit, read_store
from tests.chaos.faults import Faults
from tests.chaos.fleet import SIZE, ChaosFleet, running_redis
from tests.chaos.history import History
from tests.chaos.references import make_cases
from tests.chaos.workload import KEPT, Workload
from tests.fleet import wait_until

NUM_ADAPTERS = 3
# In an order in which each process starts anew while later faults go on.
SHORT = ("freeze_replica", "kill_gateway", "restart_redis", "freeze_redis", "kill_replica")
LONG = (*SHORT, "pause_replica", "kill_gateway_without_redis", "kill_replica_without_redis")


@asynccontextmanager
async def prepared(folder, seed):
    """Its history is saved in the folder, however it ends."""
    with running_redis(folder / "redis") as server:
        run = Run(folder, seed, server)
        try:
            yield run
        finally:
            run.history.save(folder / "history.jsonl")


class Run:
    def __init__(self, folder, seed, server):
        self.history = History()
        self._rng = random.Random(seed)
        self._base = models.make_base(folder / "base", seed)
        self._adapters = [
            models.make_adapter(self._base, folder / f"adapter-{n}", seed + n)
            for n in range(NUM_ADAPTERS)
        ]
        self.fleet = ChaosFleet(folder / "fleet", self._base, server)

    @asynccontextmanager
    async def serving(self):
        with self.fleet.started():
            cases = make_cases(self._base, self._adapters, self._rng, self.history)  # as it starts
            self.fleet.wait_until_ready()
            self._workload = Workload(self.fleet, self.history, cases, self._adapters, self._rng)
            self._faults = Faults(self.fleet, self.history, self._workload, self._rng)
            await self._workload.set_up()
            yield

    async def round(self, kind, calm_s=0):
        """`calm_s` is how long the load runs before the fault, and after it."""
        await asyncio.to_thread(wait_until, lambda: self._is_ready_for(kind), 300)
        async with self._workload.running():
            await asyncio.sleep(calm_s)
            await getattr(self._faults, kind)()
            await asyncio.sleep(calm_s)
        self.history.add(await audit(self.fleet))

    async def delete_and_audit(self):
        """Only what nobody refers to can go, so this shows that no reference has leaked."""
        stored = {(tenant, name) for tenant, name, *_ in self.history.audits[-1].versions}
        for tenant, name in sorted(stored):
            if tenant not in KEPT:
                await self._workload.write(tenant, name, "delete")
        deleted = {(w.tenant, w.digest) for w in self.history.writes if w.tenant not in KEPT}
        self.history.add(await audit(self.fleet, [pair for pair in deleted if all(pair)]))

    async def crash(self):
        """Leaves only Redis running."""
        async with self._workload.running(KEPT):
            fault = await self._faults.kill_everything()
        fault.ended = monotonic()
        self.fleet.redis.start()
        self.history.add(await read_store(self.fleet, {}))

    async def restart(self):
        with self.fleet.serving():
            async with self._workload.running(KEPT):
                await asyncio.sleep(10)
            self.history.add(await audit(self.fleet))

    def _is_ready_for(self, kind):
        """One that was struck must first be replaced, if the fault needs two of them."""
        if len(self.fleet.listening_gateways()) < SIZE:
            return False
        with suppress(UnavailableError):
            gone = {f.victim for f in self.history.faults if f.kind != "pause_replica"}
            replicas = {replica.id for replica in self.fleet.replicas()} - gone
            return len(replicas) >= (SIZE if "replica" in kind else 1)

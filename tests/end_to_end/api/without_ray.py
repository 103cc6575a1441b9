"""A whole fleet in one process, with direct calls in place of Ray's.

The gateway, intake and the replicas are the product's own classes, on real sockets and a real
Redis. Whatever crosses between them is pickled, as it is on Ray. It takes the flags that `Fleet`
gives to `lorafleet serve`.
"""

import argparse
import asyncio
import inspect
import os
import pickle
from contextlib import aclosing
from contextvars import Context, ContextVar
from pathlib import Path

from ray.exceptions import RayTaskError

from lorafleet_cluster.config import load_config
from lorafleet_cluster.gateway.deployment import Gateway
from lorafleet_cluster.local.data_folder import DataFolder
from lorafleet_cluster.ray_compat import PoolHandle
from lorafleet_cluster.serve.spec import FleetSpec, resolve_admin_key
from lorafleet_deployments.intake.deployment import Intake
from lorafleet_deployments.replica.deployment import Replica
from lorafleet_deployments.runtime import identity

REPLICA_ID = ContextVar("replica_id")


class Handle:
    """As much of Serve's `DeploymentHandle` as the gateway uses."""

    def __init__(self, replicas, method_name=None):
        self.replicas, self._method_name = replicas, method_name

    def options(self, method_name=None, **_):
        return Handle(self.replicas, method_name)

    def __getattr__(self, method_name):
        return Handle(self.replicas, method_name)

    def remote(self, *args, **kwargs):
        replica = self.replicas.get(kwargs.get("target")) or next(iter(self.replicas.values()))
        method, (args, kwargs) = getattr(replica, self._method_name), copied((args, kwargs))
        if inspect.isasyncgenfunction(method):
            return Stream(method(*args, **kwargs))
        return asyncio.create_task(result_of(method(*args, **kwargs)), context=Context())


class Stream:
    """A streaming call. It runs in a task of its own, and does not wait for its reader."""

    def __init__(self, items):
        self._queue = asyncio.Queue()
        self._task = asyncio.create_task(result_of(self._send(items)), context=Context())
        self._task.add_done_callback(self._queue.put_nowait)
        self.cancel = self._task.cancel

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (item := await self._queue.get()) is not self._task:
            return item
        await self._task
        raise StopAsyncIteration

    async def _send(self, items):
        async with aclosing(items):
            async for item in items:
                self._queue.put_nowait(copied(item))


def copied(value):
    return pickle.loads(pickle.dumps(value))


async def result_of(call):
    try:
        return copied(await call)
    except Exception as error:
        raise RayTaskError("call", "Traceback", copied(error)).as_instanceof_cause() from None


async def start(kind, names, *args):
    """Start a deployment's replicas, whose `__init__` is async, and return its handle."""
    replicas = {name: kind.__new__(kind) for name in names}
    for name, replica in replicas.items():
        REPLICA_ID.set(name)
        await replica.__init__(*args)
    return Handle(replicas)


async def serve(spec):
    config, storage, tokens, pools = spec.config, spec.storage, spec.hub_tokens, {}
    for base in config.bases:
        for pool in base.pools:
            names = [f"{pool.name}-{number}" for number in range(pool.replicas)]
            pools[pool.name] = await start(Replica, names, base, pool, storage, tokens[base.id])
    sources = [(base, tokens[base.id]) for base in config.bases]
    intake = await start(Intake, ["intake"], storage, sources)
    arguments = (config, storage, spec.admin_key_hash, intake, pools, False)
    (gateway,) = (await start(Gateway, ["gateway"], *arguments)).replicas.values()
    print("Ready.", flush=True)
    while True:
        await gateway.check_health()
        await asyncio.sleep(1)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("--config", type=Path)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--grpc-port", type=int)
    parser.add_argument("--http-port", type=int)
    flags = vars(parser.parse_args())
    del flags["command"]
    config = load_config(flags.pop("config"), None, {}, flags)

    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    identity.cluster_id, identity.replica_id = lambda: "cluster", REPLICA_ID.get
    PoolHandle.replicas = lambda pool: list(pool._handle.replicas)
    folder = DataFolder(config)
    with folder.locked(), folder.opened() as (_, storage):
        key, _ = resolve_admin_key(folder.path, config.grpc_port)
        asyncio.run(serve(FleetSpec.of(config, storage, key)))


if __name__ == "__main__":
    main()

"""Deploys a fleet on a Ray cluster that is already running, and leaves it there."""

import asyncio
import logging
import os
from collections.abc import Callable
from pathlib import Path

from adapter_store import database
from adapter_store.keys import FIRST_KEY, Keys, hash_key
from adapter_store.names import DEFAULT_TENANT
from cluster import admin_key, preflight
from cluster.config import FleetConfig
from cluster.telemetry import NO_TELEMETRY
from deployments.settings import Storage
from lorafleet.errors import ConfigurationError, UnavailableError

DEFAULT_CACHE_DIR = Path("/var/tmp/lorafleet")


def run(config: FleetConfig, ray_address: str, say: Callable[[str], None]) -> None:
    if not (config.redis_url and config.blob_store):
        raise ConfigurationError(
            "With --ray-address, every node must reach the fleet's data. Set `redis_url` (or "
            "LORAFLEET_REDIS_URL) and `blob_store` in the file given to --config."
        )
    if ray_address == "local":  # Ray would start a cluster, with none of our precautions
        raise ConfigurationError("For a fleet on this machine, leave out --ray-address.")
    cache_dir = config.cache_dir or DEFAULT_CACHE_DIR
    if not cache_dir.is_absolute():
        raise ConfigurationError("`cache_dir` is on each node, so give it as an absolute path.")
    storage = Storage(config.redis_url, config.blob_store, config.blob_options, cache_dir)
    key, key_hint = admin_key.choose(config.data_dir.expanduser(), config.grpc_port)
    asyncio.run(_check(config, storage, hash_key(key), say))

    os.environ.update(NO_TELEMETRY)
    import ray  # only now, since it reads some of those on import

    from cluster.deploy import deploy

    try:
        ray.init(ray_address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise UnavailableError(
            f"Cannot reach Ray at {ray_address}. Run this on one of its nodes. {error}"
        ) from error
    try:
        say(f"Deploying on {ray_address}")
        deploy(config, storage, hash_key(key), say)
    finally:
        ray.shutdown()
    say(
        f"Ready. The fleet stays on the cluster, with its gateways on {config.gateway.host}.\n"
        f"  gRPC  port {config.grpc_port}\n"
        f"  HTTP  port {config.http_port}\n"
        f"  key   {key_hint}"
    )


async def _check(
    config: FleetConfig, storage: Storage, key_hash: str, say: Callable[[str], None]
) -> None:
    async with await database.connect(storage.redis_url) as store:
        if not (await store.info("persistence")).get("aof_enabled"):
            say("Redis has no append-only file, so a crash may lose pushes. Set `appendonly yes`.")
        await preflight.check_custody(store, storage, say)
        current = await Keys(store).hash_of(DEFAULT_TENANT, FIRST_KEY)
        if not admin_key.configured() and current not in (None, key_hash):
            raise ConfigurationError(
                "This fleet already has an admin key, which deploying would replace. Set "
                "LORAFLEET_ADMIN_KEY to it, or to a new one."
            )
        if missing := await preflight.check(config, store, say) - set(config.retired_bases):
            raise ConfigurationError(
                "Nothing was changed. To stop serving the adapters above, add "
                f"`retired_bases: [{', '.join(sorted(missing))}]` to the configuration."
            )

"""Starts a local fleet, keeps it serving, and stops all of it."""

import asyncio
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType

import psutil

from adapter_store import database
from adapter_store.catalog import Catalog
from adapter_store.records import Base
from adapter_store.tenants import hash_key
from cluster.config import FleetConfig
from cluster.local import data_dir
from cluster.local.ray_cluster import running_ray, silence_ray
from cluster.local.redis_server import find_redis, running_redis
from deployments.pinning import download
from deployments.settings import Storage
from lorafleet.errors import ConfigurationError
from lorafleet.local import key_file

HOST = "127.0.0.1"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(config: FleetConfig, say: Callable[[str], None]) -> None:
    """Returns after Ctrl-C."""
    redis_program = find_redis()
    _require_free_port(config.grpc_port, "--grpc-port")
    _require_free_port(config.http_port, "--http-port")
    config = _share_cores(config)
    folder = config.data_dir.expanduser().resolve()

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.enter_context(data_dir.locked(folder))
        key, key_hint = _admin_key(folder, config.grpc_port)
        _download_bases(config, redis_program, folder)

        _stop_on_signals()
        scratch, storage = stack.enter_context(_open_storage(redis_program, folder))
        say(f"Starting {_describe(config)}, with data in {folder}")
        silence_ray(scratch)
        from cluster.deploy import deploy  # imports Ray, so only now

        pools = [pool for base in config.bases for pool in base.pools]
        stack.enter_context(running_ray(scratch, sum(p.replicas * (p.cpus or 1) for p in pools)))
        _stop_on_signals()  # Ray has put in a handler of its own
        deploy(config, storage, HOST, hash_key(key))
        say(
            f"Ready. Ctrl-C stops the fleet.\n"
            f"  gRPC  {HOST}:{config.grpc_port}\n"
            f"  HTTP  http://{HOST}:{config.http_port}/v1\n"
            f"  key   {key_hint}"
        )
        while True:
            signal.pause()


def _stop_on_signals() -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        for each in STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    for each in STOP_SIGNALS:
        if (each, signal.getsignal(each)) != (signal.SIGHUP, signal.SIG_IGN):  # as under nohup
            signal.signal(each, stop)


def _require_free_port(port: int, flag: str) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise ConfigurationError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Stop what is using "
            f"it, or choose another {flag}."
        ) from None


def _share_cores(config: FleetConfig) -> FleetConfig:
    """An engine's threads wait for each other, so replicas that share a core all crawl."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    share = max(1, cores // sum(pool.replicas for base in config.bases for pool in base.pools))
    settings = config.model_dump(exclude_unset=True)
    for base in settings["bases"]:
        base["pools"] = [{"cpus": share} | pool for pool in base["pools"]]
    return FleetConfig.model_validate(settings)


def _admin_key(folder: Path, grpc_port: int) -> tuple[str, str]:
    """The key, and where its owner finds it."""
    if key := data_dir.configured_key():
        key_file(grpc_port).unlink(missing_ok=True)  # an earlier fleet's
        return key, "LORAFLEET_ADMIN_KEY"
    key = data_dir.kept_key(folder)
    data_dir.write_secret(key_file(grpc_port), key)
    return key, str(key_file(grpc_port))


@contextmanager
def _open_storage(redis_program: str, folder: Path) -> Iterator[tuple[Path, Storage]]:
    """Gives a scratch folder too."""
    # Under /tmp whatever TMPDIR says, since a socket's path may be only about 100 bytes long.
    with (
        tempfile.TemporaryDirectory(prefix="lf-", dir="/tmp") as scratch,
        running_redis(redis_program, folder / "redis", Path(scratch, "redis.sock")) as url,
    ):
        yield Path(scratch), Storage(url, str(folder / "blobs"), folder / "cache")


def _download_bases(config: FleetConfig, redis_program: str, folder: Path) -> None:
    """Replicas would do it, but here the user sees the progress."""

    async def read_pins(redis_url: str) -> list[Base | None]:
        async with await database.connect(redis_url) as store:
            return [await Catalog(store).base(source.id) for source in config.bases]

    with _open_storage(redis_program, folder) as (_, storage):
        pins = asyncio.run(read_pins(storage.redis_url))
    # A download's threads cannot be interrupted. Nothing else is running, so Ctrl-C may just kill.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for source, pinned in zip(config.bases, pins, strict=True):
        download(source, pinned)


def _describe(config: FleetConfig) -> str:
    counts = {base.id: sum(pool.replicas for pool in base.pools) for base in config.bases}
    return " and ".join(f"{n} replica{'s' * (n != 1)} of {base}" for base, n in counts.items())

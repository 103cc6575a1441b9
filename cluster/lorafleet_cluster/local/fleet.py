"""Starts a local fleet, keeps it serving, and stops all of it."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from lorafleet._endpoint import DEFAULT_ADDRESS
from lorafleet_cluster import admin_key, preflight
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.local import machine, signals
from lorafleet_cluster.local.data_folder import DataFolder
from lorafleet_cluster.local.ray_cluster import running_ray, silence_ray
from lorafleet_cluster.plan import Plan
from lorafleet_deployments.pinning import download
from lorafleet_deployments.settings import Storage
from lorafleet_store.catalog import Catalog
from lorafleet_store.database import migrate
from lorafleet_store.records import Base


def run(config: FleetConfig, say: Callable[[str], None]) -> None:
    """Returns once a signal has drained it, and raises if Ray or Redis dies."""
    machine.require_one_node(config)
    machine.require_free_ports(config)
    if config.tls:
        config.tls.check()
    config = machine.share_cores(config)
    folder, stop = DataFolder(config), signals.StopSignals()

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.enter_context(folder.locked())
        _check_and_download(config, folder, say)
        key, key_hint = admin_key.choose(folder.path, config.grpc_port)

        say(f"Starting {_describe(config)}, with data in {folder.path}")
        stop.listen()
        scratch, storage = stack.enter_context(folder.opened())
        home = silence_ray(scratch)
        from lorafleet_cluster.deploy import deploy  # these import Ray, so only now
        from lorafleet_cluster.local.draining import stop_gateways

        num_cpus = sum(pool.max_replicas * pool.num_cpus for pool in config.pools)
        resources, processes = stack.enter_context(running_ray(scratch, home, num_cpus))
        stop.listen()  # Ray has put in a handler of its own
        stack.callback(signals.ignore)
        machine.require_devices(config, resources)
        try:  # gateways may have work before the last pool has started
            deploy(Plan.of(config, storage, key), say, is_local=True)
            say(f"Ready. Ctrl-C stops the fleet.\n{_addresses(config)}\n  key   {key_hint}")
            processes.watch()
        finally:
            has_failed, stop.is_stopping = not stop.is_stopping, True
            say = partial(_say_if_heard, say)
            if not has_failed:
                say(_draining(config, stop.num_ctrl_c))
            stop_gateways(config.gateway, processes, lambda: has_failed or stop.num_ctrl_c > 1, say)


def _check_and_download(
    config: FleetConfig, folder: DataFolder, say: Callable[[str], None]
) -> None:
    """Replicas would download their bases themselves, but here the user sees the progress."""

    async def check_and_read_pins(storage: Storage) -> list[Base | None]:
        async with await preflight.connect(storage.redis_url) as store:
            if not config.redis_url:  # so no earlier release can be using it
                await migrate(store)
            await preflight.check_durability(store, say)
            await preflight.check_custody(store, storage, say)
            await preflight.check(config, store, say)
            return [await Catalog(store).base(source.id) for source in config.bases]

    with folder.opened() as (_, storage):
        pins = asyncio.run(check_and_read_pins(storage))
    # A download's threads cannot be interrupted. Nothing else is running, so Ctrl-C may just kill.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for source, pinned in zip(config.bases, pins, strict=True):
        download(source, pinned, source.read_token())


def _say_if_heard(say: Callable[[str], None], text: str) -> None:
    with suppress(OSError):  # the terminal has hung up, or Ctrl-C has ended the pipe's reader
        say(text)


def _draining(config: FleetConfig, num_ctrl_c: int) -> str:
    hurry = "Press Ctrl-C again" if num_ctrl_c else "Press Ctrl-C twice"
    return (
        f"Stopping once open requests and pushes have finished, within {config.gateway.drain_s} s. "
        f"{hurry} to stop at once."
    )


def _addresses(config: FleetConfig) -> str:
    host = config.gateway.host
    address = f"{host}:{config.grpc_port}"
    needed = ["LORAFLEET_ADDRESS"] * (address != DEFAULT_ADDRESS)
    needed += ["LORAFLEET_TLS"] * bool(config.tls)
    hint = f"  (clients set {' and '.join(needed)})" if needed else ""
    url = f"{'https' if config.tls else 'http'}://{host}:{config.http_port}"
    return f"  gRPC  {address}{hint}\n  HTTP  {url}/v1\n  web   {url}/console"


def _describe(config: FleetConfig) -> str:
    counts = {base.id: sum(pool.replicas for pool in base.pools) for base in config.bases}
    return " and ".join(f"{n} replica{'s' * (n != 1)} of {base}" for base, n in counts.items())

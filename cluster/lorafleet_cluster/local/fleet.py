"""Runs `lorafleet serve` on one machine: checks the machine, starts the fleet and stops it."""

import asyncio
import errno
import os
import signal
import socket
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

from lorafleet._endpoint import DEFAULT_ADDRESS
from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.local import processes as signals
from lorafleet_cluster.local.data_folder import DataFolder
from lorafleet_cluster.local.ray_cluster import isolate_ray, running_ray
from lorafleet_cluster.serve import preflight, spec
from lorafleet_cluster.serve.spec import FleetSpec
from lorafleet_deployments.config import Storage
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.pinning import download_base
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import migrate
from lorafleet_store.records import Base

# Starts a local fleet, keeps it serving, and stops all of it.


def run(config: FleetConfig, say: Callable[[str], None]) -> None:
    """Returns once a signal has drained it, and raises if Ray or Redis dies."""
    require_one_node(config)
    require_free_ports(config)
    if config.tls:
        config.tls.check()
    config = share_cores(config)
    folder, stop = DataFolder(config), signals.StopSignals()

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.enter_context(folder.locked())
        _check_and_download(config, folder, say)
        key, key_hint = spec.resolve_admin_key(folder.path, config.grpc_port)

        say(f"Starting {_describe(config)}, with data in {folder.path}")
        stop.listen()
        scratch, storage = stack.enter_context(folder.opened())
        home = isolate_ray(scratch)
        from lorafleet_cluster.local.shutdown import stop_gateways
        from lorafleet_cluster.serve.app import deploy  # these import Ray, so only now

        num_cpus = sum(pool.max_replicas * pool.num_cpus for pool in config.pools)
        resources, processes = stack.enter_context(running_ray(scratch, home, num_cpus))
        stop.listen()  # Ray has put in a handler of its own
        stack.callback(signals.ignore_stop_signals)
        require_devices(config, resources)
        try:  # gateways may have work before the last pool has started
            deploy(FleetSpec.of(config, storage, key), say, is_local=True)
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
            await preflight.check_blob_ownership(store, storage, say)
            await preflight.check_catalog(config, store, say)
            return [await Catalog(store).base(source.id) for source in config.bases]

    with folder.opened() as (_, storage):
        pins = asyncio.run(check_and_read_pins(storage))
    # A download's threads cannot be interrupted. Nothing else is running, so Ctrl-C may just kill.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for source, pinned in zip(config.bases, pins, strict=True):
        download_base(source, pinned, source.read_token())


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


# What a local fleet takes of this machine: ports, cores and devices.


CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")  # a container's


def require_one_node(config: FleetConfig) -> None:
    """Ray would wait for ever for a node with the labels."""
    labels = [config.gateway.node_labels, config.intake.node_labels]
    if any([*labels, *(pool.node_labels for pool in config.pools)]):
        raise ConfigurationError("`node_labels` needs a cluster of nodes. Use --ray-address.")


def require_free_ports(config: FleetConfig) -> None:
    host = config.gateway.host
    ports = {config.grpc_port: "--grpc-port", config.http_port: "--http-port"}
    if config.metrics_port:
        ports[config.metrics_port] = "metrics_port"
    for port, flag in ports.items():
        try:
            socket.create_server((host, port)).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                advice = f"It is in use. Stop what is using it, or choose another {flag}."
            elif error.errno == errno.EACCES:
                advice = f"This user may not. Choose a {flag} above 1023."
            else:
                advice = (
                    "Give --host or `gateway.host` an IPv4 address of this machine, or 0.0.0.0."
                )
            raise ConfigurationError(f"Cannot listen on {host}:{port}. {advice}") from None


def share_cores(config: FleetConfig) -> FleetConfig:
    """An engine's threads wait for each other, so replicas that share a core all crawl."""
    share = max(1, _cores() // sum(pool.max_replicas for pool in config.pools))
    bases = []
    for base in config.bases:
        pools = tuple(pool.model_copy(update={"cpus": pool.cpus or share}) for pool in base.pools)
        bases.append(base.model_copy(update={"pools": pools}))
    return config.model_copy(update={"bases": tuple(bases)})


def require_devices(config: FleetConfig, present: Mapping[str, float]) -> None:
    """Ray would wait for ever for devices that are not there."""
    needed: Counter[str] = Counter()
    for pool in config.pools:
        if resource := HARDWARE[pool.hardware].resource:
            needed[resource] += pool.replicas * pool.tensor_parallel
    for resource, count in needed.items():
        if count > (found := present.get(resource, 0)):
            remedy = "Lower `replicas` or `tensor_parallel`" if found else "Check the driver"
            raise ConfigurationError(
                f"The pools need {count} of the device {resource}, and this machine has "
                f"{found:.0f}. {remedy}, or choose other `hardware`."
            )


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = [allowed, psutil.cpu_count(logical=False)]
    with suppress(OSError, ValueError):  # "max" is no limit
        quota, period = map(int, CPU_LIMIT.read_text().split())
        counts.append(max(quota // period, 1))
    return min(filter(None, counts), default=1)

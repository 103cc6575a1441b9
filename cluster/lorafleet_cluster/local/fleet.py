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
from lorafleet_cluster.local.data_folder import DataFolder
from lorafleet_cluster.local.processes import StopSignals, ignore_stop_signals
from lorafleet_cluster.local.ray_cluster import isolate_ray, running_ray
from lorafleet_cluster.serve import preflight
from lorafleet_cluster.serve.spec import FleetSpec, resolve_admin_key
from lorafleet_deployments.config import Storage
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.pinning import download_base
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import migrate
from lorafleet_store.records import Base

CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")  # a container's


def run(config: FleetConfig, echo: Callable[[str], None]) -> None:
    """Serve until a signal has drained the fleet. Raises if Ray or Redis dies."""
    require_one_node(config)
    require_free_ports(config)
    if config.tls:
        config.tls.check()
    config = share_cores(config)
    folder, stop = DataFolder(config), StopSignals()

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.enter_context(folder.locked())
        _check_and_download(config, folder, echo)
        key, key_hint = resolve_admin_key(folder.path, config.grpc_port)

        echo(f"Starting {_describe_replicas(config)}, with data in {folder.path}")
        stop.install()
        scratch, storage = stack.enter_context(folder.opened())
        home = isolate_ray(scratch)
        # These import Ray, which must come after `isolate_ray`.
        from lorafleet_cluster.local.shutdown import stop_gateways
        from lorafleet_cluster.serve.app import deploy

        num_cpus = sum(pool.max_replicas * pool.num_cpus for pool in config.pools)
        resources, processes = stack.enter_context(running_ray(scratch, home, num_cpus))
        stop.install()  # again, since Ray has installed its own handler
        stack.callback(ignore_stop_signals)
        require_devices(config, resources)
        try:  # gateways may have work before the last pool has started
            deploy(FleetSpec.of(config, storage, key), echo, is_local=True)
            echo(
                f"Ready. Ctrl-C stops the fleet.\n{_describe_addresses(config)}\n  key   {key_hint}"
            )
            processes.watch()
        finally:
            has_failed, stop.is_stopping = not stop.is_stopping, True
            echo = partial(_echo_if_possible, echo)
            if not has_failed:
                echo(_stopping_message(config, stop.num_ctrl_c))
            stop_gateways(
                config.gateway, processes, lambda: has_failed or stop.num_ctrl_c > 1, echo
            )


def _check_and_download(
    config: FleetConfig, folder: DataFolder, echo: Callable[[str], None]
) -> None:
    """Migrate the data, run the preflight checks and download the base models.

    Replicas would download their bases themselves, but here the user sees the progress.
    """

    async def check_and_read_pins(storage: Storage) -> list[Base | None]:
        async with await preflight.connect(storage.redis_url) as store:
            if not config.redis_url:  # it is private, so no earlier release can be using it
                await migrate(store)
            await preflight.check_durability(store, echo)
            await preflight.check_blob_ownership(store, storage, echo)
            await preflight.check_catalog(config, store, echo)
            return [await Catalog(store).base(source.id) for source in config.bases]

    with folder.opened() as (_, storage):
        pins = asyncio.run(check_and_read_pins(storage))
    # A download's threads cannot be interrupted. Nothing else is running, so Ctrl-C may just kill.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for source, pinned in zip(config.bases, pins, strict=True):
        download_base(source, pinned, source.read_token())


def require_one_node(config: FleetConfig) -> None:
    """Reject `node_labels`. Ray would wait for ever for a node that has them."""
    labels = [config.gateway.node_labels, config.intake.node_labels]
    if any([*labels, *(pool.node_labels for pool in config.pools)]):
        raise ConfigurationError("`node_labels` needs a cluster of nodes. Use --ray-address.")


def require_free_ports(config: FleetConfig) -> None:
    """Reject a host or port that the gateway could not listen on."""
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


def require_devices(config: FleetConfig, present: Mapping[str, float]) -> None:
    """Reject pools that need more devices than are `present`. Ray would wait for ever."""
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


def share_cores(config: FleetConfig) -> FleetConfig:
    """Divide the machine's cores among the replicas of pools that do not set `cpus`.

    An engine's threads wait for each other, so replicas that share a core all crawl.
    """
    share = max(1, _usable_cores() // sum(pool.max_replicas for pool in config.pools))
    bases = []
    for base in config.bases:
        pools = tuple(pool.model_copy(update={"cpus": pool.cpus or share}) for pool in base.pools)
        bases.append(base.model_copy(update={"pools": pools}))
    return config.model_copy(update={"bases": tuple(bases)})


def _usable_cores() -> int:
    """Return the physical cores that this process's affinity and cgroup allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = [allowed, psutil.cpu_count(logical=False)]
    with suppress(OSError, ValueError):  # "max" is no limit
        quota, period = map(int, CPU_LIMIT.read_text().split())
        counts.append(max(quota // period, 1))
    return min(filter(None, counts), default=1)


def _echo_if_possible(echo: Callable[[str], None], text: str) -> None:
    with suppress(OSError):  # the terminal has hung up, or Ctrl-C has ended the pipe's reader
        echo(text)


def _stopping_message(config: FleetConfig, num_ctrl_c: int) -> str:
    hurry = "Press Ctrl-C again" if num_ctrl_c else "Press Ctrl-C twice"
    return (
        f"Stopping once open requests and pushes have finished, within {config.gateway.drain_s} s. "
        f"{hurry} to stop at once."
    )


def _describe_addresses(config: FleetConfig) -> str:
    host = config.gateway.host
    address = f"{host}:{config.grpc_port}"
    needed = ["LORAFLEET_ADDRESS"] * (address != DEFAULT_ADDRESS)
    needed += ["LORAFLEET_TLS"] * bool(config.tls)
    hint = f"  (clients set {' and '.join(needed)})" if needed else ""
    url = f"{'https' if config.tls else 'http'}://{host}:{config.http_port}"
    return f"  gRPC  {address}{hint}\n  HTTP  {url}/v1\n  web   {url}/console"


def _describe_replicas(config: FleetConfig) -> str:
    counts = {base.id: sum(pool.replicas for pool in base.pools) for base in config.bases}
    return " and ".join(f"{n} replica{'s' * (n != 1)} of {base}" for base, n in counts.items())

"""What a local fleet takes of this machine: ports, cores and devices."""

import errno
import os
import socket
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import FleetConfig
from lorafleet_deployments.hardware import HARDWARE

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

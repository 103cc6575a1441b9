"""The `lorafleet` command, but its gateways send each request to the least loaded replica."""

from unittest import mock

from lorafleet.cli import main
from lorafleet_cluster.local import ray_cluster
from lorafleet_cluster.local.ray_cluster import bind_to_loopback


def set_up_worker() -> None:
    bind_to_loopback()
    from lorafleet_cluster.simulator.clock import Clock
    from lorafleet_cluster.simulator.routers import LeastLoaded, SimulatedGateway

    mock.patch(
        "lorafleet_cluster.gateway.routing.dispatcher.GatewayScheduler",
        lambda name, pools, send: LeastLoaded(SimulatedGateway(name, pools, send, Clock())),
    ).start()


if __name__ == "__main__":
    ray_cluster.WORKER_SETUP = "benchmarks.least_loaded.set_up_worker"
    main()

"""The `lorafleet` command, but its gateways send each request to the least loaded replica."""

import os
from pathlib import Path
from unittest import mock

from lorafleet.cli import main
from lorafleet_cluster.local import ray_cluster
from lorafleet_cluster.local.ray_cluster import bind_to_loopback


def set_up_worker() -> None:
    bind_to_loopback()
    from lorafleet_cluster.simulator.clock import Clock
    from lorafleet_cluster.simulator.routers import LeastLoaded, SimulatedGateway

    class Router(LeastLoaded):
        def has_room(self, *_: object) -> bool:
            return True  # it has no queue to fill

    mock.patch(
        "lorafleet_cluster.gateway.routing.dispatcher.GatewayScheduler",
        lambda name, pools, send: Router(SimulatedGateway(name, pools, send, Clock())),
    ).start()


if __name__ == "__main__":
    # Workers must import this module, and they do not look in the working directory.
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    ray_cluster.WORKER_SETUP = "benchmarks.least_loaded.set_up_worker"
    main()

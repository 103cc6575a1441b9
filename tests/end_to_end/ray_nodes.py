"""Programs for test_cluster.py. Each is a process of its own, since Ray reads its settings once.

`start SCRATCH` runs a cluster of several nodes until its input closes.
`probe ADDRESS POOLS` places each pool's replicas as the fleet would, and says what they can see.
"""

import json
import os
import sys
from pathlib import Path

from lorafleet_cluster.local.ray_cluster import WORKER_SETUP, isolate_ray

COMMON = {"node_ip_address": "127.0.0.1", "include_log_monitor": False}
NODES = {
    "head": {"num_cpus": 0, "include_dashboard": False, "dashboard_host": "127.0.0.1"},
    "gpu-1": {"num_cpus": 16, "num_gpus": 1},
    "gpu-4": {"num_cpus": 18, "num_gpus": 4},
    "gaudi": {"num_cpus": 16, "resources": {"HPU": 4}},
}


def start(scratch):
    before = dict(os.environ)
    isolate_ray(Path(scratch))
    os.environ["RAY_TMPDIR"] = scratch
    clients_env = dict(os.environ.items() - before.items())
    os.environ["__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"] = WORKER_SETUP
    from ray.cluster_utils import Cluster

    from lorafleet_cluster.local.ray_node import lean_nodes

    cluster = Cluster()
    with lean_nodes():  # the chart's test has Ray's own launcher and dashboard
        for name, options in NODES.items():
            cluster.add_node(labels={"name": name}, **COMMON, **options)
    print(json.dumps({"address": cluster.address, "env": clients_env}), flush=True)
    sys.stdin.read()
    cluster.shutdown()


def probe(address, pools):
    import ray
    from ray import serve

    from lorafleet_cluster.serve.app import replica_options
    from lorafleet_deployments.config import Pool

    class Probe:
        def __call__(self):
            return {
                "node": ray.get_runtime_context().get_node_labels()["name"],
                "cuda": os.environ.get("CUDA_VISIBLE_DEVICES"),
                "hpu": os.environ.get("HABANA_VISIBLE_MODULES"),
                "start_method": os.environ.get("VLLM_WORKER_MULTIPROC_METHOD"),
            }

    def target(pool):
        options = {"num_replicas": pool.replicas, "ray_actor_options": replica_options(pool)}
        return serve.RunTarget(serve.deployment(**options)(Probe).bind(), pool.name, None)

    ray.init(address, log_to_driver=False)
    serve.start(proxy_location="Disabled")
    targets = [target(Pool(**pool)) for pool in json.loads(pools)]
    handles = zip(targets, serve.run_many(targets), strict=True)
    print(json.dumps({t.name: handle.broadcast("__call__").results() for t, handle in handles}))
    for each in targets:
        serve.delete(each.name)


if __name__ == "__main__":
    {"start": start, "probe": probe}[sys.argv[1]](*sys.argv[2:])

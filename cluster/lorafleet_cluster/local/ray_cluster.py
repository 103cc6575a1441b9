"""A private Ray cluster that listens only on loopback and reports no usage."""

import logging
import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grpc.aio._server import Server

from lorafleet_cluster.environment import LOG_ROTATION, NO_TELEMETRY, SAFE_PATH
from lorafleet_cluster.local.processes import ProcessTree, shielding_children

WORKER_SETUP = "lorafleet_cluster.local.ray_cluster.bind_to_loopback"
LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by dialling 8.8.8.8
    "RAY_SERVE_DEFAULT_HTTP_HOST": "127.0.0.1",
    "no_grpc_proxy": "127.0.0.1,localhost",  # or Ray talks to itself through http_proxy
    "RAY_worker_niceness": "0",  # at Ray's 15, other programs starve a replica until it seems hung
    # At their defaults of 0.1 s, these two loops take cores from the engines.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    # Only a dashboard would read these records.
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    # Timers for other nodes, Ray's autoscaler and the object store. Most tick ten times a second.
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "60000",
    "RAY_report_worker_backlog_interval_ms": "60000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_object_manager_timer_freq_ms": "5000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    # Workers that start ahead of time lack our runtime environment, so none would ever be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # in workers, where they would garble the log
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Ray warning about its own calls
}


def isolate_ray(scratch: Path) -> Path:
    """Set this process's environment for a private cluster, and return the user's real home.

    Call this before Ray is imported, since Ray reads some of the variables at import.
    """
    # Ray probes the clouds' metadata addresses unless ~/ray_bootstrap_config.yaml exists, and no
    # variable stops it. So its own processes get a home that has one.
    users_home, home = Path.home(), scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    token = scratch / "ray-token"
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(
        NO_TELEMETRY | LOG_ROTATION | LOCAL_ENVIRONMENT,
        HOME=str(home),
        PYTHONUSERBASE=site.getuserbase(),
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN_PATH=str(token),
    )
    return users_home


@contextmanager
def running_ray(
    scratch: Path, users_home: Path, num_cpus: int
) -> Iterator[tuple[dict[str, float], ProcessTree]]:
    """Run a one-node cluster, and yield the resources that Ray found and its processes."""
    import ray

    from lorafleet_cluster.local.ray_node import kill_local_cluster, lean_nodes
    from lorafleet_cluster.ray_compat import IsolatedJobConfig

    os.environ.update(SAFE_PATH)
    processes = ProcessTree()
    try:
        with shielding_children(), lean_nodes():
            ray.init(
                address="local",
                _node_ip_address="127.0.0.1",
                _temp_dir=str(scratch / "ray"),
                include_dashboard=False,
                dashboard_host="127.0.0.1",
                num_cpus=num_cpus,
                object_store_memory=80 << 20,  # we pass nothing through it
                logging_level=logging.ERROR,
                job_config=IsolatedJobConfig(),
                runtime_env={
                    "env_vars": {"HOME": str(users_home)},  # for workers' caches and credentials
                    "worker_process_setup_hook": WORKER_SETUP,
                },
            )
        processes.find_critical()
        yield ray.cluster_resources(), processes
    finally:
        with processes.killing_all():  # agents and workers are slow to notice that Ray has gone
            kill_local_cluster()


def bind_to_loopback() -> None:
    """Make gRPC servers bind to loopback. This runs first in each of a local fleet's workers.

    Serve opens a port on every interface in each replica, and has no setting for it.
    """
    bind = Server.add_insecure_port

    def bind_locally(self: Server, address: str) -> int:
        return int(bind(self, address.replace("[::]:", "127.0.0.1:")))

    Server.add_insecure_port = bind_locally  # type: ignore[method-assign]

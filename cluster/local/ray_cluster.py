"""A private Ray cluster that listens on loopback and tells nobody about itself."""

import logging
import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",  # Ray reports the opt-out itself
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by dialling 8.8.8.8
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a stray call after shutdown starts another cluster
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_SERVE_DEFAULT_HTTP_HOST": "127.0.0.1",
    # At their defaults of 0.1 s, these two loops take a tenth of a core from the engines.
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    "no_grpc_proxy": "127.0.0.1,localhost",  # or Ray talks to itself through http_proxy
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",  # in workers, where they would garble the log
    "PYTHONWARNINGS": "ignore:This API is deprecated",  # Ray warning about its own calls
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


def silence_ray(scratch: Path) -> None:
    """Call this before Ray is imported, since Ray reads some of these on import."""
    # Ray probes the clouds' metadata addresses unless ~/ray_bootstrap_config.yaml exists, and no
    # variable stops it. So it gets a home of its own, and the caches stay where they were.
    home = scratch / "home"
    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    token = scratch / "ray-token"
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    for name, default in [("XDG_CACHE_HOME", ".cache"), ("XDG_DATA_HOME", ".local/share")]:
        os.environ[name] = os.environ.get(name) or str(Path.home() / default)
    os.environ["PYTHONUSERBASE"] = site.getuserbase()
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(QUIET, HOME=str(home), RAY_AUTH_MODE="token", RAY_AUTH_TOKEN_PATH=str(token))


@contextmanager
def running_ray(scratch: Path, num_cpus: int) -> Iterator[None]:
    import ray
    from ray import serve

    logging.disable(logging.INFO)  # Serve resets its own logger's level at each call
    earlier = set(psutil.Process().children(recursive=True))
    try:
        ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            _temp_dir=str(scratch / "ray"),
            include_dashboard=False,
            dashboard_host="127.0.0.1",
            num_cpus=num_cpus,
            object_store_memory=80 << 20,  # we pass nothing through it
            logging_level=logging.ERROR,
            runtime_env={"worker_process_setup_hook": "cluster.local.loopback.bind_to_loopback"},
        )
        serve.start(proxy_location="Disabled", logging_config={"log_level": "ERROR"})
        yield
    finally:
        started = set(psutil.Process().children(recursive=True)) - earlier
        ray.shutdown()
        _end(started)


def _end(processes: set[psutil.Process]) -> None:
    """Ray's agents and workers notice only after some seconds that their cluster has gone."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(list(processes), timeout=5)

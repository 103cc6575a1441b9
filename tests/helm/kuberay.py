"""Does KubeRay's part for a rendered RayService, with a `ray start` on loopback for each pod."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import yaml

from lorafleet_cluster.local.ray_cluster import WORKER_SETUP, isolate_ray
from lorafleet_cluster.local.redis_server import find_redis
from tests.fleet import Fleet, free_ports, wait_until
from tests.helm.chart import ROOT

RAY_START = [sys.executable, "-P", Path(__file__).with_name("ray_start.py")]
SECRETS = {"admin-key": "hush-admin", "redis-password": "hush-redis"}  # by their keys
APPLICATIONS = "/api/serve/applications/"


class KubeRay(Fleet):
    def __init__(self, folder, scratch):
        """`scratch` has a path that is short enough for Ray's sockets."""
        with patch.dict(os.environ):
            before = dict(os.environ)
            isolate_ray(scratch)
            self.quiet = dict(os.environ.items() - before.items())
        self.quiet |= {"RAY_TMPDIR": str(scratch)}
        self.quiet |= {"__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": WORKER_SETUP}
        super().__init__(folder)
        self.redis_port, self.gcs_port, self.dashboard_port = free_ports(3)
        self.scratch, self.pods, self.deleted = scratch, {}, set()
        token = Path(self.quiet["RAY_AUTH_TOKEN_PATH"]).read_text()
        self.dashboard = httpx.Client(
            base_url=f"http://127.0.0.1:{self.dashboard_port}",
            headers={"x-ray-authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
        )

    @property
    def key(self):
        return SECRETS["admin-key"]

    @contextmanager
    def running(self, manifests):
        self.spec = manifests.cluster
        options = ["--bind", "127.0.0.1", "--port", self.redis_port, "--appendonly", "yes"]
        try:
            self._run("redis", [find_redis(), *options, "--requirepass", SECRETS["redis-password"]])
            self._wait_for("redis", "Ready to accept")
            head = self.start_head()
            self._wait_for(head, "Local node IP")
            self.add_pods({g["groupName"]: g["replicas"] for g in self.spec["workerGroupSpecs"]})
            self._wait_for(head, "Ray runtime started")
            wait_until(self._dashboard_listens, 200)
            yield self
        finally:
            self.dashboard.close()
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            for name, pod in self.pods.items():
                pod.wait()
                print(name, (self.folder / f"{name}.log").read_text())  # shown if the test failed

    def start_head(self):
        redis = self.spec["gcsFaultToleranceOptions"]
        options = {
            "port": self.gcs_port,
            "dashboard-host": "127.0.0.1",
            "dashboard-port": self.dashboard_port,
            "ray-client-server-port": free_ports(1)[0],
            "redis-password": _value(redis["redisPassword"], {}),
        }
        env = {"RAY_REDIS_ADDRESS": redis["redisAddress"], "RAY_EXTERNAL_STORAGE_NS": "cluster"}
        head = self.spec["headGroupSpec"] | {"groupName": "headgroup"}
        return self._start_pod(head, ["--head", "--no-monitor"], options, env)

    def add_pods(self, counts):
        options = {"address": f"127.0.0.1:{self.gcs_port}"}
        env = {"RAY_gcs_rpc_server_reconnect_timeout_s": "600"}
        for group in self.spec["workerGroupSpecs"]:
            for _ in range(counts.get(group["groupName"], 0)):
                self._start_pod(group, [], options, env)

    def delete_pod(self, name):
        self.pods[name].terminate()
        self.pods[name].wait(200)
        self.deleted.add(name)

    def next_step_of_the_autoscaler(self):
        command = [sys.executable, "-m", "tests.helm.autoscaler", f"127.0.0.1:{self.gcs_port}"]
        spec, env = json.dumps(self.spec), self.env | self.quiet
        output = subprocess.check_output(command, input=spec, env=env, cwd=ROOT, text=True)
        return json.loads(output.splitlines()[-1])

    def apply(self, manifests):
        self.spec = manifests.cluster
        config = yaml.safe_load(manifests.service["serveConfigV2"])
        settings = config["applications"][0]["args"]  # a pod has ports and folders of its own
        settings["gateway"]["host"] = "127.0.0.1"
        settings["cache_dir"] = self.local_path(settings["cache_dir"], "cache")
        for port in ("grpc_port", "http_port", "metrics_port"):
            settings[port] = getattr(self, port)
        reply = self.dashboard.put(APPLICATIONS, json=config)
        assert reply.is_success, reply.text

    def status(self):
        assert {name for name, pod in self.pods.items() if pod.poll() is not None} <= self.deleted
        return self.dashboard.get(APPLICATIONS).raise_for_status().json()

    def local_path(self, path, name):
        """Where a path in a container is on this machine."""
        return str(self.folder / name)

    def run_ray(self, name, group, flags, env):
        self._run(name, [*RAY_START, *flags], env)

    def _start_pod(self, group, flags, options, added_env):
        name = f"{group['groupName']}-{len(self.pods)}"
        (container,) = group["template"]["spec"]["containers"]
        env = {}
        for variable in container["env"]:
            value = _value(variable, env)
            if value.startswith("/"):
                value = self.local_path(value, f"{name}-{variable['name']}")
            env[variable["name"]] = value
        env |= added_env | {
            "RAY_CLOUD_INSTANCE_ID": name,
            "RAY_NODE_TYPE_NAME": group["groupName"],
            "RAY_enable_autoscaler_v2": "true",
            "RAY_timeout_ms_task_wait_for_death_info": "0",
            "RAY_gcs_server_request_timeout_seconds": "5",
            "RAY_SERVE_KV_TIMEOUT_S": "5",
            "RAY_agent_register_timeout_ms": "200000",
        }
        ports = [key for key in group["rayStartParams"] if key.endswith("-port")]
        ports += ["dashboard-agent-grpc-port", "runtime-env-agent-port"]
        options = group["rayStartParams"] | options | _describe(group)
        options |= dict(zip(ports, free_ports(len(ports)), strict=True))  # a pod has its own
        options |= {"node-ip-address": "127.0.0.1", "min-worker-port": 0, "max-worker-port": 0}
        options |= {"temp-dir": self.scratch / str(len(self.pods))}
        flags = [*flags, *(f"--{key}={value}" for key, value in options.items())]
        self.run_ray(name, group, ["--block", *flags], env)
        return name

    def _dashboard_listens(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.dashboard_port)):
            return True

    def _wait_for(self, name, words):
        log, process = self.folder / f"{name}.log", self.pods[name]
        wait_until(lambda: words in log.read_text() or process.poll() is not None, 200)
        assert process.poll() is None

    def _run(self, name, command, env=None):
        env = self.env | (env or {}) | self.quiet | {"PYTHONUNBUFFERED": "1"}
        with (self.folder / f"{name}.log").open("a") as log:
            self.pods[name] = subprocess.Popen(
                map(str, command), env=env, cwd=self.folder, stdout=log, stderr=log
            )


def _value(variable, earlier):
    if "valueFrom" in variable:
        return SECRETS[variable["valueFrom"]["secretKeyRef"]["key"]]
    return re.sub(r"\$\((\w+)\)", lambda name: earlier[name[1]], variable["value"])


def _describe(group):
    """A group's resources and labels, as options of `ray start`."""
    resources = {name: int(count) for name, count in group["resources"].items()}
    labels = ",".join(f"{key}={value}" for key, value in group.get("labels", {}).items())
    return {
        "num-cpus": resources.pop("CPU"),
        "num-gpus": resources.pop("GPU", 0),
        "resources": json.dumps(resources),
        "labels": labels,
    }

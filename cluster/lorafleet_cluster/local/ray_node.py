"""A Ray node with only the processes that a one-machine fleet needs.

Even with its dashboard off, Ray starts five Python processes beside its workers, of 45 to 75 MB
each, and `ray.init` has no options against them. Three serve nothing here, and the other two fit
in threads of ours. Like `ray_compat.py`, this uses Ray's private APIs. Recheck it with each Ray.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import services
from ray._private.authentication.authentication_utils import validate_request_token
from ray._private.log_monitor import LogMonitor
from ray._private.node import Node
from ray._private.runtime_env.context import RuntimeEnvContext
from ray.core.generated import runtime_env_agent_pb2
from ray.job_config import JobConfig

WORKER_LAUNCHER = Path(__file__).with_name("worker_launcher.py")
LOG_PERIOD_S = 0.3
# The raylet insists on starting both of its agents, and exits when either does. This one does
# nothing until the raylet closes its input.
IDLE_AGENT = "/bin/sh -c 'read _'"
DASHBOARD_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
NO_PORT = -1


class IsolatedJobConfig(JobConfig):
    """Keeps the driver's working directory and script folder off its workers' `sys.path`.

    `ray.init` adds both, ahead of everything else, and has no option against it.
    """

    def _serialize(self) -> Any:
        self._py_driver_sys_path.clear()
        return super()._serialize()


@contextmanager
def lean_nodes() -> Iterator[None]:
    """Make the nodes that start in this block lean. They need this process while they run."""
    with patch("ray._private.node.Node", _LeanNode):
        yield


def kill_local_cluster() -> None:
    """Disconnect, and kill the local cluster. `ray.shutdown` would give each process a second."""
    worker = ray._private.worker
    node, worker._global_node = worker._global_node, None
    if isinstance(node, _LeanNode):
        node.is_stopping.set()
    ray.shutdown()
    if node:
        node.kill_all_processes(check_alive=False, allow_graceful=False)


class _LeanNode(Node):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.is_stopping = threading.Event()
        super().__init__(*args, **kwargs)

    def start_monitor(self) -> None:
        pass

    def start_api_server(self, **_: Any) -> None:
        self._webui_url = ""

    def start_log_monitor(self) -> None:
        threading.Thread(target=self._forward_logs, name="log monitor", daemon=True).start()

    def start_raylet(self, *args: Any, **kwargs: Any) -> None:
        agent = ThreadingHTTPServer((self.node_ip_address, 0), _RuntimeEnvAgent)
        threading.Thread(target=agent.serve_forever, args=[None], daemon=True).start()
        self._ray_params.runtime_env_agent_port = agent.server_port
        self._ray_params.setup_worker_path = str(WORKER_LAUNCHER)
        for name in DASHBOARD_AGENT_PORTS:  # the raylet waits for its agent to give these
            ray._raylet.persist_port(self._session_dir, self._node_id, name, NO_PORT)

        def start_without_agents(command: list[str], *args: Any, **kwargs: Any) -> Any:
            idle = [f"--{each}_agent_command={IDLE_AGENT}" for each in ("dashboard", "runtime_env")]
            return start_process([*command, *idle], *args, **kwargs)  # a flag's last value counts

        start_process = services.start_ray_process
        with patch.object(services, "start_ray_process", start_without_agents):
            super().start_raylet(*args, **kwargs)

    def _forward_logs(self) -> None:
        """Pass on what workers print, for Ray to show on our terminal."""
        monitor = LogMonitor(
            self.node_ip_address, self._logs_dir, self.get_gcs_client(), psutil.pid_exists
        )
        has_news = False
        while not self.is_stopping.wait(0 if has_news else LOG_PERIOD_S):
            monitor.update_log_filenames()
            monitor.open_closed_files()
            has_news = monitor.check_log_files_and_publish_updates()


class _RuntimeEnvAgent(BaseHTTPRequestHandler):
    """Answers the raylet's calls about runtime environments. Ours only set variables."""

    def do_POST(self) -> None:
        if not validate_request_token(self.headers.get("authorization", "")):
            self.send_error(HTTPStatus.UNAUTHORIZED)
            return
        messages: Any = runtime_env_agent_pb2  # which has no types
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/get_or_create_runtime_env":
            wanted = messages.GetOrCreateRuntimeEnvRequest.FromString(body).serialized_runtime_env
            context = RuntimeEnvContext(env_vars=json.loads(wanted).get("env_vars")).serialize()
            reply = messages.GetOrCreateRuntimeEnvReply(serialized_runtime_env_context=context)
        else:
            reply = messages.DeleteRuntimeEnvIfPossibleReply()
        reply.status = messages.AGENT_RPC_STATUS_OK
        self.send_response(HTTPStatus.OK)
        self.send_header("content-length", str(reply.ByteSize()))
        self.end_headers()
        self.wfile.write(reply.SerializeToString())

    def log_message(self, format: str, *args: Any) -> None:
        pass

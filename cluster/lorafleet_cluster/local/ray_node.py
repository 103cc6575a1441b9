"""A Ray node with only the processes that a one-machine fleet needs.

Even with its dashboard off, Ray starts five Python processes beside its workers, and `ray.init`
has no options against them. Three serve nothing here. The log monitor and the agent for runtime
environments fit in threads of ours.

Like `ray_compat.py`, this uses Ray's private APIs. Recheck it with each new Ray.
"""

import json
import subprocess
import sys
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

from lorafleet_cluster.local.worker_launcher import FORK_SERVER_VARIABLE
from lorafleet_cluster.ray_compat import CONTROLLER_ENVIRONMENT, GATEWAY_ENVIRONMENT

WORKER_LAUNCHER = Path(__file__).with_name("worker_launcher.py")
FORK_SERVER = Path(__file__).with_name("fork_server.py")
LOG_PERIOD_S = 0.3
# The raylet insists on starting two agents, and exits when either does. The fork server takes one
# place. This takes the other, and does nothing until the raylet closes its input.
IDLE_AGENT = "/bin/sh -c 'read _'"
DASHBOARD_AGENT_PORTS = ("metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port")
NO_PORT = -1
# Serve reads these as it is imported, which the fork server does once for all workers.
SHARED_ENVIRONMENT = GATEWAY_ENVIRONMENT | CONTROLLER_ENVIRONMENT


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
        raylet: Any = ray._raylet  # whose types lack this function
        for name in DASHBOARD_AGENT_PORTS:  # the raylet waits for its agent to give these
            raylet.persist_port(self._session_dir, self._node_id, name, NO_PORT)

        forks = f"{self._raylet_socket_name}.forks"
        fork_server = subprocess.list2cmdline([sys.executable, str(FORK_SERVER), forks])
        variables = SHARED_ENVIRONMENT | {FORK_SERVER_VARIABLE: forks}
        flags = [
            # On macOS, system libraries do not survive a fork.
            f"--dashboard_agent_command={fork_server if sys.platform == 'linux' else IDLE_AGENT}",
            f"--runtime_env_agent_command={IDLE_AGENT}",
        ]

        def start_with_our_agents(command: list[str], *args: Any, **kwargs: Any) -> Any:
            kwargs["env_updates"] = (kwargs["env_updates"] or {}) | variables
            return start_process([*command, *flags], *args, **kwargs)  # a flag's last value counts

        start_process = services.start_ray_process
        with patch.object(services, "start_ray_process", start_with_our_agents):
            super().start_raylet(*args, **kwargs)

    def _forward_logs(self) -> None:
        """Pass on what workers print, for Ray to show on our terminal."""
        gcs = Node.get_gcs_client(self)
        monitor = LogMonitor(self.node_ip_address, self._logs_dir, gcs, psutil.pid_exists)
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

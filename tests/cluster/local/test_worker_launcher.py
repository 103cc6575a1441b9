"""The launcher and the fork server, with a script in the place of Ray's worker."""

import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from lorafleet_cluster.local import fork_server, worker_launcher
from tests.fleet import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

WORKER = """
import json, os, pathlib, subprocess, sys
seen = {
    "parent": os.getppid(),
    "environment": dict(os.environ),
    "has_serve": "ray.serve" in sys.modules,
    "child_status": subprocess.run(["/bin/sh", "-c", "exit 3"]).returncode,
}
draft = pathlib.Path(sys.argv[1] + ".draft")
draft.write_text(json.dumps(seen))
draft.rename(sys.argv[1])
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("forks") / "socket"
    command = [sys.executable, fork_server.__file__, path]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "2", "THE_SERVERS_OWN": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=env) as process:
        wait_until(lambda: is_listening(path))
        yield process.pid, path
    assert process.returncode == 0  # once its input had closed


def is_listening(path):
    """This also is a launcher that dies before it has asked for anything."""
    with socket.socket(socket.AF_UNIX) as probe:
        return not probe.connect_ex(str(path))


def launch(folder, server_path, variables):
    script, report = folder / "worker.py", folder / "report.json"
    script.write_text(WORKER)
    context = f"--serialized-runtime-env-context={json.dumps({'env_vars': variables})}"
    command = [sys.executable, worker_launcher.__file__, script, report, context]
    env = os.environ | {worker_launcher.FORK_SERVER_VARIABLE: str(server_path), "TEXT": "a"}
    subprocess.run([*command, "--language=PYTHON"], env=env, check=True)
    wait_until(report.exists)
    return json.loads(report.read_text())


def test_a_fork_has_the_libraries_and_its_own_environment(server, tmp_path):
    pid, path = server
    seen = launch(tmp_path, path, {"CUDA_VISIBLE_DEVICES": "-1", "HOME": "/${TEXT}", "TEXT": "a"})
    assert (seen["parent"], seen["has_serve"], seen["child_status"]) == (pid, True, 3)
    assert seen["environment"].items() >= {"CUDA_VISIBLE_DEVICES": "-1", "HOME": "/a"}.items()
    assert "THE_SERVERS_OWN" not in seen["environment"]
    assert psutil.Process(pid).num_threads() == 1
    wait_until(lambda: not psutil.Process(pid).children())  # nor is it left as a zombie


@pytest.mark.parametrize("name", ["LD_LIBRARY_PATH", "PYTHONHASHSEED", "RAY_SERVE_ANYTHING"])
def test_a_variable_that_a_fork_would_miss_gets_a_new_interpreter(server, tmp_path, name):
    seen = launch(tmp_path, server[1], {name: "7"})
    assert (seen["parent"], seen["has_serve"]) == (os.getpid(), False)
    assert seen["environment"][name] == "7"


def test_without_a_server_the_launcher_becomes_the_worker(tmp_path):
    assert launch(tmp_path, tmp_path / "absent", {})["parent"] == os.getpid()

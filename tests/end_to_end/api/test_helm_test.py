"""The program that `helm test` runs, against a fleet."""

import subprocess
import sys

import pytest

from tests.helm.chart import environment, needs, render

pytestmark = pytest.mark.slow


@needs("helm")
def test_it_pushes_calls_and_cleans_up(fleet, client):
    (pod,) = render().one("Pod", "fleet-test")["spec"]["containers"]
    here = {
        "LORAFLEET_ADDRESS": fleet.address,
        "LORAFLEET_API_KEY": fleet.key,
        "LORAFLEET_REDIS_URL": fleet.redis_url,
    }
    assert set(here) < set(environment(pod))
    env = fleet.env | {"LORAFLEET_TLS": environment(pod)["LORAFLEET_TLS"]} | here
    command = [sys.executable, *pod["command"][1:]]
    done = subprocess.run(command, env=env, cwd=fleet.folder, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert "was pushed, answered from the pool tiny, and was deleted" in done.stdout
    assert not [each for each in client.adapters() if each.name.startswith("smoke-test")]

    env["LORAFLEET_API_KEY"] = "wrong"
    done = subprocess.run(command, env=env, cwd=fleet.folder, capture_output=True, text=True)
    assert done.returncode == 1
    assert "key" in done.stderr
    assert "Traceback" not in done.stderr

"""The chart's Redis settings and addresses, tried on a real redis-server."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
import redis

from lorafleet_cluster.environment import NO_TELEMETRY
from lorafleet_cluster.local.redis_server import find_redis
from tests.certificates import make_certificate
from tests.fleet import free_ports, wait_until
from tests.helm.chart import container, environment, needs, render

pytestmark = needs("helm")

PASSWORD = "hush"


def expand(text):
    return re.sub(r"\$\((LORAFLEET_REDIS_PASSWORD|REDISCLI_AUTH)\)", PASSWORD, text)


def fleets_url(manifests):
    return expand(environment(container(manifests.groups["gateway"]))["LORAFLEET_REDIS_URL"])


@contextmanager
def running(folder, *arguments):
    log = folder / "redis.log"
    log.touch()
    command = [find_redis(), *arguments, "--bind", "127.0.0.1", "--logfile", log]
    with subprocess.Popen(map(str, command), cwd=folder) as server:
        try:
            wait_until(lambda: "Ready to accept" in log.read_text() or server.poll())
            yield
        finally:
            server.kill()


def test_the_charts_redis_is_durable_and_wants_its_password(tmp_path):
    manifests, (port,) = render(), free_ports(1)
    config = tmp_path / "redis.conf"
    config.write_text(manifests.one("ConfigMap", "fleet-redis")["data"]["redis.conf"])
    pod = container(manifests.one("StatefulSet", "fleet-redis")["spec"])
    _, _, *flags = map(expand, pod["command"])
    url = fleets_url(manifests).replace("@fleet-redis:6379", f"@127.0.0.1:{port}")

    def is_ready(password):
        *shell, script = pod["readinessProbe"]["exec"]["command"]
        command = [*shell, script.replace("redis-cli", f"redis-cli -p {port}")]
        return not subprocess.run(command, env=os.environ | {"REDISCLI_AUTH": password}).returncode

    with running(tmp_path, config, *flags, "--port", port), redis.from_url(url) as client:
        assert client.config_get("appendfsync", "maxmemory-policy") == {
            "appendfsync": "always",
            "maxmemory-policy": "noeviction",
        }
        assert is_ready(PASSWORD)
        assert not is_ready("wrong")
        client.set("pushed", 1)
    (tmp_path / "redis.log").unlink()
    with running(tmp_path, config, *flags, "--port", port), redis.from_url(url) as client:
        assert client.get("pushed") == b"1"


@pytest.mark.slow
def test_an_external_redis_is_reached_over_tls_as_its_user(tmp_path):
    (certificate, key), (port,) = make_certificate(tmp_path), free_ports(1)
    external = {"host": "127.0.0.1", "port": port, "username": "fleet"}
    manifests = render("gaudi", {"redis": {"external": external}})
    assert manifests.every("StatefulSet") == []
    rays = manifests.cluster["gcsFaultToleranceOptions"]
    assert rays["redisAddress"] == f"rediss://127.0.0.1:{port}"
    assert rays["redisUsername"] == {"value": "fleet"}

    head = container(manifests.groups["headgroup"])
    (folder,) = [each["mountPath"] for each in head["volumeMounts"] if each["name"] == "redis-ca"]
    assert environment(head)["RAY_REDIS_CA_CERT"] == f"{folder}/ca.crt"
    url = fleets_url(manifests).replace(f"{folder}/ca.crt", str(certificate))
    tls = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    user = ["--user", "fleet", "on", f">{PASSWORD}", "~*", "+@all"]
    with (
        running(tmp_path, "--port", 0, *tls, "--tls-auth-clients", "no", *user),
        redis.from_url(url) as client,
    ):
        assert client.acl_whoami() in ("fleet", b"fleet")

        # KubeRay's clean-up job makes this call, through the client that the head uses.
        client.set("RAYcluster@KV", 1)
        code = (
            "from ray._private.gcs_utils import cleanup_redis_storage as clean\n"
            f"clean('127.0.0.1', {port}, '{PASSWORD}', True, 'cluster', username='fleet')"
        )
        env = os.environ | NO_TELEMETRY | {"RAY_REDIS_CA_CERT": str(certificate)}
        subprocess.run([sys.executable, "-c", code], env=env, check=True, timeout=120)
        assert client.keys() == []

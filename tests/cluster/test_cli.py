"""What `lorafleet serve` refuses before it downloads a model or starts Ray."""

import os
import socket

import pytest

from lorafleet_cluster.local import redis_server
from tests.certificates import make_certificate
from tests.fleet import free_ports


@pytest.fixture
def refusal(cli, tmp_path):
    def refusal(*flags):
        grpc_port, http_port = free_ports(2)
        own = ["--grpc-port", grpc_port, "--http-port", http_port, "--data-dir", tmp_path / "data"]
        return cli("serve", "--model", tmp_path, *own, *flags, status=1)

    return refusal


def test_without_redis_it_prints_the_command_that_installs_it(refusal, tmp_path, monkeypatch):
    (tmp_path / "apt-get").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(redis_server, "SBIN", os.devnull)
    assert "apt-get install -y redis-server" in refusal()


def test_a_redis_url_that_nothing_answers(refusal, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAFLEET_REDIS_URL", f"unix://:hush@{tmp_path}/absent")
    message = refusal()
    assert "Check that it is running, and `redis_url`" in message
    assert "hush" not in message


def test_a_port_in_use(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --http-port" in refusal("--http-port", taken.getsockname()[1])


def test_a_host_that_cannot_be_listened_on(refusal):
    assert "an IPv4 address of this machine" in refusal("--host", "::1")


@pytest.mark.slow
def test_a_certificate_that_cannot_be_used(refusal, tmp_path):
    (tmp_path / "other").mkdir()
    (certificate, _), (_, others_key) = map(make_certificate, (tmp_path, tmp_path / "other"))
    for key in (others_key, tmp_path / "missing"):
        assert "its own unencrypted key" in refusal("--tls-cert", certificate, "--tls-key", key)
    assert "together" in refusal("--tls-cert", certificate)

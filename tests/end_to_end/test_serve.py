"""`lorafleet serve`: starting, stopping, and what it does to the machine."""

import os
import re
import signal
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
import redis

import lorafleet
from lorafleet_cluster.gateway.api.port_claims import PortOwner
from tests import models
from tests.fleet import Fleet, wait_until
from tests.import_traps import sprung_traps
from tests.processes import is_dead, those
from tests.scraping import Scrape

pytestmark = pytest.mark.slow


def refusal(fleet, *flags):
    with fleet.started(*flags):
        assert fleet.process.wait(300) == 1
        assert fleet.processes() == []
    return fleet.log.read_text().rpartition("Error: ")[2]


def test_it_listens_on_loopback_only(fleet):
    assert {fleet.grpc_port, fleet.http_port} < {address.port for address in fleet.sockets()}
    assert fleet.exposed_sockets() == []


def test_the_key_is_its_owners_alone(fleet):
    for file in (fleet.data_dir / "admin.key", *(fleet.folder / "share/lorafleet/keys").iterdir()):
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert fleet.key not in fleet.log.read_text()


def with_torch(fleet):
    return those(fleet.processes(), lambda process: "libtorch" in str(process.memory_maps()))


def test_only_replicas_load_torch(fleet):
    assert len(with_torch(fleet)) == 2


def test_ray_runs_no_python_but_the_fleets_workers(fleet):
    (raylet,) = fleet.named("raylet")
    python = Path(sys.executable).resolve()
    beside = [raylet.parent(), *raylet.parent().children(), *raylet.children()]
    serve, server = those(beside, lambda process: Path(process.exe()) == python)
    assert serve.pid == fleet.process.pid
    titles = sorted(process.cmdline()[0] for process in server.children())
    kinds = [re.search("Controller|gateway|intake|pool", title)[0] for title in titles]
    assert kinds == ["Controller", "gateway", "intake", "pool", "pool"]


def test_a_forked_worker_is_as_the_raylet_would_have_started_it(fleet):
    for replica in with_torch(fleet):
        assert os.getpgid(replica.pid) == replica.pid
        assert Path(f"/proc/{replica.pid}/oom_score_adj").read_text() == "1000\n"
        assert Path(f"/proc/{replica.pid}/fd/0").samefile(os.devnull)


def test_only_the_gateway_loads_its_libraries(fleet):
    with_polars = those(fleet.processes(), lambda process: "polars" in str(process.memory_maps()))
    assert with_polars == fleet.gateways()


def test_what_a_worker_prints_is_shown(fleet):
    (gateway,) = fleet.gateways()
    Path(f"/proc/{gateway.pid}/fd/2").write_text("A library's warning\n")
    wait_until(lambda: "A library's warning" in fleet.log.read_text())


def test_the_runtime_environment_agent_needs_rays_token(fleet):
    (raylet,) = fleet.named("raylet")
    port = re.search(r"--runtime_env_agent_port=(\d+)", " ".join(raylet.cmdline()))[1]
    url = f"http://127.0.0.1:{port}/get_or_create_runtime_env"
    for headers in ({}, {"authorization": "Bearer wrong"}):
        assert httpx.post(url, headers=headers, trust_env=False).status_code == 401


def test_replicas_have_the_priority_of_the_command_that_started_them(fleet):
    replicas = with_torch(fleet)
    assert {replica.nice() for replica in replicas} == {psutil.Process(fleet.process.pid).nice()}


def test_nothing_is_imported_from_the_working_directory(fleet):
    assert "support" in fleet.cli("adapters").stdout
    assert sprung_traps(fleet.folder) == []


def test_rays_logs_are_rotated(fleet):
    (raylet,) = fleet.named("raylet")
    assert raylet.environ()["RAY_ROTATION_MAX_BYTES"] == str(16 << 20)


def test_a_gateway_can_be_told_by_its_raylet_as_one_of_an_older_release_must(fleet):
    (raylet,), (gateway,) = fleet.named("raylet"), fleet.gateways()
    (cluster,) = set(re.findall(r"session_[\d_-]+", " ".join(raylet.cmdline())))
    claim = f"@lorafleet/{fleet.grpc_port}/127.0.0.1/{PortOwner(cluster, '').marks[0]}/"
    assert claim in Path("/proc/net/unix").read_text()
    assert raylet in gateway.parents()


def test_ray_is_not_imported_before_it_is_silenced():
    code = "import sys, lorafleet_cluster.cli, lorafleet_cluster.local.fleet\n"
    code += "sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def assert_both_ports_need_tls(fleet):
    with fleet.http() as http:
        assert http.get("/v1/models").status_code == 200
        with pytest.raises(httpx.TransportError):
            http.get(fleet.url.replace("https:", "http:") + "/healthz")
    assert "kept" in fleet.cli("adapters", key=fleet.key).stdout
    with fleet.client(tls=False) as plain, pytest.raises(lorafleet.UnavailableError):
        plain.bases()


def drain_and_then_cut(fleet, client):
    """As systemd stops a unit, and then as an impatient user does."""
    (replica,) = with_torch(fleet)
    unfinished = socket.create_connection(("127.0.0.1", fleet.http_port), timeout=90)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {fleet.key}"
    unfinished.sendall(f"{head}\r\ncontent-length: 9\r\n\r\n".encode())
    with unfinished, ThreadPoolExecutor() as threads, fleet.http() as http:

        def has_reached_the_gateway():
            return Scrape(http.get("/metrics").text).total("replica_requests")

        fleet.wait_until_idle()
        replica.suspend()
        parts = client.model("kept").stream_complete([5, 6], max_tokens=100, ignore_eos=True)
        tokens = threads.submit(lambda: sum(len(part.token_ids) for part in parts))
        wait_until(has_reached_the_gateway)
        for process in fleet.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGTERM)
        wait_until(lambda: fleet.readiness() == 503)
        replica.resume()
        assert tokens.result(90) == 100
        assert "Stopping once open requests" in fleet.log.read_text()
        assert not fleet.has_exited()
        assert fleet.stop_at_once() == 0
        assert unfinished.recv(100).startswith(b"HTTP/1.1 503")


def test_a_fleets_life(adapter, tmp_path):
    def answer(client):
        return client.model("kept").complete([5, 6], max_tokens=8, temperature=0).token_ids

    base, fleet = models.make_base(tmp_path / "tiny"), Fleet(tmp_path / "fleet")
    with fleet.serving("--model", base), fleet.client() as client:
        client.model("kept").push(adapter)
        expected, first_key = answer(client), fleet.key
        last = client.model("kept").complete([5] * 500, ignore_eos=True)
        assert (last.usage.output_tokens, last.finish_reason) == (12, "length")
        drain_and_then_cut(fleet, client)
        assert fleet.processes() == []
    assert "Traceback" not in fleet.log.read_text()

    fleet.env["LORAFLEET_ADMIN_KEY"] = "lf-chosen"
    fleet.env["RAY_gcs_rpc_server_reconnect_timeout_s"] = "5"  # for which orphans outlive Ray
    fleet.use_tls()
    with fleet.serving("--model", base), fleet.client() as client:
        rows = list(client.usage())
        assert sum(row.requests for row in rows) == 3
        assert sum(row.output_tokens for row in rows) == len(expected) + 12 + 100
        assert answer(client) == expected
        assert_both_ports_need_tls(fleet)
        with fleet.client(api_key=first_key) as old, pytest.raises(lorafleet.AuthenticationError):
            answer(old)

        # Successors start and serve, though Redis is too full to take a replica's report.
        (lost,) = fleet.replicas()
        with redis.from_url(fleet.redis_url) as store:
            store.config_set("maxmemory", 1)
        for process in (*with_torch(fleet), *fleet.gateways()):
            process.kill()
            wait_until(partial(is_dead, process))
        wait_until(lambda: fleet.readiness() == 200, 180)
        wait_until(lambda: [r for r in fleet.replicas() if r.id != lost.id], 180)
        with fleet.client() as anew:  # the other may still be waiting to reconnect
            assert answer(anew) == expected
            assert anew.status().redis_write_refusal == "its memory is full"

        fleet.process.kill()
        wait_until(lambda: all(map(is_dead, fleet.processes())), 120)

    models.make_base(base, seed=1)
    assert "are not those that the base tiny was pinned to" in refusal(fleet, "--model", base)


@pytest.mark.ends_fleet
def test_it_stops_when_ray_dies(fleet):
    (control_plane,) = fleet.named("gcs_server")
    control_plane.kill()
    assert fleet.process.wait(120) == 1
    assert [p for p in fleet.processes() if not is_dead(p)] == []
    assert "its gcs_server process ended" in fleet.log.read_text()


def test_a_data_folder_in_use(fleet, tmp_path):
    assert "Another fleet is using" in refusal(Fleet(tmp_path), "--data-dir", fleet.data_dir)


def test_a_folder_that_is_no_model(tmp_path):
    assert "has no config.json" in refusal(Fleet(tmp_path), "--model", tmp_path)


def test_a_tensor_parallel_size_that_does_not_divide_the_heads(base, tmp_path):
    pool = {"engine": "vllm", "tensor_parallel": 3}
    fleet = Fleet(tmp_path, {"bases": [{"model": str(base), "pools": [pool]}]})
    assert "Use one of: 1, 2, 4." in refusal(fleet)


def test_more_devices_than_the_machine_has(base, tmp_path):
    pool = {"hardware": "hpu", "replicas": 50, "tensor_parallel": 2}
    fleet = Fleet(tmp_path, {"bases": [{"model": str(base), "pools": [pool]}]})
    assert "need 100 of the device HPU" in refusal(fleet)

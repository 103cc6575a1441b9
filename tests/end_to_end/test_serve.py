"""`lorafleet serve`: starting, stopping, and what it does to the machine."""

import stat
import subprocess
import sys

import httpx
import psutil
import pytest

import lorafleet
from tests import models
from tests.fleet import Fleet, wait_until
from tests.processes import is_dead, those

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


def test_replicas_have_the_priority_of_the_command_that_started_them(fleet):
    replicas = with_torch(fleet)
    assert {replica.nice() for replica in replicas} == {psutil.Process(fleet.process.pid).nice()}


def test_rays_logs_are_rotated(fleet):
    (raylet,) = fleet.named("raylet")
    assert raylet.environ()["RAY_ROTATION_MAX_BYTES"] == str(16 << 20)


def test_ray_is_not_imported_before_it_is_silenced():
    code = "import sys, cluster.cli, cluster.local.fleet; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def assert_both_ports_need_tls(fleet):
    with fleet.http() as http:
        assert http.get("/v1/models").status_code == 200
        with pytest.raises(httpx.TransportError):
            http.get(fleet.url.replace("https:", "http:") + "/healthz")
    assert "kept" in fleet.cli("adapters", key=fleet.key).stdout
    with fleet.client(tls=False) as plain, pytest.raises(lorafleet.UnavailableError):
        plain.bases()


def test_a_fleets_life(adapter, tmp_path):
    def answer(client):
        return client.model("kept").complete([5, 6], max_tokens=8, temperature=0).token_ids

    base, fleet = models.make_base(tmp_path / "tiny"), Fleet(tmp_path / "fleet")
    with fleet.serving("--model", base), fleet.client() as client:
        client.model("kept").push(adapter)
        expected, first_key = answer(client), fleet.key
        last = client.model("kept").complete([5] * 500, ignore_eos=True)
        assert (last.usage.output_tokens, last.finish_reason) == (12, "length")
        assert fleet.press_ctrl_c() == 0
        assert fleet.processes() == []
    assert "Traceback" not in fleet.log.read_text()

    fleet.env["LORAFLEET_ADMIN_KEY"] = "lf-chosen"
    fleet.use_tls()
    with fleet.serving("--model", base), fleet.client() as client:
        assert sum(row.requests for row in client.usage()) == 2  # the last came just before Ctrl-C
        assert answer(client) == expected
        assert_both_ports_need_tls(fleet)
        with fleet.client(api_key=first_key) as old, pytest.raises(lorafleet.AuthenticationError):
            answer(old)

        (replica,) = with_torch(fleet)
        (lost,) = fleet.replicas()
        replica.kill()
        wait_until(lambda: [r for r in fleet.replicas() if r.id != lost.id], 180)
        assert answer(client) == expected

        fleet.process.kill()
        wait_until(lambda: all(map(is_dead, fleet.processes())), 120)

    models.make_base(base, seed=1)
    assert "are not those that the base tiny was pinned to" in refusal(fleet, "--model", base)


def test_it_stops_when_ray_dies(base, tmp_path):
    with Fleet(tmp_path).serving("--model", base) as fleet:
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

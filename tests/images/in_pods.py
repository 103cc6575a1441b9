"""The chart's CPU example, with each pod in the image that `build.py` made. See `make test-image`.

A pod has the chart's user, variables and volumes, no capabilities, and a read-only root.
"""

import json
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests import models
from tests.fleet import MARK, wait_until
from tests.helm.chart import container, render
from tests.helm.kuberay import RAY_START, KubeRay
from tests.helm.test_serve_config import PROMPT, local_values, settled
from tests.images.build import SETTINGS, sandbox
from tests.processes import those

pytestmark = pytest.mark.timeout(1800)

CLAIM = {"size": "1Gi"}


class InImage(KubeRay):
    def __init__(self, scratch, root):
        super().__init__(scratch / "cluster", scratch)
        self.root, self.image = root, json.loads((root / SETTINGS).read_text())
        self.user = int(self.image["USER"])
        del self.quiet["HOME"], self.quiet["PYTHONUSERBASE"]  # the chart mounts a home
        self.launcher = shutil.copy(RAY_START[-1], scratch)

    def running(self, manifests):
        self.manifests = manifests
        return super().running(manifests)

    def local_path(self, path, name):
        return path

    def run_ray(self, name, group, flags, env):
        command = sandbox(self.root, read_only=True)
        volumes = {volume["name"]: volume for volume in group["template"]["spec"]["volumes"]}
        for mount in container(group)["volumeMounts"]:
            source = self._make_volume(name, volumes[mount["name"]]) / mount.get("subPath", "")
            target = mount["mountPath"]
            if target.count("/") == 1 or target.startswith("/etc"):  # as a container runtime does
                (self.root / target[1:]).mkdir(parents=True, exist_ok=True)
            command += ["--ro-bind" if mount.get("readOnly") else "--bind", source, target]
        command += ["--bind", self.scratch, self.scratch, "--chdir", self.image["WORKDIR"]]
        command += ["--clearenv"]
        own = {MARK: self.env[MARK], "PYTHONUNBUFFERED": "1"}
        for variable in (self.image["ENV"] | env | self.quiet | own).items():
            command += ["--setenv", *variable]
        command += ["setpriv", f"--reuid={self.user}", f"--regid={self.user}", "--clear-groups"]
        command += ["--bounding-set=-all", "--no-new-privs"]
        (self.folder / f"{name}.log").touch()
        self.hand_over(self.scratch)
        self._run(name, [*command, "python", "-P", self.launcher, *flags])

    def delete_pod(self, name):
        """With no grace period."""
        (first_process,) = psutil.Process(self.pods[name].pid).children()
        first_process.kill()
        super().delete_pod(name)

    def hand_over(self, folder):
        for top, _, files in os.walk(folder):
            for path in (top, *(Path(top, file) for file in files)):
                with suppress(FileNotFoundError):
                    if os.lstat(path).st_uid != self.user:  # or a file would seem to have changed
                        os.lchown(path, self.user, self.user)

    def _make_volume(self, pod, volume):
        owner = "shared" if "persistentVolumeClaim" in volume else pod
        (folder := self.scratch / "volumes" / owner / volume["name"]).mkdir(0o755, True, True)
        if "configMap" in volume:
            files = self.manifests.one("ConfigMap", volume["configMap"]["name"])["data"]
            for name, text in files.items():
                (folder / name).write_text(text)
        return folder

    def logs(self, pod):
        """The lines of JSON that `kubectl logs` would show."""
        lines = (self.folder / f"{pod}.log").read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{")]


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        cluster = InImage(Path(scratch), Path(os.environ["IMAGE_ROOT"]).resolve())
        cluster.base = models.make_base(cluster.folder / "tiny")
        manifests = render("cpu", local_values(cluster, cluster.base) | {"modelCache": CLAIM})
        (cluster.folder / "blobs").mkdir()
        with cluster.running(manifests):
            cluster.apply(manifests)
            assert (status := settled(cluster))["status"] == "RUNNING", status
            yield cluster


@pytest.fixture(scope="module")
def ask(cluster, tmp_path_factory):
    adapter = models.make_adapter(cluster.base, tmp_path_factory.mktemp("adapter"), seed=1)
    expected = models.greedy(models.load_peft(cluster.base, adapter), PROMPT, 8).token_ids

    def ask():
        answer = model.complete(PROMPT, max_tokens=8, temperature=0, ignore_eos=True)
        assert answer.token_ids == expected

    with cluster.client() as client:
        (model := client.model("support")).push(adapter)
        yield ask


def replace_the_replicas_pod(cluster):
    cluster.delete_pod(newest_pod(cluster))
    cluster.add_pods({"pool-main": 1})
    return newest_pod(cluster)


def newest_pod(cluster):
    return list(cluster.pods)[-1]


def messages(cluster, pod):
    return "\n".join(line["message"] for line in cluster.logs(pod))


def test_it_gives_pefts_answer(cluster, ask):
    ask()
    family = psutil.Process(cluster.pods[newest_pod(cluster)].pid).children(recursive=True)
    (replica,) = those(family, lambda process: "ServeReplica" in " ".join(process.cmdline()))
    assert replica.uids() == (10001,) * 3
    with pytest.raises(OSError, match="Read-only"):
        Path(f"/proc/{replica.pid}/root/opt/venv/new").touch()


def test_a_new_pod_neither_compiles_nor_hashes(cluster, ask):
    began, volumes = time.time(), cluster.scratch / "volumes"
    pod = replace_the_replicas_pod(cluster)
    wait_until(lambda: "Pool main: ready" in messages(cluster, pod), 200)
    ask()
    kernels = list(volumes.glob(f"{pod}/cache/*/compiled/numba/*/*"))
    hashes = list(volumes.glob("shared/models/lorafleet/hashes/*"))
    assert kernels
    assert hashes
    assert [file for file in kernels + hashes if file.stat().st_mtime > began] == []


def test_a_failed_start_shows_its_cause(cluster):
    with (cluster.base / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"else")
    pod, cause = replace_the_replicas_pod(cluster), "are not those that the base"
    wait_until(lambda: cause in messages(cluster, pod), 200)
    status = cluster.cli("status", key=cluster.key).stdout
    assert "failed to start" in status
    assert cause in status
    (failure, *_) = (line for line in cluster.logs(pod) if line["level"] == "ERROR")
    assert "actor_name:ServeReplica" in failure["stderr"]  # the line with which Ray begins it

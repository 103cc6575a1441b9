"""`serve --ray-address` on a Ray cluster of four nodes, with an outside Redis and an S3 server.

The nodes' GPUs and HPUs are declared, not real.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import lorafleet
from lorafleet_cluster.local.redis_server import find_redis, running_redis
from tests import models, s3
from tests.end_to_end.steady_load import SteadyLoad
from tests.fleet import Fleet
from tests.hub import commit_of, serve_hub
from tests.import_traps import plant_traps, sprung_traps

pytestmark = pytest.mark.slow

NODES = [sys.executable, Path(__file__).with_name("ray_nodes.py")]
PROMPT = [5, 6, 7]


class Cluster(Fleet):
    def deploy(self, bases, gateways=1, **settings):
        gateway = {"replicas": gateways, "connection_age_s": 1}
        self.configure({"bases": bases, "gateway": gateway, **self.storage, **settings})
        return self.cli("serve", *self.flags, "--ray-address", self.ray_address)


@pytest.fixture(scope="module")
def other_base(tmp_path_factory):
    return models.make_base(tmp_path_factory.mktemp("other"), seed=5, num_hidden_layers=1)


@pytest.fixture(scope="module")
def cluster(s3_options, other_base, tmp_path_factory):
    plant_traps(folder := tmp_path_factory.mktemp("cluster"))  # where `serve` is run
    with (
        serve_hub({"acme/gated": other_base}, gated=["acme/gated"]) as hub,
        tempfile.TemporaryDirectory(dir="/tmp") as scratch,
        running_redis(find_redis(), Path(scratch), Path(scratch, "redis.sock")) as redis_url,
    ):
        env = {"HF_ENDPOINT": hub, "HF_HOME": str(folder / "hf"), "HF_TOKEN": ""}
        cluster = Cluster(folder, {"bases": []}, env)
        cluster.storage = {
            "redis_url": redis_url,
            "blob_store": f"s3://{s3.BUCKET}/cluster",
            "blob_options": s3_options,
            "cache_dir": str(folder / "cache"),
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        try:
            with subprocess.Popen([*NODES, "start", scratch], env=cluster.env, **pipes) as nodes:
                started = json.loads(nodes.stdout.readline())
                cluster.ray_address = started["address"]
                cluster.env |= started["env"]
                yield cluster
        finally:
            for process in cluster.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert sprung_traps(folder) == []


def test_each_variant_is_placed_on_its_hardware_and_sees_only_its_own_devices(cluster):
    pools = [
        {"name": "cpu", "node_labels": {"name": "gpu-4"}},
        {"name": "cuda", "hardware": "cuda", "replicas": 2, "tensor_parallel": 2},
        {"name": "single", "hardware": "cuda", "node_labels": {"name": "gpu-1"}},
        {"name": "hpu", "hardware": "hpu", "replicas": 2, "tensor_parallel": 2},
    ]
    command = [*NODES, "probe", cluster.ray_address, json.dumps(pools)]
    seen = json.loads(
        subprocess.check_output(command, env=cluster.env, timeout=200).splitlines()[-1]
    )

    assert [(r["node"], r["cuda"], r["hpu"]) for r in seen["cpu"]] == [("gpu-4", "-1", "")]
    assert [(r["node"], r["cuda"]) for r in seen["single"]] == [("gpu-1", "0")]
    for variant, node in [("cuda", "gpu-4"), ("hpu", "gaudi")]:
        assert [replica["node"] for replica in seen[variant]] == [node, node]
        first, second = (replica[variant].split(",") for replica in seen[variant])
        assert (len(first), sorted(first + second)) == (2, ["0", "1", "2", "3"])
    assert {replica["start_method"] for replica in seen["hpu"]} == {"spawn"}


def pool_that_answers(client, name, base, folder):
    answer = client.model(name).complete(PROMPT, max_tokens=8, temperature=0, ignore_eos=True)
    assert answer.token_ids == models.greedy(models.load_peft(base, folder), PROMPT, 8).token_ids
    return answer.served.pool


def replicas_by_pool(cluster):
    with cluster.client() as client:
        return {pool.name: pool.replicas for pool in client.status().pools}


def assert_deploys(result):
    assert result.returncode == 0, result.stdout + result.stderr


def assert_refused(result, cause):
    assert (result.returncode, cause in result.stderr) == (1, True), result.stdout + result.stderr


@pytest.mark.timeout(900)
def test_an_operator_grows_and_shrinks_a_fleet(cluster, s3_options, base, other_base, tmp_path):
    folders = {n: models.make_adapter(base, tmp_path / str(n), n, rank=n) for n in (4, 8, 32, 33)}
    small = {"name": "small", "max_rank": 8, "cpus": 1, "context_length": 64}
    large = {"name": "large", "max_rank": 32, "cpus": 1}
    tiny = {"model": str(base), "pools": [large, small]}

    # Two rank classes.
    assert_deploys(cluster.deploy([tiny], gateways=2))
    with cluster.client() as client:
        digests = [client.model(f"rank-{n}").push(folders[n]).digest for n in (4, 8, 32)]
        assert pool_that_answers(client, "rank-8", base, folders[8]) == "small"
        assert pool_that_answers(client, "rank-32", base, folders[32]) == "large"
        assert client.model("rank-8").complete([5] * 64, max_tokens=1).served.pool == "large"
        with pytest.raises(lorafleet.AdapterRefusedError, match="set `max_rank: 33`"):
            client.model("rank-33").push(folders[33])
    stored = s3.object_names(s3_options, "cluster")
    assert {f"cluster/tenants/default/{digest}" for digest in digests} < stored
    assert not [name for name in stored if "uploads" in name]
    before = replicas_by_pool(cluster)

    # A gated base, a pool with a fixed set, and one new gateway in place of two.
    gated = {"model": "acme/gated", "token_env": "ACME_TOKEN", "pools": [{"name": "g", "cpus": 1}]}
    fixed = {"name": "fixed", "cpus": 1, "adapters": ["rank-4@2"]}
    tiny["pools"].append(fixed)
    assert_refused(cluster.deploy([tiny, gated]), "ACME_TOKEN, which is not set")
    cluster.env["ACME_TOKEN"] = "hf_operators"
    assert_refused(cluster.deploy([tiny, gated]), "names default/rank-4@2")
    fixed["adapters"] = ["rank-4@1"]
    load = SteadyLoad(cluster, folders[32], base="tiny")  # which only `large` serves
    with load.running():
        assert_deploys(cluster.deploy([tiny, gated]))

    after = replicas_by_pool(cluster)
    assert [after[name][0].id for name in before] == [before[name][0].id for name in before]
    assert [(held.model, held.tier) for held in after["fixed"][0].adapters] == [
        ("rank-4@1", "slot")
    ]
    with cluster.client() as client:
        assert pool_that_answers(client, "rank-4", base, folders[4]) == "fixed"
        assert client.model("rank-4").push(folders[8]).number == 2
        assert pool_that_answers(client, "rank-4", base, folders[8]) == "small"
        assert pool_that_answers(client, "rank-32", base, folders[32]) == "large"
        assert replicas_by_pool(cluster)["fixed"][0].counters["slot_loads"] == 1

        limits = {b.id: (b.commit, [pool.max_rank for pool in b.pools]) for b in client.bases()}
        assert limits == {"tiny": ("", [32, 8, 256]), "acme/gated": (commit_of(other_base), [256])}
        assert "fixed set" in cluster.cli("bases").stdout
        theirs = models.make_adapter(other_base, tmp_path / "theirs", seed=1)
        with pytest.raises(lorafleet.InvalidRequestError, match="needs a base"):
            client.model("theirs").push(theirs)
        client.model("theirs").push(theirs, base="acme/gated")
        assert pool_that_answers(client, "theirs", other_base, theirs) == "g"

    # Retiring it, as the only gateway and two pools' only replicas are replaced.
    unconfirmed = cluster.deploy([tiny])
    assert_refused(unconfirmed, "retired_bases: [acme/gated]")
    assert "default/theirs@1" in unconfirmed.stdout
    assert "rank-" not in unconfirmed.stdout
    assert "g" in replicas_by_pool(cluster)
    large["slots"] = 4
    small |= {"slots": 4, "start_first": True}
    with load.running():
        assert_deploys(cluster.deploy([tiny], retired_bases=["acme/gated"]))
    last = replicas_by_pool(cluster)
    assert [name for name in last if last[name][0].id == after[name][0].id] == ["fixed"]
    with cluster.client() as client:
        with pytest.raises(lorafleet.ConfigurationError, match="made for acme/gated"):
            client.model("theirs").complete(PROMPT)
        assert pool_that_answers(client, "rank-8", base, folders[8]) == "small"

    # Another operator's key must not silently replace the fleet's.
    (cluster.data_dir / "admin.key").unlink()
    assert_refused(cluster.deploy([tiny], retired_bases=["acme/gated"]), "already has an admin key")

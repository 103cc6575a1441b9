import os

import psutil
import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import validate_config
from lorafleet_cluster.local import fleet


def config_with(*pools, **settings):
    return validate_config({"bases": [{"model": "a/b", "pools": list(pools)}], **settings})


@pytest.mark.parametrize(
    ("limit", "share"),
    [(None, 8), ("max 100000\n", 8), ("800000 100000\n", 2), ("50000 100000\n", 1)],
)
def test_replicas_share_the_cores_that_a_container_may_use(tmp_path, monkeypatch, limit, share):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(fleet, "CPU_LIMIT", tmp_path / "cpu.max")
    if limit:
        fleet.CPU_LIMIT.write_text(limit)
    config = fleet.share_cores(config_with({"max_replicas": 3}, {"cpus": 5}))
    assert [pool.cpus for pool in config.pools] == [share, 5]


@pytest.mark.parametrize("part", ["gateway", "intake", "pool"])
def test_node_labels_are_refused(part):
    labels = {"node_labels": {"zone": "a"}}
    config = config_with(labels) if part == "pool" else config_with({}, **{part: labels})
    with pytest.raises(ConfigurationError, match="Use --ray-address"):
        fleet.require_one_node(config)


@pytest.mark.parametrize(
    ("present", "remedy"), [({}, "has 0. Check the driver"), ({"GPU": 3.0}, "has 3. Lower")]
)
def test_too_few_devices(present, remedy):
    config = config_with({"hardware": "cuda", "replicas": 2, "tensor_parallel": 2})
    fleet.require_devices(config, {"GPU": 4.0})
    with pytest.raises(ConfigurationError, match=f"need 4 of the device GPU.*{remedy}"):
        fleet.require_devices(config, present)

from dataclasses import replace
from pathlib import Path

import pytest

from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.ray_compat import RunningDeployment
from lorafleet_cluster.serve import app
from lorafleet_cluster.serve.spec import FleetSpec
from lorafleet_deployments.config import Storage

NEW = RunningDeployment()
STORAGE = Storage("redis://r", "/blobs", {}, Path("/cache"))


def spec(pool=None, others=({"name": "q"},), base=None, storage=STORAGE, key="key", **settings):
    own = {"name": "p", "env": {"A": "1", "B": "2"}} | (pool or {})
    bases = [{"model": "a/b", "pools": [own, *others]} | (base or {})]
    return FleetSpec.of(FleetConfig(bases=bases, **settings), storage, key)


def version(before=NEW, **change):
    new = spec(**change)
    return app.pool_version(new, new.config.bases[0], new.config.pools[0], before)


def replaced(old, new):
    def every(spec):
        (base,) = spec.config.bases
        pools = {pool.name: app.pool_version(spec, base, pool, NEW) for pool in base.pools}
        others = {"gateway": app.gateway_version, "intake": app.intake_version}
        return pools | {name: of(spec, NEW) for name, of in others.items()}

    return {name for name, version in every(old).items() if every(new)[name] != version}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"pool": {"replicas": 2, "max_replicas": 9, "drain_s": 5, "start_first": True}}, set()),
        ({"pool": {"env": {"B": "2", "A": "1"}}}, set()),
        ({"retired_bases": ["c/d"], "data_dir": "/elsewhere"}, set()),
        ({"pool": {"slots": 2, "max_rank": 8}}, {"p"}),
        ({"others": [{"name": "q"}, {"name": "added"}]}, {"gateway"}),
        ({"gateway": {"replicas": 2}}, {"gateway"}),
        ({"http_port": 1}, {"gateway"}),
        ({"key": "another"}, {"gateway"}),
        ({"base": {"known_as": ["c/b"], "accept": ["other-base"]}}, set()),
        ({"base": {"revision": "v2"}}, {"p", "q", "intake"}),
        ({"storage": replace(STORAGE, redis_url="redis://s")}, {"p", "q", "intake", "gateway"}),
    ],
)
def test_a_change_replaces_only_those_that_need_it(change, expected):
    assert replaced(spec(), spec(**change)) == expected


def test_a_new_hub_token_replaces_those_that_download(monkeypatch):
    monkeypatch.setenv("TOKEN", "old")
    old = spec(base={"token_env": "TOKEN"})
    monkeypatch.setenv("TOKEN", "new")
    assert replaced(old, spec(base={"token_env": "TOKEN"})) == {"p", "q", "intake"}


def test_a_renewed_certificate_replaces_the_gateways(tmp_path):
    tls = {"cert_file": tmp_path / "certificate", "key_file": tmp_path / "key"}
    assert replaced(spec(tls=tls), spec(tls=tls)) == set()  # this node need not have it
    tls["cert_file"].write_text("old")
    old = spec(tls=tls)
    tls["cert_file"].write_text("new")
    assert replaced(old, spec(tls=tls)) == {"gateway"}


def test_a_failed_pool_is_tried_again_and_then_left_alone():
    retry = version(RunningDeployment(version(), has_failed=True))
    assert retry != version()
    assert version(RunningDeployment(retry, has_failed=True)) != retry
    assert version(RunningDeployment(retry)) == retry


def test_undoing_a_failed_change_keeps_the_replicas_that_survived_it():
    assert version(RunningDeployment(version(pool={"slots": 2}), has_failed=True)) == version()

import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import validate_config
from lorafleet_cluster.local.redis_server import find_redis, running_redis
from lorafleet_cluster.serve import preflight
from tests.catalog import add_version
from tests.fleet import free_ports


def config_with(*pools):
    return validate_config({"bases": [{"model": "b", "pools": list(pools)}]})


async def test_a_redis_that_is_too_old_is_refused_and_left_empty(store, redis_url, monkeypatch):
    await store.flushall()
    monkeypatch.setattr(preflight, "MIN_REDIS_VERSION", 99)
    with pytest.raises(ConfigurationError, match=r"99.0 or newer, and this one is \d+\.\d+"):
        await preflight.connect(redis_url)
    assert await store.dbsize() == 0


async def test_a_redis_in_cluster_mode_is_refused(tmp_path):
    (program := tmp_path / "clustered").write_text(
        f'#!/bin/sh\nexec {find_redis()} "$@" --cluster-enabled yes --bind 127.0.0.1 '
        f"--cluster-port {free_ports(1)[0]}\n"
    )
    program.chmod(0o755)
    with (
        running_redis(str(program), tmp_path, tmp_path / "r") as url,
        pytest.raises(ConfigurationError, match="cluster mode"),
    ):
        await preflight.connect(url)


async def test_a_redis_that_would_evict_the_catalog_is_named(store):
    said = []
    await preflight.check_durability(store, said.append)
    assert said == []
    await store.config_set("maxmemory-policy", "allkeys-lru")
    try:
        await preflight.check_durability(store, said.append)
    finally:
        await store.config_set("maxmemory-policy", "noeviction")
    assert "Set `maxmemory-policy noeviction`" in said[0]


async def test_adapters_that_would_not_be_served_are_listed(store):
    await add_version(store, "fits", "1")
    await add_version(store, "wide", "2", rank=9)
    await add_version(store, "orphan", "3", base="gone")
    said = []
    assert await preflight.check_catalog(config_with({"max_rank": 8}), store, said.append) == {
        "gone"
    }
    assert {line.split()[0] for line in said[1].splitlines()} == {"t/wide@1", "t/orphan@1"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"adapters": ["t/a@2"]}, "has no such adapter"),
        ({"max_rank": 1}, "cannot serve t/a@1"),
        ({"adapters": ["t/a@1", "t/c@1"], "host_cache": 150}, "to 200 or more"),
    ],
)
async def test_a_fixed_set_must_exist_and_fit(store, settings, cause):
    for name in "ac":
        await add_version(store, name, name, rank=2, size_bytes=100)
    with pytest.raises(ConfigurationError, match=cause):
        await preflight.check_catalog(
            config_with({"adapters": ["t/a@1"]} | settings), store, pytest.fail
        )

import asyncio
import traceback

import pytest

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_cluster.local.redis_server import find_redis, running_redis
from lorafleet_cluster.serve import builder
from lorafleet_store.tenants.api_keys import hash_key
from tests.catalog import add_version
from tests.fleet import wait_until


@pytest.fixture
def settings(store, redis_url, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAFLEET_REDIS_URL", redis_url)
    monkeypatch.setenv("LORAFLEET_ADMIN_KEY", "hush-key")
    monkeypatch.setenv("ACME_TOKEN", "hush-token")
    return {"bases": [{"model": "a/b", "token_env": "ACME_TOKEN"}], "blob_store": str(tmp_path)}


def refusal(settings, kind=ConfigurationError):
    with pytest.raises(kind) as caught:
        builder.checked_spec(settings)
    assert "hush" not in "".join(traceback.format_exception(caught.value))
    return str(caught.value)


def test_the_secrets_come_from_the_environment(settings, redis_url):
    spec = builder.checked_spec(settings)
    assert spec.storage.redis_url == redis_url
    assert (spec.admin_key_hash, spec.hub_tokens) == (hash_key("hush-key"), {"a/b": "hush-token"})
    assert "hush" not in repr(spec)


@pytest.mark.parametrize("name", ["LORAFLEET_REDIS_URL", "LORAFLEET_ADMIN_KEY", "ACME_TOKEN"])
def test_a_missing_secret_is_named(settings, monkeypatch, name):
    monkeypatch.delenv(name)
    assert name in refusal(settings)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"redis_url": "redis://:hush@127.0.0.1"}, "Leave out `redis_url`"),
        ({"blob_store": None}, "`blob_store`"),
        ({"cache_dir": "here"}, "absolute path"),
        ({"bases": [{"model": "a/b", "pools": [{"slot": 2}]}]}, "bases.0.pools.0.slot: Not"),
        ({"bases": [{"model": "a/b", "pools": [{"adapters": ["x@1"]}]}]}, "no such adapter"),
    ],
)
def test_a_wrong_setting_is_named(settings, change, cause):
    assert cause in refusal(settings | change)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hush/hush@127.0.0.1:1", "Percent-encode"),
        ("http://:hush@127.0.0.1:1", "redis_url: write it as redis://"),
        ("unix://nobody:hush@{socket}", "refuses the user or password"),
    ],
)
def test_a_wrong_redis_url_is_not_quoted(settings, redis_url, monkeypatch, url, cause):
    monkeypatch.setenv("LORAFLEET_REDIS_URL", url.format(socket=redis_url.removeprefix("unix://")))
    assert cause in refusal(settings)


async def test_dropping_a_base_that_has_adapters_must_be_confirmed(settings, store):
    for number in range(30):
        await add_version(store, f"a{number:02}", f"digest{number}", base="old")
    lines = (await asyncio.to_thread(refusal, settings)).splitlines()
    assert "Its base is old" in lines[builder.MAX_WARNING_LINES - 1]
    assert len(lines) == builder.MAX_WARNING_LINES + 2
    assert "retired_bases: [old]" in lines[-1]
    await asyncio.to_thread(builder.checked_spec, settings | {"retired_bases": ["old"]})


async def test_it_waits_for_a_redis_that_is_starting(settings, tmp_path, monkeypatch, caplog):
    socket = tmp_path / "r"
    monkeypatch.setenv("LORAFLEET_REDIS_URL", f"unix://{socket}")
    monkeypatch.setattr(builder, "RETRY_INTERVAL_S", 0.01)
    monkeypatch.setattr(builder.logger, "handlers", [caplog.handler])
    checking = asyncio.get_running_loop().run_in_executor(None, builder.checked_spec, settings)
    wait_until(lambda: "Waiting for Redis" in caplog.text)
    with running_redis(find_redis(), tmp_path / "redis", socket) as url:
        assert (await checking).storage.redis_url == url


def test_it_does_not_wait_for_ever(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAFLEET_REDIS_URL", f"unix://:hush@{tmp_path}/r")
    monkeypatch.setattr(builder, "REDIS_WAIT_S", 0)
    assert "Check LORAFLEET_REDIS_URL" in refusal(settings, UnavailableError)

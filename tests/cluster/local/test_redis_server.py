import os
import signal

import psutil
import pytest
import redis

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.local import redis_server
from lorafleet_cluster.local.redis_server import find_redis, running_redis


def script(file, text):
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)
    return str(file)


def test_a_redis_that_is_too_old_is_passed_over_or_named(tmp_path, monkeypatch):
    old = script(tmp_path / "bin/redis-server", "echo Redis server v=6.2.6 sha=21d37acc:1")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(redis_server, "SBIN", str(tmp_path / "sbin"))
    with pytest.raises(ConfigurationError, match=f"7.0 or newer, and {old} is older"):
        find_redis()
    new = script(tmp_path / "sbin/redis-server", "echo Redis server v=10.0.0 sha=00000000:0")
    assert find_redis() == new


def test_it_starts_under_a_locale_that_is_not_installed(tmp_path, monkeypatch):
    """The script refuses as Redis 7.2 does, whichever one is installed."""
    strict = script(tmp_path / "strict", f'[ "$LC_ALL" != xx_XX ] && exec {find_redis()} "$@"')
    monkeypatch.setitem(os.environ, "LC_ALL", "xx_XX")
    with running_redis(strict, tmp_path, tmp_path / "r") as url, redis.from_url(url) as client:
        assert client.config_get("appendfsync") == {"appendfsync": "always"}
    assert not (tmp_path / "r").exists()  # it has stopped


def test_it_outlasts_the_signals_that_a_supervisor_sends_to_every_process(tmp_path):
    earlier = set(psutil.Process().children(recursive=True))
    with (
        running_redis(find_redis(), tmp_path, tmp_path / "r") as url,
        redis.from_url(url) as client,
    ):
        for process in set(psutil.Process().children(recursive=True)) - earlier:
            process.terminate()
            process.send_signal(signal.SIGHUP)
        client.blpop("nothing", timeout=0.3)  # Redis acts on a signal within a tenth of a second
    assert not (tmp_path / "r").exists()


def test_a_failed_start_quotes_the_log(tmp_path):
    broken = script(tmp_path / "broken", "echo Bad file format; exit 1")
    with (
        pytest.raises(ConfigurationError, match=r"redis.log ends:\nBad file format"),
        running_redis(broken, tmp_path, tmp_path / "r"),
    ):
        pass

"""A replica's start as a whole, with an engine that only compiles."""

import hashlib
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.config import BaseSource, Storage
from lorafleet_deployments.engines.registry import EngineSpec
from lorafleet_deployments.replica.deployment import Replica
from lorafleet_deployments.runtime import identity, logs
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.fleet.starts import Starts
from tests.deployments.test_pinning import TINY

pytestmark = pytest.mark.slow


@pytest.fixture
def compiles(monkeypatch):
    def start(spec, settings):
        if not (kernel := Path(os.environ["TRITON_CACHE_DIR"], "kernel")).exists():
            compiles()
            kernel.parent.mkdir()
            kernel.touch()
        return mock.AsyncMock(limits=ReplicaLimits(1, 1, 64), counters=dict)

    compiles = mock.Mock()
    monkeypatch.setattr(EngineSpec, "start", start)
    return compiles


@pytest.fixture
def run_pod(store, redis_url, tmp_path, monkeypatch):
    source = BaseSource(model=str(TINY), pools=[{"name": "p"}])
    storage = Storage(redis_url, str(tmp_path / "blobs"), {}, tmp_path / "own")
    variables = {"LORAFLEET_STARTUP_CACHE": "shared", logs.LOG_FILE_VARIABLE: "log"}
    variables = {name: str(tmp_path / value) for name, value in variables.items()}
    monkeypatch.setattr(identity, "cluster_id", lambda: "c")
    monkeypatch.setattr(identity, "replica_id", lambda: "r")
    monkeypatch.setattr(logs, "configure", mock.Mock())  # which leaves the log to pytest

    async def run_pod():
        shutil.rmtree(storage.cache_dir, ignore_errors=True)
        with mock.patch.dict(os.environ, variables):
            os.environ.pop("TRITON_CACHE_DIR", None)
            # Serve awaits both of these. Python would call the second again, with no loop.
            replica = Replica.__new__(type("Once", (Replica,), {"__del__": lambda self: None}))
            try:
                await replica.__init__(source, source.pools[0], storage, None)
            finally:
                await Replica.__del__(replica)

    return run_pod


async def test_a_second_pod_neither_compiles_nor_hashes(run_pod, compiles):
    await run_pod()
    with mock.patch.object(hashlib, "file_digest", wraps=hashlib.file_digest) as reads:
        await run_pod()
    assert (compiles.call_count, reads.call_count) == (1, 0)


async def test_a_failure_reaches_the_gateways_and_the_log(run_pod, compiles, store, caplog):
    compiles.side_effect = ConfigurationError("No room.")
    with pytest.raises(ConfigurationError):
        await run_pod()
    (start,) = await Starts(store, "c").current("p")
    assert (start.stage, start.error) == ("loading and compiling the model", "No room.")
    assert "Could not start: No room." in caplog.messages

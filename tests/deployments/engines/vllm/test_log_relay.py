"""What reaches the fleet's log from vLLM's processes."""

import json
import logging
import os
from unittest import mock

import pytest

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.vllm import log_relay
from lorafleet_deployments.engines.vllm.engine import VllmEngine
from lorafleet_deployments.runtime import logs
from tests.deployments.engines.harness import engine_settings

pytestmark = pytest.mark.usefixtures("forked_ranks")


@pytest.fixture
def log(tmp_path):
    variables = {
        logs.LOG_FILE_VARIABLE: str(tmp_path / "log"),
        logs.SOURCE_VARIABLE: '{"instance": "r1"}',
    }
    with mock.patch.dict(os.environ, variables):
        yield tmp_path / "log"


@pytest.fixture
def core_logger(log):
    logger, relay = logging.Logger("vllm.v1.engine.core"), log_relay.LogRelay()
    logger.addHandler(relay)
    yield logger
    relay.close()


@pytest.mark.slow
def test_a_ranks_own_error_is_the_cause_and_is_in_the_log(base, log, monkeypatch):
    worker = "tests.deployments.engines.vllm.failing_rank.SecondRankRunsOut"
    monkeypatch.setenv("LORAFLEET_VLLM_CPU_WORKER", worker)
    cause = r"OutOfMemoryError: Tried to allocate 7 GiB\. \(in VllmWorker-1\)"
    with pytest.raises(ConfigurationError, match=cause):
        VllmEngine(engine_settings(base, tensor_parallel=2))
    lines = map(json.loads, log.read_text().splitlines())
    (line,) = (line for line in lines if "7 GiB" in line.get("traceback", ""))
    assert (line["instance"], line["vllm_process"]) == ("r1", "VllmWorker-1")


def test_a_rank_that_is_killed_is_said_to_be(core_logger):
    with log_relay.watching_start():
        gone = Exception("WorkerProc initialization failed due to an exception in a background")
        core_logger.error("EngineCore failed to start.", exc_info=gone)
        assert "lack of host memory" in log_relay.cause_of_failure(RuntimeError())


def test_once_vllm_has_started_nothing_is_copied_that_could_quote_a_prompt(core_logger, log):
    prompt = "swordfish"
    with log_relay.watching_start():
        core_logger.warning("Compiling %s", "kernels")
    core_logger.error("Dumping %s", prompt)
    try:
        int(prompt)
    except ValueError:
        core_logger.exception("Failed on %s", prompt)
    early, late = map(json.loads, log.read_text().splitlines())
    assert early["message"] == "Compiling kernels"
    assert late["message"].endswith("int(prompt)\nValueError")
    assert prompt not in log.read_text()

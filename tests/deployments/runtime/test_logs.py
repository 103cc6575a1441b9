import json
import logging
import os

import pytest
from opentelemetry.trace import INVALID_SPAN

from lorafleet.errors import LorafleetError
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_deployments.runtime import logs

logger = logging.getLogger("lorafleet_deployments.anything")


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv(logs.SOURCE_VARIABLE, "{}")  # so that it is put back

    def start(path):
        monkeypatch.setenv(logs.LOG_FILE_VARIABLE, str(path))
        logs.configure("replica", "r1")

    yield start
    for package in map(logging.getLogger, logs.OUR_PACKAGES):
        for handler in package.handlers:
            handler.close()
        package.handlers, package.propagate = [], True
        package.setLevel(logging.NOTSET)


def test_each_event_is_one_line_whatever_its_text(start, tmp_path):
    start(file := tmp_path / "log")
    with logs.request_context("abc", INVALID_SPAN):
        logger.warning("Of %s", 'two\n{"lines": "\udc80"}')
    logger.info("Later")
    first, second = map(json.loads, file.read_text().splitlines())
    assert first.pop("time") <= second["time"]
    assert first == {
        "level": "WARNING",
        "logger": "lorafleet_deployments.anything",
        "message": 'Of two\n{"lines": "\udc80"}',
        "component": "replica",
        "instance": "r1",
        "request_id": "abc",
    }
    assert "request_id" not in second


def test_an_internal_error_is_found_by_the_callers_id_and_quotes_no_prompt(start, tmp_path):
    start(file := tmp_path / "log")
    prompt = "swordfish"
    with (
        pytest.raises(LorafleetError, match="under abc"),
        logs.request_context("abc", INVALID_SPAN),
        sanitize_errors(),
    ):
        int(prompt)
    line = json.loads(file.read_text())
    assert line["request_id"] == "abc"
    assert line["message"].endswith("int(prompt)\nValueError")
    assert prompt not in file.read_text()


def test_nor_is_a_prompt_quoted_where_there_is_no_file(caplog):
    prompt = "swordfish"
    with pytest.raises(LorafleetError), sanitize_errors():
        int(prompt)
    assert "ValueError" in caplog.text
    assert prompt not in caplog.text


def test_it_writes_to_a_pipe_as_a_containers_output_is(start):
    reading, writing = os.pipe()
    with open(reading) as output, open(writing):  # noqa: PTH123 (they are descriptors)
        start(f"/dev/fd/{writing}")
        logger.info("Hello")
        assert json.loads(output.readline())["message"] == "Hello"


def test_it_follows_a_file_that_is_rotated(start, tmp_path):
    start(file := tmp_path / "log")
    file.rename(tmp_path / "log.1")
    logger.info("Hello")
    assert json.loads(file.read_text())["message"] == "Hello"


def test_a_file_that_cannot_be_written_loses_no_line(start, tmp_path, capsys):
    start(tmp_path / "missing" / "log")
    logger.info("Hello")
    warning, line = map(json.loads, capsys.readouterr().err.splitlines())
    assert "LORAFLEET_LOG_FILE cannot be written" in warning["message"]
    assert line["message"] == "Hello"


def test_a_failed_start_is_logged_with_its_cause(start, tmp_path):
    start(file := tmp_path / "log")
    with pytest.raises(ValueError, match="port"), logs.logging_failed_start():
        int("port")
    line = json.loads(file.read_text())
    assert line["message"].startswith("Could not start: ValueError: invalid literal")
    assert 'int("port")' in line["traceback"]

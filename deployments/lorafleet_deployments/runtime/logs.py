"""Structured logging: a line of JSON for each event, in the file that LORAFLEET_LOG_FILE names."""

import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from logging.handlers import WatchedFileHandler
from typing import Any

from opentelemetry.trace import Span, format_trace_id
from pythonjsonlogger.json import JsonFormatter

from lorafleet.errors import LorafleetError

logger = logging.getLogger(__name__)

LOG_FILE_VARIABLE = "LORAFLEET_LOG_FILE"
SOURCE_VARIABLE = "LORAFLEET_LOG_SOURCE"  # passes a process's ids on to those that it starts
OUR_PACKAGES = ("lorafleet_cluster", "lorafleet_deployments", "lorafleet_store")

_request_ids: ContextVar[dict[str, str] | None] = ContextVar("request_ids", default=None)


def configure(component: str, instance: str) -> None:
    """Send our packages' logs to the log file, as JSON.

    If no file is named, warnings go to Ray's logs as plain text.
    """
    if not os.environ.get(LOG_FILE_VARIABLE):
        return
    os.environ[SOURCE_VARIABLE] = json.dumps({"component": component, "instance": instance})
    failure = None
    try:
        handler = open_log_file()
    except OSError as error:
        handler, failure = logging.StreamHandler(sys.stderr), error
        handler.setFormatter(_JsonLines())
    for package in map(logging.getLogger, OUR_PACKAGES):
        package.handlers, package.propagate = [handler], False
        package.setLevel(logging.INFO)
    if failure:
        logger.warning("Logging here, as %s cannot be written: %s", LOG_FILE_VARIABLE, failure)


def open_log_file() -> logging.Handler:
    """Return a handler that writes JSON to the log file, or does nothing if none is named."""
    if not (path := os.environ.get(LOG_FILE_VARIABLE)):
        return logging.NullHandler()
    handler = WatchedFileHandler(path, encoding="utf-8")
    handler.setFormatter(_JsonLines())
    return handler


@contextmanager
def logging_failed_start(stderr: Callable[[], str] | None = None) -> Iterator[None]:
    """Log an error that ends a deployment's start. Serve would put it only in Ray's own files.

    `stderr` gives what the process has printed. No request has come yet, so it quotes no prompt.
    """
    try:
        yield
    except Exception as error:
        if os.environ.get(LOG_FILE_VARIABLE):
            printed = {"stderr": stderr()} if stderr else {}
            logger.exception("Could not start: %s", describe_error(error), extra=printed)
        raise


def describe_error(error: BaseException) -> str:
    """Return an error's message, after its type unless it is one of ours."""
    return str(error) if isinstance(error, LorafleetError) else f"{type(error).__name__}: {error}"


@contextmanager
def request_context(request_id: str, span: Span) -> Iterator[None]:
    """Add the request and trace ids to the log lines of this task, and of tasks that it starts."""
    ids = {"request_id": request_id}
    if trace_id := span.get_span_context().trace_id:
        ids["trace_id"] = format_trace_id(trace_id)
    token = _request_ids.set(ids)
    try:
        yield
    finally:
        _request_ids.reset(token)


def current_request_id() -> str | None:
    return (_request_ids.get() or {}).get("request_id")


def redacted_traceback(error: BaseException) -> str:
    """Format an error's frames and type, but not its message, which may quote a prompt."""
    return "".join([*traceback.format_tb(error.__traceback__), type(error).__qualname__])


class _JsonLines(JsonFormatter):
    """Formats a record as JSON, with the ids of its process and its request."""

    def __init__(self) -> None:
        super().__init__(
            ["levelname", "name", "message"],
            rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
            static_fields=json.loads(os.environ.get(SOURCE_VARIABLE, "{}")),
            timestamp="time",
        )

    def process_log_record(self, fields: dict[str, Any]) -> dict[str, Any]:
        fields.pop("vllm_process_name", None)  # importing vLLM adds it to every record
        return fields | (_request_ids.get() or {})

"""Structured logging: a line of JSON for each event, in the file that LORAFLEET_LOG_FILE names."""

import logging
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from logging.handlers import WatchedFileHandler
from typing import Any

from opentelemetry.trace import Span, format_trace_id
from pythonjsonlogger.json import JsonFormatter

logger = logging.getLogger(__name__)

LOG_FILE_VARIABLE = "LORAFLEET_LOG_FILE"
OUR_PACKAGES = ("lorafleet_cluster", "lorafleet_deployments", "lorafleet_store")

_request_ids: ContextVar[dict[str, str] | None] = ContextVar("request_ids", default=None)


def configure(component: str, instance: str) -> None:
    """Send our packages' logs to the log file, as JSON.

    If no file is named, warnings go to Ray's logs as plain text.
    """
    if not (path := os.environ.get(LOG_FILE_VARIABLE)):
        return
    failure = None
    try:
        handler: logging.Handler = WatchedFileHandler(path, encoding="utf-8")
    except OSError as error:
        handler, failure = logging.StreamHandler(sys.stderr), error
    handler.setFormatter(_JsonLines({"component": component, "instance": instance}))
    for package in map(logging.getLogger, OUR_PACKAGES):
        package.handlers, package.propagate = [handler], False
        package.setLevel(logging.INFO)
    if failure:
        logger.warning("Logging here, as %s cannot be written: %s", LOG_FILE_VARIABLE, failure)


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

    def __init__(self, source: dict[str, str]) -> None:
        super().__init__(
            ["levelname", "name", "message"],
            rename_fields={"levelname": "level", "name": "logger", "exc_info": "traceback"},
            static_fields=source,
            timestamp="time",
        )

    def process_log_record(self, fields: dict[str, Any]) -> dict[str, Any]:
        fields.pop("vllm_process_name", None)  # importing vLLM adds it to every record
        return fields | (_request_ids.get() or {})

"""Watches each request from its first byte to its last, and tells how it ended."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.trace import Span, SpanKind, StatusCode

from lorafleet.errors import BY_REASON, LorafleetError
from lorafleet_cluster.gateway.failures import for_the_caller
from lorafleet_cluster.gateway.observing.request_metrics import RequestMetrics
from lorafleet_cluster.gateway.observing.summary import Listener, Summary
from lorafleet_cluster.gateway.observing.watch import Watch
from lorafleet_deployments.observing.logs import about_request
from lorafleet_deployments.observing.tracing import Tracing, traceparent_of

logger = logging.getLogger(__name__)

OUR_FAULTS = {reason.lower() for reason, kind in BY_REASON.items() if kind.http_status >= 500}


class Observer:
    def __init__(self, metrics: RequestMetrics, tracing: Tracing, listener: Listener) -> None:
        self._metrics = metrics
        self._tracing = tracing
        self._listener = listener

    @contextmanager
    def watching(self, request_id: str, traceparent: str) -> Iterator[Watch]:
        """Lets only a LorafleetError out. `traceparent` is the caller's header, or empty."""
        span = self._tracing.start_span("request", SpanKind.SERVER, traceparent)
        watch = Watch(request_id, traceparent_of(span), self._metrics, self._listener)
        with about_request(request_id, span):
            try:
                with for_the_caller():
                    yield watch
            except LorafleetError as error:
                watch.note_failure(error)
                raise
            finally:
                summary = watch.summary()
                _end(span, summary)
                _log(summary)
                self._metrics.count_request(summary)
                self._listener.note(summary)


def _log(summary: Summary) -> None:
    if logger.isEnabledFor(logging.INFO):
        logger.info("request", extra=_fields(summary))


def _end(span: Span, summary: Summary) -> None:
    if span.is_recording():
        span.set_attributes({f"lorafleet.{name}": v for name, v in _fields(summary).items()})
        if summary.outcome in OUR_FAULTS:
            span.set_status(StatusCode.ERROR, summary.outcome)
    span.end()


def _fields(summary: Summary) -> dict[str, Any]:
    fields = vars(summary) | {f"{stage}_s": s for stage, s in summary.seconds.items()}
    fields["request_id"] = fields.pop("id")
    del fields["seconds"], fields["started"]
    return {
        name: round(value, 6) if isinstance(value, float) else value
        for name, value in fields.items()
        if value not in (None, "")
    }

"""Follows one request through the gateway, for its metrics, its span and its summary."""

import logging
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any

from opentelemetry.trace import Span, SpanKind, StatusCode

from lorafleet.errors import (
    BY_REASON,
    CorruptDataError,
    LorafleetError,
    OverloadedError,
    UnavailableError,
)
from lorafleet_cluster.gateway.access.resolver import ResolvedModel
from lorafleet_cluster.gateway.errors import sanitize_errors
from lorafleet_cluster.gateway.routing.failover import Delivery
from lorafleet_cluster.gateway.telemetry.request_metrics import (
    OK,
    RequestListener,
    RequestMetrics,
    RequestSummary,
)
from lorafleet_deployments.runtime.logs import request_context
from lorafleet_deployments.runtime.tracing import Tracing, traceparent_of

logger = logging.getLogger(__name__)

Deliveries = AsyncGenerator[Delivery, None]


class Watch:
    def __init__(
        self, request_id: str, traceparent: str, metrics: RequestMetrics, listener: RequestListener
    ) -> None:
        self.id = request_id
        self.traceparent = traceparent  # for the replicas' spans
        self._metrics = metrics
        self._listener = listener
        self._known = RequestSummary(request_id, time.time())
        self._start = time.monotonic()

    def note_tenant(self, tenant: str) -> None:
        self._known = replace(self._known, tenant=tenant)

    def note_model(self, model: ResolvedModel) -> None:
        self._known = replace(self._known, model=model.label, base=model.base.id)

    def note_prompts(self, num_tokens: int) -> None:
        self._known = replace(self._known, prompt_tokens=num_tokens)

    def note_success(self) -> None:
        self._known = replace(self._known, outcome=OK)

    def note_failure(self, error: LorafleetError) -> None:
        self._known = replace(self._known, outcome=error.reason.lower())
        self._metrics.count_refusal(self._known.base, error)
        if error.http_status >= 500 and not isinstance(error, OverloadedError):
            # Only these kinds are all our own words. An engine's may quote the request.
            is_ours = isinstance(error, CorruptDataError | UnavailableError)
            logger.warning("A request failed: %s", error if is_ours else self._known.outcome)

    def note_resume(self, failed_pool: str) -> None:
        self._known = replace(self._known, resumes=self._known.resumes + 1)
        self._metrics.count_resume(failed_pool)

    def summary(self) -> RequestSummary:
        return replace(self._known, total_s=time.monotonic() - self._start)

    async def following(self, deliveries: Deliveries) -> Deliveries:
        """One answer's, timed as they arrive, however slowly the caller reads."""
        last, last_time, num_tokens = None, 0.0, 0
        try:
            async with aclosing(deliveries):
                async for delivery in deliveries:
                    now, num_new = time.monotonic(), len(delivery.reply.output.tokens)
                    if last:
                        self._metrics.time_tokens(delivery, now - last_time)
                    else:
                        self._note_first(delivery, now - self._start)
                    self._note_tokens("output", num_new)
                    num_tokens += num_new
                    last, last_time = delivery, now
                    yield delivery
        finally:
            if last:
                self._note_last(last, num_tokens)

    def _note_tokens(self, kind: str, num_tokens: int) -> None:
        self._metrics.count_tokens(self._known.base, kind, num_tokens)
        self._listener.note_tokens(self._known.tenant, kind, num_tokens)

    def _note_first(self, delivery: Delivery, after_s: float) -> None:
        self._metrics.time_first_token(delivery, after_s)
        if self._known.first_token_s is None:
            self._known = replace(self._known, first_token_s=after_s)
            self._note_tokens("prompt", self._known.prompt_tokens)

    def _note_last(self, delivery: Delivery, num_tokens: int) -> None:
        self._metrics.count_answer(delivery)
        self._known = replace(
            self._known,
            output_tokens=self._known.output_tokens + num_tokens,
            pool=delivery.dispatch.pool.name,
            replica=delivery.reply.replica,
            tier=delivery.reply.tier,
            seconds=delivery.seconds,
        )


# Watches each request from its first byte to its last, and tells how it ended.


OUR_FAULTS = {reason.lower() for reason, kind in BY_REASON.items() if kind.http_status >= 500}


class Observer:
    def __init__(
        self, metrics: RequestMetrics, tracing: Tracing, listener: RequestListener
    ) -> None:
        self._metrics = metrics
        self._tracing = tracing
        self._listener = listener

    @contextmanager
    def watching(self, request_id: str, traceparent: str) -> Iterator[Watch]:
        """Lets only a LorafleetError out. `traceparent` is the caller's header, or empty."""
        span = self._tracing.start_span("request", SpanKind.SERVER, traceparent)
        watch = Watch(request_id, traceparent_of(span), self._metrics, self._listener)
        with request_context(request_id, span):
            try:
                with sanitize_errors():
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


def _log(summary: RequestSummary) -> None:
    if logger.isEnabledFor(logging.INFO):
        logger.info("request", extra=_fields(summary))


def _end(span: Span, summary: RequestSummary) -> None:
    if span.is_recording():
        span.set_attributes({f"lorafleet.{name}": v for name, v in _fields(summary).items()})
        if summary.outcome in OUR_FAULTS:
            span.set_status(StatusCode.ERROR, summary.outcome)
    span.end()


def _fields(summary: RequestSummary) -> dict[str, Any]:
    fields = vars(summary) | {f"{stage}_s": s for stage, s in summary.seconds.items()}
    fields["request_id"] = fields.pop("id")
    del fields["seconds"], fields["started"]
    return {
        name: round(value, 6) if isinstance(value, float) else value
        for name, value in fields.items()
        if value not in (None, "")
    }

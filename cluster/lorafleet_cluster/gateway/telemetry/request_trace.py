"""Follows each request through the gateway, for its metrics, its span and its log line."""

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
from lorafleet_cluster.gateway.routing.dispatcher import RoutedOutput
from lorafleet_cluster.gateway.telemetry.request_metrics import (
    OK,
    RequestListener,
    RequestMetrics,
    RequestSummary,
)
from lorafleet_deployments.runtime.logs import request_context
from lorafleet_deployments.runtime.tracing import Tracing, traceparent_of

logger = logging.getLogger(__name__)

Outputs = AsyncGenerator[RoutedOutput, None]


class RequestTrace:
    """Gathers what happens to one request into its `RequestSummary`."""

    def __init__(
        self, request_id: str, traceparent: str, metrics: RequestMetrics, listener: RequestListener
    ) -> None:
        self.id = request_id
        self.traceparent = traceparent  # for the replicas' spans
        self._metrics = metrics
        self._listener = listener
        self._summary = RequestSummary(request_id, time.time())
        self._start = time.monotonic()

    def record_client_request_id(self, request_id: str) -> None:
        if request_id:
            self._summary = replace(self._summary, client_request_id=request_id)

    def record_tenant(self, tenant: str) -> None:
        self._summary = replace(self._summary, tenant=tenant)

    def record_background(self) -> None:
        self._summary = replace(self._summary, is_background=True)

    def record_model(self, model: ResolvedModel) -> None:
        self._summary = replace(self._summary, model=model.label, base=model.base.id)

    def record_prompts(self, num_tokens: int) -> None:
        self._summary = replace(self._summary, prompt_tokens=num_tokens)

    def record_success(self) -> None:
        self._summary = replace(self._summary, outcome=OK)

    def record_failure(self, error: LorafleetError) -> None:
        self._summary = replace(self._summary, outcome=error.reason.lower())
        if not self._summary.is_background:
            self._metrics.count_refusal(self._summary.base, error)
        if error.http_status >= 500 and not isinstance(error, OverloadedError):
            # Only these kinds are all our own words. An engine's may quote the request.
            is_ours = isinstance(error, CorruptDataError | UnavailableError)
            logger.warning("A request failed: %s", error if is_ours else self._summary.outcome)

    def record_resume(self, failed_pool: str) -> None:
        self._summary = replace(self._summary, resumes=self._summary.resumes + 1)
        self._metrics.count_resume(failed_pool)

    def summary(self) -> RequestSummary:
        return replace(self._summary, total_s=time.monotonic() - self._start)

    async def record_outputs(self, outputs: Outputs) -> Outputs:
        """Passes one answer's outputs on, and times them as they arrive."""
        last, last_time, num_tokens = None, 0.0, 0
        try:
            async with aclosing(outputs):
                async for routed in outputs:
                    now, num_new = time.monotonic(), len(routed.reply.output.tokens)
                    if not last:
                        self._record_first(routed, now - self._start)
                    elif not self._summary.is_background:
                        self._metrics.time_tokens(routed, now - last_time)
                    self._record_tokens("output", num_new)
                    num_tokens += num_new
                    last, last_time = routed, now
                    yield routed
        finally:
            if last:
                self._record_last(last, num_tokens)

    def _record_tokens(self, kind: str, num_tokens: int) -> None:
        self._metrics.count_tokens(self._summary.base, kind, num_tokens)
        self._listener.note_tokens(self._summary.tenant, kind, num_tokens)

    def _record_first(self, routed: RoutedOutput, after_s: float) -> None:
        if not self._summary.is_background:
            self._metrics.time_first_token(routed, after_s)
        if self._summary.first_token_s is None:
            self._summary = replace(self._summary, first_token_s=after_s)
            self._record_tokens("prompt", self._summary.prompt_tokens)

    def _record_last(self, routed: RoutedOutput, num_tokens: int) -> None:
        if not self._summary.is_background:
            self._metrics.count_answer(routed)
        self._summary = replace(
            self._summary,
            output_tokens=self._summary.output_tokens + num_tokens,
            pool=routed.pool.name,
            replica=routed.reply.replica,
            tier=routed.reply.tier,
            seconds=routed.seconds,
        )


OUR_FAULTS = {reason.lower() for reason, kind in BY_REASON.items() if kind.http_status >= 500}


class RequestTracer:
    def __init__(
        self, metrics: RequestMetrics, tracing: Tracing, listener: RequestListener
    ) -> None:
        self._metrics = metrics
        self._tracing = tracing
        self._listener = listener

    @contextmanager
    def trace(self, request_id: str, traceparent: str) -> Iterator[RequestTrace]:
        """Traces a request, and reports how it ended. Lets only a LorafleetError out.

        `traceparent` is the caller's header, or empty.
        """
        span = self._tracing.start_span("request", SpanKind.SERVER, traceparent)
        trace = RequestTrace(request_id, traceparent_of(span), self._metrics, self._listener)
        with request_context(request_id, span):
            try:
                with sanitize_errors():
                    yield trace
            except LorafleetError as error:
                trace.record_failure(error)
                raise
            finally:
                summary = trace.summary()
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
        if value not in (None, "") and value is not False
    }

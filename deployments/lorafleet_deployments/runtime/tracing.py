"""Per-stage timing of requests, and OpenTelemetry spans."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from opentelemetry.context import Context
from opentelemetry.trace import (
    INVALID_SPAN,
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

Stage = Literal["queued", "slot_wait", "fetch", "load", "prefill", "decode"]

ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
W3C = TraceContextTextMapPropagator()


class StageTimer:
    """Adds up the time that a request spends in each stage on a replica."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = {}
        self._since = time.monotonic()
        self._periods: list[tuple[Stage, float, float]] = []  # a stage, its start and its end

    def end(self, stage: Stage) -> None:
        """Count all the time since the last call towards this stage."""
        since, self._since = self._since, time.monotonic()
        self.seconds[stage] = self.seconds.get(stage, 0) + self._since - since
        if self._periods and self._periods[-1][0] == stage:
            _, since, _ = self._periods.pop()
        self._periods.append((stage, since, self._since))

    def periods(self) -> Iterator[tuple[Stage, int, int]]:
        """Yield each unbroken stay in a stage, with its start and end in Unix nanoseconds."""
        offset = time.time_ns() - time.monotonic_ns()
        for stage, start, end in self._periods:
            yield stage, offset + int(start * 1e9), offset + int(end * 1e9)


class Tracing:
    """Makes spans, and exports them if the environment names a collector.

    It has a provider of its own, since Ray and vLLM may each set the global one.
    """

    def __init__(self, component: str, instance: str) -> None:
        self._tracer: Tracer | None = None
        self._shut_down: Callable[[], None] = lambda: None
        if any(map(os.environ.get, ENDPOINT_VARIABLES)):
            self._tracer, self._shut_down = _start_exporter(f"lorafleet-{component}", instance)

    def start_span(self, name: str, kind: SpanKind, traceparent: str) -> Span:
        """Start a span under the caller's.

        It takes only the `traceparent` header, since the other trace headers hold free text.
        """
        if not self._tracer:
            return INVALID_SPAN
        parent = W3C.extract({"traceparent": traceparent}, Context())
        return self._tracer.start_span(name, parent, kind)

    @contextmanager
    def staged_span(self, name: str, traceparent: str, timer: StageTimer) -> Iterator[Span]:
        """Span a block, with a child for each timed stage. Only an error's type is recorded."""
        span = self.start_span(name, SpanKind.SERVER, traceparent)
        try:
            yield span
        except Exception as error:
            span.set_status(StatusCode.ERROR, type(error).__name__)
            raise
        finally:
            if self._tracer and span.is_recording():
                parent = set_span_in_context(span, Context())
                for stage, start_ns, end_ns in timer.periods():
                    self._tracer.start_span(stage, parent, start_time=start_ns).end(end_ns)
            span.end()

    async def close(self) -> None:
        """Export the spans that are still buffered."""
        await asyncio.to_thread(self._shut_down)


def traceparent_of(span: Span) -> str:
    """Return the W3C header that makes this span a parent, or "" if tracing is off."""
    headers: dict[str, str] = {}
    W3C.inject(headers, set_span_in_context(span, Context()))
    return headers.get("traceparent", "")


def _start_exporter(service: str, instance: str) -> tuple[Tracer, Callable[[], None]]:
    """Return a tracer that exports over OTLP, and the function that shuts it down."""
    # Imported here, to spare the start of every process that sends no traces.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": service, "service.instance.id": instance})
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider.get_tracer("lorafleet"), provider.shutdown

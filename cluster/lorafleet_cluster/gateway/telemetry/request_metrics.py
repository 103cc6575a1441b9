"""Prometheus metrics of this gateway's requests, and the summary kept of each.

Every label's values come from the configuration or the code. None comes from a tenant, so the
number of series does not depend on how many tenants or adapters there are.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Protocol, TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram

from lorafleet.errors import BY_REASON, LorafleetError, OverloadedError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.gateway.routing.dispatcher import RoutedOutput
from lorafleet_deployments.runtime.tracing import Stage
from lorafleet_store.fleet.placement import Tier
from lorafleet_store.tenants.rate_limits import RATE_QUOTAS

M = TypeVar("M", Counter, Histogram)

OK, CANCELLED = "ok", "cancelled"
OUTCOMES = (OK, CANCELLED, *map(str.lower, BY_REASON))
REFUSAL_CAUSES = ("overloaded", "max_mixes", *RATE_QUOTAS)

# Histogram buckets.
SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
GAPS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


@dataclass(frozen=True)
class RequestSummary:
    """What is kept of a request once it has ended: never its prompt, its answer or its key.

    A refused request's fields are empty for the steps that it did not reach.
    """

    id: str
    started: float  # Unix time
    client_request_id: str = ""  # the caller's own `x-request-id`
    tenant: str = ""  # empty if the key was refused
    model: str = ""  # only once it has been found, since a wrong one could be any text
    base: str = ""
    outcome: str = CANCELLED  # or OK, or an error's reason in lower case
    is_background: bool = False  # so it is left out of all figures of latency
    prompt_tokens: int = 0
    output_tokens: int = 0
    resumes: int = 0
    first_token_s: float | None = None
    total_s: float = 0
    # Of several answers, these are of the one that ended last.
    pool: str = ""
    replica: str = ""
    tier: Tier | None = None
    seconds: dict[Stage, float] = field(default_factory=dict)


class RequestListener(Protocol):
    """Hears of requests' progress. It is called on the gateway's loop, so it must not block."""

    def note_tokens(self, tenant: str, kind: str, num_tokens: int) -> None:
        """Count tokens as they come. `kind` is "prompt" or "output"."""

    def note(self, summary: RequestSummary) -> None:
        """Count a request that has ended."""


class RequestMetrics:
    """The counters and histograms that each request updates."""

    def __init__(self, config: FleetConfig, registry: CollectorRegistry) -> None:
        def counter(name: str, help_text: str, **labels: Sequence[str]) -> Counter:
            metric = Counter(name, help_text, labels, "lorafleet", registry=registry)
            return _from_zero(metric, labels)

        def histogram(
            name: str, help_text: str, buckets: Sequence[float], **labels: Sequence[str]
        ) -> Histogram:
            metric = Histogram(
                name, help_text, labels, "lorafleet", registry=registry, buckets=buckets
            )
            return _from_zero(metric, labels)

        bases, pools = [base.id for base in config.bases], [pool.name for pool in config.pools]
        self._requests = counter(
            "requests", "Requests that have ended", base=["", *bases], outcome=OUTCOMES
        )
        self._background_requests = counter(
            "background_requests",
            "Rows of batch jobs that have ended",
            base=bases,
            outcome=OUTCOMES,
        )
        self._refusals = counter(
            "refusals",
            "Requests refused for a quota or a full queue",
            base=bases,
            cause=REFUSAL_CAUSES,
        )
        self._tokens = counter(
            "tokens", "Tokens read and made", base=bases, kind=["prompt", "output"]
        )
        self._hits = counter(
            "adapter_hits", "Answers, by where their adapter was found", pool=pools, tier=list(Tier)
        )
        self._resumes = counter("resumes", "Second attempts, after a replica failed", pool=pools)
        self._total = histogram(
            "request_seconds", "From arrival to the end, if it succeeded", SECONDS, base=bases
        )
        self._first_token = histogram(
            "first_token_seconds", "From arrival to an answer's first token", SECONDS, pool=pools
        )
        self._gaps = histogram(
            "between_tokens_seconds", "From each token to the next", GAPS, pool=pools
        )
        self._stages = histogram(
            "stage_seconds", "Where answers' time went", SECONDS, pool=pools, stage=get_args(Stage)
        )

    def count_request(self, summary: RequestSummary) -> None:
        if summary.is_background:
            self._background_requests.labels(summary.base, summary.outcome).inc()
            return
        self._requests.labels(summary.base, summary.outcome).inc()
        if summary.outcome == OK:
            self._total.labels(summary.base).observe(summary.total_s)

    def count_refusal(self, base: str, error: LorafleetError) -> None:
        if cause := "overloaded" if isinstance(error, OverloadedError) else error.quota:
            self._refusals.labels(base, cause).inc()

    def count_tokens(self, base: str, kind: str, num_tokens: int) -> None:
        self._tokens.labels(base, kind).inc(num_tokens)

    def time_first_token(self, routed: RoutedOutput, after_s: float) -> None:
        pool = routed.pool.name
        self._first_token.labels(pool).observe(after_s)
        if routed.reply.tier:
            self._hits.labels(pool, routed.reply.tier).inc()

    def time_tokens(self, routed: RoutedOutput, after_s: float) -> None:
        """Record the time between tokens. Those of one message share its wait equally."""
        gaps, tokens = self._gaps.labels(routed.pool.name), routed.reply.output.tokens
        for _ in tokens:
            gaps.observe(after_s / len(tokens))

    def count_resume(self, failed_pool: str) -> None:
        self._resumes.labels(failed_pool).inc()

    def count_answer(self, last: RoutedOutput) -> None:
        pool = last.pool.name
        for stage, seconds in last.seconds.items():
            self._stages.labels(pool, stage).observe(seconds)


def _from_zero(metric: M, labels: dict[str, Sequence[str]]) -> M:
    """Create each series at 0, since Prometheus sees no rise in one that first appears at 1."""
    for values in product(*labels.values()):
        metric.labels(*values)
    return metric

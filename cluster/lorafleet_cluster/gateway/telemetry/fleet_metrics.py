"""Prometheus metrics of the whole fleet, read at each scrape.

Replicas are not scraped: their figures come with their reports, so every gateway has them all.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import redis
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lorafleet_cluster.gateway.access.cache import RedisMonitor
from lorafleet_cluster.gateway.routing.dispatcher import Dispatcher
from lorafleet_cluster.scheduling.view import ReplicaView
from lorafleet_store.archive.archiver import Archiver
from lorafleet_store.archive.journal import AuditJournal
from lorafleet_store.blobs import garbage_collection
from lorafleet_store.database import REFUSALS, Database, redis_key, refusal_kind
from lorafleet_store.fleet.placement import Tier

GAUGES = {
    "redis_up": "Whether this gateway hears from Redis",
    "redis_refusing_writes": "Whether Redis refuses writes, by the cause",
    "blob_collection_paused": "Whether deleted adapters' bytes are being left in the blob store",
    "journal_behind": "Whether changes that a restore would need have not reached the blob store",
    "archive_behind": "Whether closed days of usage or audit could not be moved out of Redis",
    "queued_answers": "Answers in this gateway's queue, by the pool that would grow for them",
    "replicas": "Running replicas, by state",
    "min_replicas": "The fewest replicas that a pool should have",
    "max_replicas": "The most replicas that a pool may have",
    "replica_requests": "Answers on a replica, running or waiting",
    "replica_background_requests": "Background answers on a replica, running or waiting",
    "replica_slots": "The most adapters in a replica's batch",
    "replica_kv_usage": "The tokens of a replica's answers, as a share of its KV cache",
    "replica_adapters": "Adapters on a replica, each in its nearest tier",
}
COUNTERS = {
    "replica_loads": "Adapters brought into a tier",
    "replica_evictions": "Adapters put out of a tier",
    "replica_busy_seconds": "Time with at least one answer in the engine",
    "replica_request_seconds": "The answers in the engine, summed over time",
    "replica_adapter_seconds": "The distinct adapters in the engine's batch, summed over time",
    "replica_cached_prompt_tokens": "Prompt tokens that the engine found in its prefix cache",
    "replica_pauses": "Answers that gave up a place or an adapter's room to another tenant",
    "replica_preemptions": "Answers that gave up their part of the KV cache",
}

_Sample = tuple[str, dict[str, str], float]  # a metric, its labels and a value

PROBE_PERIOD_S = 2
# A metric's label for each of `REFUSALS` that has one of its own.
WRITE_REFUSAL_CAUSES: dict[type[Exception] | str, str] = {
    redis.OutOfMemoryError: "out_of_memory",
    "MISCONF": "disk",
    redis.ReadOnlyError: "read_only",
    "NOREPLICAS": "too_few_replicas",
}
OTHER_CAUSE = "other"


@dataclass(frozen=True)
class WriteRefusal:
    """Why Redis refuses writes, as a metric's label and in words."""

    cause: str
    explanation: str


class WriteProbe:
    """Finds out whether Redis takes writes, even while the fleet has nothing to write.

    Its key, `probe`, never exists. It is set only if it does, so Redis has nothing to log or sync.
    """

    def __init__(self, database: Database) -> None:
        self.refusal: WriteRefusal | None = None  # by Redis's latest answer
        self._database = database

    async def probe(self) -> WriteRefusal | None:
        """Try a write, and return why Redis refused it. Raise if Redis does not answer."""
        try:
            await self._database.set(redis_key("probe"), "", xx=True, ex=PROBE_PERIOD_S)
            self.refusal = None
        except redis.ResponseError as error:
            kind = refusal_kind(error)
            explanation = REFUSALS.get(kind) or str(error)[:200].rstrip(".")
            self.refusal = WriteRefusal(WRITE_REFUSAL_CAUSES.get(kind, OTHER_CAUSE), explanation)
        return self.refusal

    async def probe_forever(self) -> None:
        while True:
            with suppress(redis.RedisError):  # an outage has a metric of its own
                await self.probe()
            await asyncio.sleep(PROBE_PERIOD_S)


@dataclass(frozen=True, eq=False)
class FleetMetrics(Collector):
    """Collects the fleet's state as this gateway knows it at the moment of a scrape."""

    dispatcher: Dispatcher
    monitor: RedisMonitor
    blob_collector: garbage_collection.GarbageCollector
    writes: WriteProbe
    journal: AuditJournal
    archiver: Archiver

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {
            name: kind(f"lorafleet_{name}", help_text)
            for kind, table in [(GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)]
            for name, help_text in table.items()
        }
        for name, labels, value in self._samples():
            family = families[name]
            family.add_sample(family.name + "_total" * (name in COUNTERS), labels, float(value))
        return iter(families.values())

    def _samples(self) -> Iterator[_Sample]:
        yield "redis_up", {}, not self.monitor.is_down
        refused_for = self.writes.refusal and self.writes.refusal.cause
        for cause in (*WRITE_REFUSAL_CAUSES.values(), OTHER_CAUSE):
            yield "redis_refusing_writes", {"cause": cause}, cause == refused_for
        yield "blob_collection_paused", {}, self.blob_collector.is_paused
        yield "journal_behind", {}, self.journal.is_behind
        yield "archive_behind", {}, self.archiver.is_behind
        queued = self.dispatcher.queued()
        for pool in self.dispatcher.pools.values():
            replicas, labels = self.dispatcher.views[pool.name].replicas, {"pool": pool.name}
            yield "queued_answers", labels, queued[pool.name].requests if pool.name in queued else 0
            yield "min_replicas", labels, pool.min_replicas
            yield "max_replicas", labels, pool.max_replicas
            states = Counter(map(_replica_state, replicas.values()))
            for state in ("serving", "cordoned", "suspect"):
                yield "replicas", labels | {"state": state}, states[state]
            for replica in replicas.values():
                yield from _replica_samples(replica)


def _replica_state(replica: ReplicaView) -> str:
    if replica.is_suspect:
        return "suspect"
    return "cordoned" if replica.report.status.is_cordoned else "serving"


def _replica_samples(replica: ReplicaView) -> Iterator[_Sample]:
    labels, counters = {"pool": replica.pool, "replica": replica.id}, replica.report.status.counters
    yield "replica_requests", labels, replica.requests
    yield "replica_background_requests", labels, replica.background.requests
    yield "replica_slots", labels, replica.limits.slots
    yield "replica_kv_usage", labels, replica.kv_tokens / replica.limits.kv_tokens
    for name in ("busy", "request", "adapter"):
        yield f"replica_{name}_seconds", labels, counters.get(f"{name}_ms", 0) / 1000
    for name in ("cached_prompt_tokens", "pauses", "preemptions"):
        yield f"replica_{name}", labels, counters.get(name, 0)
    held = Counter(replica.report.tiers.values())
    for tier in (Tier.SLOT, Tier.HOST, Tier.DISK):
        in_tier = labels | {"tier": tier.value}
        yield "replica_adapters", in_tier, held[tier]
        yield "replica_loads", in_tier, counters.get(f"{tier}_loads", 0)
        yield "replica_evictions", in_tier, counters.get(f"{tier}_evictions", 0)

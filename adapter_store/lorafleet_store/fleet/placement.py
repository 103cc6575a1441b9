"""Which replica holds which adapter in which tier.

Each replica owns one hash, `placement:CLUSTER:REPLICA`, with a field for each digest and one for
its status. The hash is a lease: it expires unless renewed, and its owner can always rebuild it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

from pydantic import Field, TypeAdapter

from lorafleet_store.database import Database, redis_key
from lorafleet_store.fleet.load import ReplicaLimits, ReplicaLoad

LEASE_S = 10
STALE_S = 2.5  # without a renewal, which is due every second


class Tier(StrEnum):
    """Where a replica holds an adapter, nearest to the engine first."""

    SLOT = "slot"
    HOST = "host"
    DISK = "disk"
    STORE = "store"  # not held by the replica


@dataclass(frozen=True, slots=True)
class ReplicaStats:
    """A replica's limits, load and latencies."""

    limits: ReplicaLimits
    work: dict[str, ReplicaLoad] = field(default_factory=dict)  # by the gateway that sent it
    # From `LatencyTracker.measured`. The alias is its name in Redis.
    latency: Annotated[dict[str, float], Field(alias="pace")] = field(default_factory=dict)
    is_cordoned: bool = False
    counters: dict[str, int] = field(default_factory=dict)
    background: dict[str, ReplicaLoad] = field(default_factory=dict)  # which `work` leaves out


@dataclass(frozen=True, slots=True)
class ReplicaReport:
    """All that a gateway knows about a replica."""

    status: ReplicaStats
    tiers: dict[str, Tier]  # by digest
    revision: int = 0  # changes when `tiers` does. 0 if it did not come through Redis


STATUS_FIELD = TypeAdapter(tuple[int, ReplicaStats])  # a revision, and the status


class PlacementLease:
    """Publishes one replica's report."""

    def __init__(self, database: Database, cluster: str, replica: str) -> None:
        self._database = database
        self._key = redis_key("placement", cluster, replica)
        self._revision = 0
        self._written: dict[str, Tier] | None = None  # None: not known

    async def renew(self, tiers: dict[str, Tier], status: ReplicaStats) -> None:
        """Extends the lease, and writes the status and the tiers that have changed."""
        written, self._written = self._written, None  # until Redis confirms the write
        self._revision += tiers != written
        encoded = STATUS_FIELD.dump_json((self._revision, status), by_alias=True)
        async with self._database.pipeline() as pipe:
            pipe.hget(self._key, "status")
            if written is None:
                pipe.delete(self._key)
            elif gone := written.keys() - tiers.keys():
                pipe.hdel(self._key, *gone)
            changed = dict(tiers.items() - (written or {}).items())
            pipe.hset(self._key, mapping={**changed, "status": encoded})
            pipe.expire(self._key, LEASE_S)
            previous, *_ = await pipe.execute()
        if written is not None and previous is None:  # it had lapsed: the changes are not enough
            await self.renew(tiers, status)
        self._written = tiers

    async def release(self) -> None:
        await self._database.delete(self._key)


async def read_reports(
    database: Database, cluster: str, replicas: Iterable[str], known: Mapping[str, ReplicaReport]
) -> dict[str, ReplicaReport]:
    """Returns these replicas' reports. It reads their tiers only if they differ from `known`.

    A stale report is left out if another is known, since that one may be newer.
    """
    keys = {replica: redis_key("placement", cluster, replica) for replica in replicas}
    reports, changed = {}, []
    async with database.pipeline(transaction=False) as pipe:
        for name in keys.values():
            pipe.hget(name, "status").pttl(name)
        replies = await pipe.execute()
        for replica, stored, left_ms in zip(keys, replies[::2], replies[1::2], strict=True):
            if not stored or (replica in known and LEASE_S - left_ms / 1000 > STALE_S):
                continue
            revision, status = STATUS_FIELD.validate_json(stored)
            if replica in known and revision == known[replica].revision:
                reports[replica] = ReplicaReport(status, known[replica].tiers, revision)
            else:
                changed.append(replica)
                pipe.hgetall(keys[replica])
        for replica, fields in zip(changed, await pipe.execute(), strict=True):
            if fields:
                revision, status = STATUS_FIELD.validate_json(fields.pop("status"))
                tiers = {digest: Tier(tier) for digest, tier in fields.items()}
                reports[replica] = ReplicaReport(status, tiers, revision)
    return reports

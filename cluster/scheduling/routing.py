"""Which replica a request costs least on, in seconds of delay to itself and to others."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TypeAlias

from adapter_store.pace import effort
from adapter_store.placement import Tier
from cluster.scheduling.job import Job
from cluster.scheduling.view import PoolView, ReplicaView, stable_hash

# Weights have no units: each multiplies a time that the pool's replicas have measured.
PREFILL = 2.0  # a prompt delays those who are decoding too
PRESSURE = 2.25
SLOT_PRICE = 0.33
LOAD = 6.0  # a load also stalls the engine, and evicts something
RANK_CLASS = 0.5

TERMS = ("prefill", "pressure", "slot_wait", "slot_price", "load", "not_home", "rank_class")
Quote: TypeAlias = tuple[float, ReplicaView, tuple[float, ...]]  # a total, and its TERMS


def choose(job: Job, pools: Sequence[PoolView], cached: Mapping[str, int]) -> ReplicaView | None:
    """None if every replica is full."""
    offers = [quote for quote in quotes(job, pools, cached) if quote[1].takes(job.digest)]
    return min(offers, key=itemgetter(0))[1] if offers else None


def quotes(job: Job, pools: Sequence[PoolView], cached: Mapping[str, int]) -> Iterator[Quote]:
    """`cached` says how many of the prompt's tokens a replica has seen before."""
    digest = job.digest
    for pool in pools:
        pace = pool.pace
        to_slot = pace.seconds_to_slot(job.size_bytes)
        home = _home_if_cold(digest, pool.serving) if digest else None
        rank_class = _rank_class_cost(job, pool, pools) if digest else 0.0
        for replica in pool.serving:
            tokens = replica.prefill_tokens + job.prompt_tokens - cached.get(replica.id, 0)
            prefill = PREFILL * pace.prefill * tokens
            pressure = PRESSURE * pace.hold * replica.fullness**2
            slot_wait = slot_price = load = not_home = 0.0
            if digest and digest not in replica.adapters:
                taken = (len(replica.adapters) + 1) / replica.limits.slots
                slot_wait = pace.hold * (taken - 1) if taken > 1 else 0.0
                slot_price = SLOT_PRICE * pace.hold * (taken if taken < 1 else 1)
                load = LOAD * to_slot[replica.tiers.get(digest, Tier.STORE)]
                if home and home is not replica:  # another gateway may be fetching it there
                    not_home = pace.fetch * effort(job.size_bytes)
            terms = (prefill, pressure, slot_wait, slot_price, load, not_home, rank_class)
            yield sum(terms), replica, terms


def by_lot(digest: str, replicas: Sequence[ReplicaView]) -> list[ReplicaView]:
    """Rendezvous hashing: every gateway gets this order, and a replica's going changes no other."""
    seed = stable_hash(digest)
    return sorted(replicas, key=lambda replica: (seed ^ replica.seed) ** 2 % (2**61 - 1))


def _home_if_cold(digest: str, replicas: Sequence[ReplicaView]) -> ReplicaView | None:
    for replica in replicas:
        if digest in replica.tiers or digest in replica.adapters:
            return None
    return by_lot(digest, replicas)[0] if replicas else None


def _rank_class_cost(job: Job, pool: PoolView, pools: Sequence[PoolView]) -> float:
    """A slot costs its pool's largest rank, so large slots are for those who need them.

    This outweighs any load, so only a busy pool spills into a larger class.
    """
    return sum(
        RANK_CLASS * other.pace.hold + LOAD * other.pace.seconds_to_slot(job.size_bytes)[Tier.STORE]
        for other in pools
        if other.rank_class < pool.rank_class
    )

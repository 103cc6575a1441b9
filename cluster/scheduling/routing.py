"""Adapter affinity with bounded load."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from adapter_store.placement import Tier

LOAD_FACTOR = 1.25  # a replica is busy above this multiple of the mean load...
LOAD_SLACK = 2  # ...plus this many requests, so that a quiet fleet makes no needless copies

DISTANCE = {tier: distance for distance, tier in enumerate(Tier)}


@dataclass(frozen=True)
class Candidate:
    replica: str
    load: int  # requests running or waiting
    tier: Tier  # where it has the adapter in question
    rank_class: int = 0  # its pool's largest rank; 0 for a fixed set, which holds it already


def choose(digest: str | None, candidates: Sequence[Candidate]) -> Candidate:
    """Among the replicas that are not busy, take the smallest rank class, then the nearest tier.

    Every slot costs its pool's largest rank, so the large slots are kept for those who need them.
    """
    if digest is None:
        return min(candidates, key=lambda candidate: candidate.load)

    def cost(candidate: Candidate) -> tuple[int, int, int, bytes]:
        # Load must not decide a cold adapter's home: gateways see different loads, and would each
        # load it somewhere else. A hash gives them all the same answer.
        load = 0 if candidate.tier is Tier.STORE else candidate.load
        lot = hashlib.blake2b(f"{digest} {candidate.replica}".encode(), digest_size=8).digest()
        return candidate.rank_class, DISTANCE[candidate.tier], load, lot

    mean_load = sum(candidate.load for candidate in candidates) / len(candidates)
    busy = math.ceil(LOAD_FACTOR * mean_load) + LOAD_SLACK
    return min((candidate for candidate in candidates if candidate.load < busy), key=cost)

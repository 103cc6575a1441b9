"""Chooses the replica where a request costs least, in seconds of delay to itself and others."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TypeAlias

from lorafleet_cluster.scheduling.view import PoolView, ReplicaView, ScheduledRequest, stable_hash
from lorafleet_store.fleet.load import LatencyEstimates, effective_bytes
from lorafleet_store.fleet.placement import Tier

# Which replica a request costs least on, in seconds of delay to itself and to others.


# Weights have no units: each multiplies a time that the pool's replicas have measured.
# Those times grow with the load. Unless a trip to disk stays dear beside them, a busy pool
# scatters its adapters, which makes it busier still.
PREFILL = 2.0  # a prompt delays those who are decoding too
QUEUED_PREFILL = 0.5  # the measured pace has a wait behind other prompts in it already
PRESSURE = 2.0
SLOT_WAIT = 3.0
SLOT_PRICE = 0.33
LOAD = 6.0  # a load also evicts something
PREPARE = 24.0  # and this part of it slows every request on the replica
RANK_CLASS = 0.5

COST_TERMS = ("prefill", "pressure", "slot_wait", "slot_price", "load", "not_home", "rank_class")
ReplicaCost: TypeAlias = tuple[float, ReplicaView, tuple[float, ...]]  # a total, and its TERMS


def choose_replica(
    job: ScheduledRequest, pools: Sequence[PoolView], cached: Mapping[str, int], may_overtake: bool
) -> ReplicaView | None:
    """None if every replica is full. With `may_overtake`, one that owes its tenant room will do."""
    everyone = list(replica_costs(job, pools, cached))
    offers = [quote for quote in everyone if quote[1].accepts(job.digest)]
    if may_overtake and not offers:
        offers = [quote for quote in everyone if quote[1].can_preempt_for(job)]
    return min(offers, key=itemgetter(0))[1] if offers else None


def replica_costs(
    job: ScheduledRequest, pools: Sequence[PoolView], cached: Mapping[str, int]
) -> Iterator[ReplicaCost]:
    """`cached` says how many of the prompt's tokens a replica has seen before."""
    digest = job.digest
    for pool in pools:
        latency = pool.latency
        load_costs = _load_costs(latency, job.size_bytes)
        home = _home_if_cold(digest, pool.serving) if digest else None
        rank_class = _rank_class_cost(job, pool, pools)
        for replica in pool.serving:
            unseen = job.prompt_tokens - cached.get(replica.id, 0)
            prefill = latency.prefill_s * (
                PREFILL * unseen + QUEUED_PREFILL * replica.prefill_tokens
            )
            pressure = PRESSURE * latency.request_s * replica.fullness**2
            slot_wait = slot_price = load = not_home = 0.0
            if digest and digest not in replica.adapters:
                taken = (len(replica.adapters) + 1) / replica.limits.slots
                slot_wait = SLOT_WAIT * latency.request_s * (taken - 1) if taken > 1 else 0.0
                slot_price = SLOT_PRICE * latency.request_s * (taken if taken < 1 else 1)
                load = load_costs[replica.tiers.get(digest, Tier.STORE)]
                if home and home is not replica:  # another gateway may be fetching it there
                    not_home = latency.fetch_s * effective_bytes(job.size_bytes)
            terms = (prefill, pressure, slot_wait, slot_price, load, not_home, rank_class)
            yield sum(terms), replica, terms


def rendezvous_order(digest: str, replicas: Sequence[ReplicaView]) -> list[ReplicaView]:
    """Rendezvous hashing: every gateway gets this order, and a replica's going changes no other."""
    seed = stable_hash(digest)
    return sorted(replicas, key=lambda replica: (seed ^ replica.seed) ** 2 % (2**61 - 1))


def _load_costs(latency: LatencyEstimates, size_bytes: int) -> dict[Tier, float]:
    """Of bringing an adapter to a slot, by where it is."""
    units = effective_bytes(size_bytes)
    host = LOAD * latency.load_s * units
    disk = host + PREPARE * latency.prepare_s * units
    store = disk + LOAD * latency.fetch_s * units
    return {Tier.SLOT: 0.0, Tier.HOST: host, Tier.DISK: disk, Tier.STORE: store}


def _home_if_cold(digest: str, replicas: Sequence[ReplicaView]) -> ReplicaView | None:
    for replica in replicas:
        if digest in replica.tiers or digest in replica.adapters:
            return None
    return rendezvous_order(digest, replicas)[0] if replicas else None


def _rank_class_cost(job: ScheduledRequest, pool: PoolView, pools: Sequence[PoolView]) -> float:
    """A slot costs its pool's largest rank, so large slots are for those who need them.

    This cancels what a warm copy here would save, so only a busy pool spills into a larger class.
    """
    smaller = [other for other in pools if other.rank_class < pool.rank_class]
    if not smaller or not job.digest:
        return 0.0
    dearest = max(_load_costs(other.latency, job.size_bytes)[Tier.STORE] for other in smaller)
    here = _load_costs(pool.latency, job.size_bytes)
    tiers = {replica.tiers.get(job.digest, Tier.STORE) for replica in pool.serving}
    if any(job.digest in replica.adapters for replica in pool.serving):
        tiers.add(Tier.SLOT)
    saving = max(dearest - min((here[tier] for tier in tiers), default=0.0), 0.0)
    return saving + RANK_CLASS * sum(other.latency.request_s for other in smaller)


# Which replica saw the start of a prompt, so that a chat's next turn can go back to it.


BLOCK_TOKENS = 16
REMEMBERED = 200_000


def hash_prefixes(tenant: str, digest: str | None, prompt: tuple[int, ...]) -> list[int]:
    """One hash for each whole block, covering all that comes before it."""
    hashes = [hash((tenant, digest))]
    for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], prompt[end - BLOCK_TOKENS : end])))
    return hashes[1:]


class PrefixIndex:
    """Only whole prompts are noted, so a common system prompt draws nobody to one replica."""

    def __init__(self) -> None:
        self._replicas: OrderedDict[int, str] = OrderedDict()

    def note(self, hashes: Sequence[int], replica: str) -> None:
        for each in hashes[-2:]:  # a template may rewrite the last few tokens in the next turn
            self._replicas[each] = replica
            self._replicas.move_to_end(each)
            if len(self._replicas) > REMEMBERED:
                self._replicas.popitem(last=False)

    def cached_tokens(self, hashes: Sequence[int]) -> dict[str, int]:
        """By replica."""
        return {
            self._replicas[each]: BLOCK_TOKENS * number
            for number, each in enumerate(hashes, 1)
            if each in self._replicas
        }

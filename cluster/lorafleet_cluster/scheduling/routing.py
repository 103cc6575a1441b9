"""Chooses the replica where a request costs least, in seconds of delay to itself and others."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import TypeAlias

from lorafleet_cluster.scheduling.view import PoolView, ReplicaView, ScheduledRequest, stable_hash
from lorafleet_store.fleet.load import LatencyEstimates, effective_bytes
from lorafleet_store.fleet.placement import Tier

# Weights have no units: each multiplies a time that the pool's replicas have measured.
# Those times grow with the load. Unless a load from disk stays expensive beside them, a busy
# pool scatters its adapters, which makes it busier still.
PREFILL = 2.0  # a prompt delays those who are decoding too
QUEUED_PREFILL = 0.5  # the measured prefill time already includes some waiting
PRESSURE = 2.0
SLOT_WAIT = 3.0
SLOT_PRICE = 0.33
LOAD = 6.0  # a load also evicts something
PREPARE = 24.0  # and this part of it slows every request on the replica
RANK_CLASS = 0.5

COST_TERMS = ("prefill", "pressure", "slot_wait", "slot_price", "load", "not_home", "rank_class")
# The total cost, the replica, and the cost by COST_TERMS.
ReplicaCost: TypeAlias = tuple[float, ReplicaView, tuple[float, ...]]

GROUP_RUN = 32  # of a group's answers, which stay together and so share the cost of their prompt
BLOCK_TOKENS = 16
MAX_PREFIXES = 200_000  # hashes in a PrefixIndex


def choose_replica(
    request: ScheduledRequest,
    pools: Sequence[PoolView],
    cached: Mapping[str, int],
    may_overtake: bool,
) -> ReplicaView | None:
    """Return the cheapest replica that accepts the request, or None if all are full.

    With `may_overtake`, a full one will do if it could preempt another tenant for this one.
    """
    if request.group and (replica := _with_its_run(request, pools)):
        return replica
    costs = list(replica_costs(request, pools, cached))
    candidates = [cost for cost in costs if cost[1].accepts(request.digest)]
    if may_overtake and not candidates:
        candidates = [cost for cost in costs if cost[1].can_preempt_for(request)]
    return min(candidates, key=itemgetter(0))[1] if candidates else None


def replica_costs(
    request: ScheduledRequest, pools: Sequence[PoolView], cached: Mapping[str, int]
) -> Iterator[ReplicaCost]:
    """Yield the request's cost on each serving replica.

    `cached` is, by replica, how many of the prompt's tokens its prefix cache probably holds.
    """
    digest, num_sharing = request.digest, _num_sharing(request, pools)
    for pool in pools:
        latency = pool.latency
        load_costs = _load_costs(latency, request.size_bytes)
        home = _home_if_cold(digest, pool.serving) if digest else None
        rank_class = _rank_class_cost(request, pool, pools)
        for replica in pool.serving:
            uncached = request.prompt_tokens - cached.get(replica.id, 0)
            ahead = replica.prefill_tokens
            if request.group and replica.num_of_group(request):
                uncached, ahead = request.unshared_tokens, replica.prefill_before(request)
            tokens = PREFILL * uncached / num_sharing + QUEUED_PREFILL * ahead
            prefill = latency.prefill_s * tokens
            pressure = PRESSURE * latency.request_s * replica.utilization**2
            slot_wait = slot_price = load = not_home = 0.0
            if digest and digest not in replica.adapters:
                taken = (len(replica.adapters) + 1) / replica.limits.slots
                slot_wait = SLOT_WAIT * latency.request_s * (taken - 1) if taken > 1 else 0.0
                slot_price = SLOT_PRICE * latency.request_s * (taken if taken < 1 else 1)
                load = load_costs[replica.tiers.get(digest, Tier.STORE)]
                if home and home is not replica:  # another gateway may be fetching it there
                    not_home = latency.fetch_s * effective_bytes(request.size_bytes)
            terms = (prefill, pressure, slot_wait, slot_price, load, not_home, rank_class)
            yield sum(terms), replica, terms


def _with_its_run(request: ScheduledRequest, pools: Sequence[PoolView]) -> ReplicaView | None:
    """Return a replica with room that has part of a run of the request's group."""
    for pool in pools:
        for replica in pool.serving:
            if replica.num_of_group(request) % GROUP_RUN and replica.has_room_for(request.digest):
                return replica
    return None


def _num_sharing(request: ScheduledRequest, pools: Sequence[PoolView]) -> int:
    """Return how many of its group would follow the request to a new replica, with itself."""
    if not request.group:
        return 1
    num_sent = sum(replica.num_of_group(request) for pool in pools for replica in pool.serving)
    return min(max(request.group.size - num_sent, 1), GROUP_RUN)


def rendezvous_order(digest: str, replicas: Sequence[ReplicaView]) -> list[ReplicaView]:
    """Sort replicas for an adapter by rendezvous hashing.

    Every gateway gets the same order, and losing a replica does not reorder the others.
    """
    seed = stable_hash(digest)
    return sorted(replicas, key=lambda replica: (seed ^ replica.seed) ** 2 % (2**61 - 1))


def _load_costs(latency: LatencyEstimates, size_bytes: int) -> dict[Tier, float]:
    """Return the cost of loading an adapter into a slot, by the tier that it starts in."""
    units = effective_bytes(size_bytes)
    host = LOAD * latency.load_s * units
    disk = host + PREPARE * latency.prepare_s * units
    store = disk + LOAD * latency.fetch_s * units
    return {Tier.SLOT: 0.0, Tier.HOST: host, Tier.DISK: disk, Tier.STORE: store}


def _home_if_cold(digest: str, replicas: Sequence[ReplicaView]) -> ReplicaView | None:
    """Return the replica that all gateways prefer for an adapter, if none has it yet."""
    for replica in replicas:
        if digest in replica.tiers or digest in replica.adapters:
            return None
    return rendezvous_order(digest, replicas)[0] if replicas else None


def _rank_class_cost(request: ScheduledRequest, pool: PoolView, pools: Sequence[PoolView]) -> float:
    """Return the penalty for using a pool with larger slots than the adapter needs.

    A slot costs its pool's largest rank, so large slots are for adapters that need them. The
    penalty cancels what a warm copy here would save, so only a busy pool spills into a larger
    class.
    """
    smaller = [other for other in pools if other.rank_class < pool.rank_class]
    if not smaller or not request.digest:
        return 0.0
    costliest = max(_load_costs(other.latency, request.size_bytes)[Tier.STORE] for other in smaller)
    here = _load_costs(pool.latency, request.size_bytes)
    tiers = {replica.tiers.get(request.digest, Tier.STORE) for replica in pool.serving}
    if any(request.digest in replica.adapters for replica in pool.serving):
        tiers.add(Tier.SLOT)
    saving = max(costliest - min((here[tier] for tier in tiers), default=0.0), 0.0)
    return saving + RANK_CLASS * sum(other.latency.request_s for other in smaller)


@lru_cache(maxsize=1)  # a group's answers come one after another
def hash_prefixes(scope: str, digest: str | None, prompt: tuple[int, ...]) -> list[int]:
    """Return a hash for each whole block of the prompt, covering all that comes before it."""
    hashes = [hash((scope, digest))]
    for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], prompt[end - BLOCK_TOKENS : end])))
    return hashes[1:]


class PrefixIndex:
    """Remembers where each prompt went, so that a chat's next turn finds its prefix cache.

    Only whole prompts are recorded, so a common system prompt does not draw everyone to one
    replica.
    """

    def __init__(self) -> None:
        self._replicas: OrderedDict[int, str] = OrderedDict()

    def record(self, hashes: Sequence[int], replica: str) -> None:
        for each in hashes[-2:]:  # a template may rewrite the last few tokens in the next turn
            self._replicas[each] = replica
            self._replicas.move_to_end(each)
            if len(self._replicas) > MAX_PREFIXES:
                self._replicas.popitem(last=False)

    def cached_tokens(self, hashes: Sequence[int]) -> dict[str, int]:
        """Return, by replica, the length of the longest prefix that was sent to it."""
        return {
            self._replicas[each]: BLOCK_TOKENS * number
            for number, each in enumerate(hashes, 1)
            if each in self._replicas
        }

"""How long a gateway takes to route one request.

Run it from the repository's root: .venv/bin/python -m benchmarks.decision
"""

import random
import time

from lorafleet_cluster.bench.metrics import percentile
from lorafleet_cluster.scheduling.routing import hash_prefixes
from lorafleet_cluster.scheduling.scheduler import GatewayScheduler
from lorafleet_cluster.scheduling.view import PoolView, ScheduledRequest
from lorafleet_store.fleet.load import ReplicaLimits, ReplicaLoad
from lorafleet_store.fleet.placement import ReplicaReport, ReplicaStats, Tier

LIMITS = ReplicaLimits(slots=32, requests=256, kv_tokens=400_000)
DECISIONS, PROMPT_TOKENS = 2000, 1024


def report(rng: random.Random, digests: list[str], num_held: int) -> ReplicaReport:
    held = rng.sample(digests, num_held)
    running = dict.fromkeys(held[: rng.randint(16, LIMITS.slots)], 2)
    tiers = dict.fromkeys(held, Tier.DISK) | dict.fromkeys(running, Tier.SLOT)
    work = ReplicaLoad(2 * len(running), 2500 * len(running), rng.randrange(4000), running)
    return ReplicaReport(ReplicaStats(LIMITS, {"another": work}), tiers)


def microseconds(num_replicas: int, num_adapters: int) -> list[float]:
    """Time `submit`, which routes and counts. Every other request is for a cold adapter."""
    rng = random.Random(0)
    digests = [rng.randbytes(32).hex() for _ in range(num_adapters)]
    num_held = min(num_adapters, max(64, 2 * num_adapters // num_replicas))
    scheduler = GatewayScheduler("gateway", [PoolView("pool", 64)], lambda request, replica: None)
    reports = {f"r{number}": report(rng, digests, num_held) for number in range(num_replicas)}
    scheduler.observe({"pool": reports})
    times = []
    for number in range(DECISIONS):
        digest = rng.choice(digests) if number % 2 else rng.randbytes(32).hex()
        prefixes = hash_prefixes("tenant", digest, tuple(range(number, number + PROMPT_TOKENS)))
        request = ScheduledRequest(
            digest,
            PROMPT_TOKENS,
            tenant="tenant",
            pools=("pool",),
            size_bytes=150 << 20,
            prefixes=prefixes,
        )
        start = time.perf_counter()
        scheduler.submit(request)
        times.append(1e6 * (time.perf_counter() - start))
        assert not scheduler.queued()
        scheduler.finish(request)
    return times


def main() -> None:
    print("| Replicas | Adapters | Median, µs | p99, µs |\n|---|---|---|---|")
    for num_replicas in (16, 256):
        for num_adapters in (100, 10_000, 1_000_000):
            times = microseconds(num_replicas, num_adapters)
            median, p99 = percentile(times, 50), percentile(times, 99)
            print(f"| {num_replicas} | {num_adapters:,} | {median:.0f} | {p99:.0f} |")


if __name__ == "__main__":
    main()

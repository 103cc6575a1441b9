"""Benchmark workloads: Punica's patterns of popularity, long prompts and S-LoRA's sweep."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from lorafleet.errors import InvalidRequestError

SKEW = 1.5  # in Punica's Skewed, each adapter has this many times the requests of the next


@dataclass(frozen=True)
class BenchRequest:
    adapter: int | None  # an index into a list of adapters. None: the base model
    prompt: list[int]
    new_tokens: int


@dataclass(frozen=True)
class BenchWorkload:
    name: str
    group: str
    title: str
    num_adapters: int
    num_requests: int = 32
    concurrency: int = 32  # as one request ends, the next is sent
    popularity: Literal["even", "skewed", "random"] = "even"
    prompt_tokens: tuple[int, int] = (64, 64)  # the fewest and the most
    new_tokens: tuple[int, int] = (64, 64)

    def requests(self, seed: str, token_ids: range) -> list[BenchRequest]:
        """Draw one run's requests. Lengths ignore the seed, so every run does the same work."""
        lengths, rng = random.Random(0), random.Random(f"{self.name} {seed}")
        return [
            BenchRequest(
                adapter,
                rng.choices(token_ids, k=lengths.randint(*self.prompt_tokens)),
                lengths.randint(*self.new_tokens),
            )
            for adapter in self._adapters(rng)
        ]

    def _adapters(self, rng: random.Random) -> Sequence[int | None]:
        count, requests = self.num_adapters, range(self.num_requests)
        if not count:
            return [None for _ in requests]
        if self.popularity == "even":
            return [request % count for request in requests]
        if self.popularity == "random":
            return [rng.randrange(count) for _ in requests]
        shares = [0] * count
        for _ in requests:  # Sainte-Laguë's method, which rounds without favouring the large
            shares[min(range(count), key=lambda n: (shares[n] + 0.5) * SKEW**n)] += 1
        return rng.sample(range(count), len(requests), counts=shares)


def _sweep(count: int) -> BenchWorkload:
    """Return S-LoRA's workload, whose lengths of 8 to 511 tokens are cut to a quarter here."""
    title, lengths = f"128 requests over {count:,} adapters", (8, 127)
    return BenchWorkload(
        f"sweep-{count}", "sweep", title, count, 128, 32, "random", lengths, lengths
    )


WORKLOADS = {
    workload.name: workload
    for workload in [
        BenchWorkload("distinct", "yardstick", "32 requests, 32 adapters", 32),
        BenchWorkload("identical", "yardstick", "32 requests, 1 adapter", 1),
        BenchWorkload("base", "yardstick", "32 requests, base", 0),
        BenchWorkload("single", "yardstick", "1 request, adapter", 1, num_requests=1),
        BenchWorkload("uniform", "punica", "32 requests, 6 adapters (Uniform)", 6),
        BenchWorkload(
            "skewed", "punica", "32 requests, 8 adapters (Skewed)", 8, popularity="skewed"
        ),
        BenchWorkload(
            "long", "long", "8 long prompts, 8 adapters", 8, 8, prompt_tokens=(1024, 1024)
        ),
        BenchWorkload("eight-identical", "eight-identical", "8 requests, 1 adapter", 1, 8),
        BenchWorkload("eight", "eight", "8 requests, 8 adapters", 8, 8),
        *map(_sweep, (5, 100, 1000, 2000)),
    ]
}


def select_workloads(names: Iterable[str]) -> list[BenchWorkload]:
    """Look up workloads by their own names or their groups'."""
    chosen = []
    for name in names:
        if not (found := [w for w in WORKLOADS.values() if name in (w.name, w.group)]):
            known = dict.fromkeys(n for w in WORKLOADS.values() for n in (w.group, w.name))
            raise InvalidRequestError(f"No workload is called {name!r}. Use {', '.join(known)}.")
        chosen += found
    return list(dict.fromkeys(chosen))

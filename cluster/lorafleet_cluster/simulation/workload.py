"""Made-up traffic."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lorafleet_cluster.simulation.call import Request


@dataclass(frozen=True)
class Workload:
    adapters: int = 2000
    skew: float = 1.0  # the n-th most used adapter gets 1 / n ** skew as much as the first
    burstiness: float = 1.0  # the coefficient of variation of the gaps. 1 is Poisson
    shift_every: int | None = None  # requests after which the adapters' ranking is drawn anew
    ranks: Sequence[int] = (8, 16, 32, 64)  # each equally likely
    lengths: Sequence[tuple[int, int]] = ()  # prompts' and outputs' tokens. If empty, made up

    def requests(self, seed: int) -> Iterator[Request]:
        """Without end, and one a second on average."""
        rng = random.Random(seed)
        adapters = [(f"{seed}-{n}", rng.choice(self.ranks)) for n in range(self.adapters)]
        shares = list(itertools.accumulate(n**-self.skew for n in range(1, self.adapters + 1)))
        variance, now = self.burstiness**2, 0.0
        for number in itertools.count(1):
            now += rng.gammavariate(1 / variance, variance)
            [(adapter, rank)] = rng.choices(adapters, cum_weights=shares)
            lengths = rng.choice(self.lengths) if self.lengths else _chat_lengths(rng)
            yield Request(adapter, *lengths, rank, now)
            if self.shift_every and number % self.shift_every == 0:
                rng.shuffle(adapters)


def at_rate(requests: Sequence[Request], rate: float, start_s: float = 0) -> list[Request]:
    """A stretch of `Workload.requests`, sped up to this many a second."""
    first = requests[0].arrival_s if requests else 0
    return [
        Request(
            each.adapter,
            each.prompt_tokens,
            each.output_tokens,
            each.rank,
            start_s + (each.arrival_s - first) / rate,
        )
        for each in requests
    ]


def _chat_lengths(rng: random.Random) -> tuple[int, int]:
    """Log-normal, with means near 1,100 tokens in and 200 out."""
    prompt, output = rng.lognormvariate(6.7, 0.8), rng.lognormvariate(5.0, 0.8)
    return min(math.ceil(prompt), 8192), min(math.ceil(output), 1024)

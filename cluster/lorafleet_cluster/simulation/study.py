"""An operator's questions: will this many replicas do, how few would, and what would scale?"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.simulation.fleet import Fleet
from lorafleet_cluster.simulation.hardware import Hardware
from lorafleet_cluster.simulation.pool import Pool, Size
from lorafleet_cluster.simulation.results import Results, Target
from lorafleet_cluster.simulation.workload import Workload, at_rate

MOST_REPLICAS = 256
MOST_REQUESTS = 1_000_000
MOST_WARM_UP = 20_000  # requests; otherwise ten for each adapter


@dataclass(frozen=True)
class Trial:
    slots: int
    sizes: Sequence[Size]
    results: Results


class Study:
    def __init__(
        self,
        hardware: Hardware,
        workload: Workload,
        rates: Sequence[float],
        phase_s: float,
        target: Target,
    ) -> None:
        """Each rate lasts about `phase_s`."""
        counts = [math.ceil(min(rate * phase_s, MOST_REQUESTS + 1)) for rate in rates]
        if sum(counts) > MOST_REQUESTS:
            raise ConfigurationError(
                f"That is more than {MOST_REQUESTS:,} requests. Lower --rate or --minutes."
            )
        self.target, self._hardware, self._rank = target, hardware, max(workload.ranks)
        self._seconds = phase_s * len(rates)
        stream = workload.requests(seed=0)
        self._warm_up = list(itertools.islice(stream, min(10 * workload.adapters, MOST_WARM_UP)))
        self.requests = [
            request
            for phase, (rate, count) in enumerate(zip(rates, counts, strict=True))
            for request in at_rate(list(itertools.islice(stream, count)), rate, phase * phase_s)
        ]
        # More replicas than there are requests at once cannot help.
        longest = max(request.output_tokens for request in self.requests)
        at_once = max(rates) * (target.first_token_s + target.per_token_s * longest)
        self._most_replicas = min(math.ceil(at_once) + 1, MOST_REPLICAS)

    def fixed(self, slots: int, replicas: int, give_up_at: float = math.inf) -> Trial:
        """With caches that earlier traffic has warmed."""
        fleet = Fleet(self._hardware, [Pool(replicas, slots, self._rank)], target=self.target)
        # A light load, since a queue would scatter the adapters.
        clients = math.ceil(replicas * min(slots, self._hardware.requests) / 2)
        fleet.run(self._warm_up, clients=clients)
        return Trial(slots, [Size(0, replicas, 0)], fleet.run(self.requests, give_up_at=give_up_at))

    def fewest(self, slots: int) -> Trial:
        """If no number of replicas meets the target, the trial of the most that were tried."""
        late = 1 - self.target.share
        too_few, enough = 0, 1
        while not (best := self.fixed(slots, enough, late)).results.meets_target:
            if enough == self._most_replicas:
                return self.fixed(slots, enough)
            too_few, enough = enough, min(2 * enough, self._most_replicas)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if (trial := self.fixed(slots, middle, late)).results.meets_target:
                best, enough = trial, middle
            else:
                too_few = middle
        return best

    def autoscaled(self, slots: int, replicas: int) -> Trial:
        """From cold."""
        pool = Pool(replicas, slots, self._rank, bounds=(0, max(replicas, MOST_REPLICAS)))
        fleet = Fleet(self._hardware, [pool], target=self.target)
        results = fleet.run(self.requests)
        while fleet.clock.now < self._seconds:  # the last rate may be 0
            fleet.clock.tick()
        [running] = fleet.pools.values()
        return Trial(slots, running.sizes, results)

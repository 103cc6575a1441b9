"""`lorafleet simulate`: sizes a pool for a workload, and prints the results."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from lorafleet.cli.output import echo, echo_table
from lorafleet.errors import ConfigurationError
from lorafleet_cluster.simulator.fleet import (
    LatencyTarget,
    PoolSize,
    PoolSpec,
    SimulatedFleet,
    SimulationResults,
)
from lorafleet_cluster.simulator.hardware import HardwareModel
from lorafleet_cluster.simulator.workload import SyntheticWorkload, at_rate
from lorafleet_store.fleet.placement import Tier

MAX_REPLICAS = 256
MAX_REQUESTS = 1_000_000
MAX_WARM_UP = 20_000  # requests; otherwise ten for each adapter


@dataclass(frozen=True)
class SimulationRun:
    """One simulated pool: its slots, its size over time, and what it achieved."""

    slots: int
    sizes: Sequence[PoolSize]
    results: SimulationResults


class CapacityStudy:
    """Runs one set of requests on pools of different sizes."""

    def __init__(
        self,
        hardware: HardwareModel,
        workload: SyntheticWorkload,
        rates: Sequence[float],
        phase_s: float,
        target: LatencyTarget,
    ) -> None:
        """Draw the requests: each rate in turn, for about `phase_s` each."""
        counts = [math.ceil(min(rate * phase_s, MAX_REQUESTS + 1)) for rate in rates]
        if sum(counts) > MAX_REQUESTS:
            raise ConfigurationError(
                f"That is more than {MAX_REQUESTS:,} requests. Lower --rate or --minutes."
            )
        self.target, self._hardware, self._rank = target, hardware, max(workload.ranks)
        self._seconds = phase_s * len(rates)
        stream = workload.requests(seed=0)
        self._warm_up = list(itertools.islice(stream, min(10 * workload.adapters, MAX_WARM_UP)))
        self.requests = [
            request
            for phase, (rate, count) in enumerate(zip(rates, counts, strict=True))
            for request in at_rate(list(itertools.islice(stream, count)), rate, phase * phase_s)
        ]
        # More replicas than there are requests at once cannot help.
        longest = max(request.output_tokens for request in self.requests)
        at_once = max(rates) * (target.first_token_s + target.per_token_s * longest)
        self._max_replicas = min(math.ceil(at_once) + 1, MAX_REPLICAS)

    def fixed(self, slots: int, replicas: int, give_up_at: float = math.inf) -> SimulationRun:
        """Simulate a pool of fixed size, with caches that earlier traffic has warmed."""
        fleet = SimulatedFleet(
            self._hardware, [PoolSpec(replicas, slots, self._rank)], target=self.target
        )
        # A light load, since a queue would scatter the adapters.
        clients = math.ceil(replicas * min(slots, self._hardware.requests) / 2)
        fleet.run(self._warm_up, clients=clients)
        results = fleet.run(self.requests, give_up_at=give_up_at)
        return SimulationRun(slots, [PoolSize(0, replicas, 0)], results)

    def fewest(self, slots: int) -> SimulationRun:
        """Find the fewest replicas that meet the target. If none do, return the largest run."""
        late = 1 - self.target.share
        too_few, enough = 0, 1
        while not (best := self.fixed(slots, enough, late)).results.meets_target:
            if enough == self._max_replicas:
                return self.fixed(slots, enough)
            too_few, enough = enough, min(2 * enough, self._max_replicas)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if (run := self.fixed(slots, middle, late)).results.meets_target:
                best, enough = run, middle
            else:
                too_few = middle
        return best

    def autoscaled(self, slots: int, replicas: int) -> SimulationRun:
        """Simulate an autoscaled pool that starts cold, with `replicas` replicas."""
        pool = PoolSpec(replicas, slots, self._rank, bounds=(0, max(replicas, MAX_REPLICAS)))
        fleet = SimulatedFleet(self._hardware, [pool], target=self.target)
        results = fleet.run(self.requests)
        while fleet.clock.now < self._seconds:  # the last rate may be 0
            fleet.clock.tick()
        [running] = fleet.pools.values()
        return SimulationRun(slots, running.sizes, results)


def report(
    study: CapacityStudy,
    hardware: str,
    slot_counts: Sequence[int],
    replicas: int | None,
    autoscale: bool,
) -> None:
    """Simulate each number of slots, and print the results. `hardware` names the model's source."""
    _print_header(study, hardware)
    if autoscale:
        start = 1 if replicas is None else replicas
        runs = [study.autoscaled(slots, start) for slots in slot_counts]
        _print_sizes(runs)
    elif replicas:
        runs = [study.fixed(slots, replicas) for slots in slot_counts]
    else:
        runs = [study.fewest(slots) for slots in slot_counts]
    _print_results(runs)


def _print_header(study: CapacityStudy, hardware: str) -> None:
    target, requests = study.target, study.requests
    prompt = fmean(request.prompt_tokens for request in requests)
    output = fmean(request.output_tokens for request in requests)
    echo(f"Simulated, not measured. Hardware: {hardware}.")
    echo(
        f"{len(requests):,} requests, of {prompt:,.0f} tokens in and {output:,.0f} out on average."
    )
    echo(
        f"Target: {target.share:.0%} get a first token within {target.first_token_s:g} s, "
        f"and each later one within {target.per_token_s:g} s.\n"
    )


def _print_sizes(runs: Sequence[SimulationRun]) -> None:
    rows = [
        (
            run.slots,
            f"{size.time_s // 60:.0f}:{size.time_s % 60:02.0f}",
            size.running,
            size.starting,
        )
        for run in runs
        for size in run.sizes
    ]
    echo_table(("SLOTS", "TIME", "RUNNING", "STARTING"), rows)
    echo()


def _print_results(runs: Sequence[SimulationRun]) -> None:
    headings = ("SLOTS", "REPLICAS", "TARGET", "ON TIME", "FIRST P50", "FIRST P99", "LATER P99")
    echo_table((*headings, "TOKENS/S", "LOADS"), map(_row, runs))
    echo("\nLOADS: into a slot / into memory / onto disk, for each 1,000 requests.")


def _row(run: SimulationRun) -> Sequence[object]:
    results = run.results
    loads = (
        results.loads[tier] / len(results.finished) for tier in (Tier.SLOT, Tier.HOST, Tier.DISK)
    )
    sizes = sorted({size.running for size in run.sizes})
    return (
        run.slots,
        f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0],
        "met" if results.meets_target else "missed",
        f"{results.on_time:.1%}",
        f"{results.first_token_s(50):.2f} s",
        f"{results.first_token_s(99):.2f} s",
        f"{results.per_token_s(99):.3f} s",
        f"{results.output_tokens_per_s:,.0f}",
        " / ".join(f"{1000 * share:.0f}" for share in loads),
    )

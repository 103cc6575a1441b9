"""The highest rate at which a simulated fleet meets its target, and a peer's best setting."""

import itertools
import math
import multiprocessing
from collections.abc import Callable, Sequence

from benchmarks.peers import Peer
from lorafleet_cluster.simulator.fleet import LatencyTarget, PoolSpec, SimulatedFleet
from lorafleet_cluster.simulator.hardware import HardwareModel
from lorafleet_cluster.simulator.routers import RoutingPolicy
from lorafleet_cluster.simulator.workload import SyntheticWorkload, at_rate

WARM_UP, RAMP, MEASURED = 12_000, 1000, 8000  # requests
TUNING_SEED = 0
LATE = 1 - LatencyTarget().share
STEP = 1.06  # the widest gap between two rates that is interpolated over

Setting = tuple[float, ...]


class WarmedFleet:
    """A fleet warmed once. Every rate starts from a copy of it, and gets the same requests."""

    def __init__(
        self,
        workload: SyntheticWorkload,
        pools: Sequence[PoolSpec],
        policy: RoutingPolicy,
        seed: int,
        rate: float,
    ) -> None:
        """`rate` is a guess at the capacity. Runs on the tuning seed are half as long."""
        shorter = 2 if seed == TUNING_SEED else 1
        stream = workload.requests(seed)
        warm_up = list(itertools.islice(stream, WARM_UP))[-WARM_UP // shorter :]
        self._requests = list(itertools.islice(stream, RAMP + MEASURED // shorter))
        self._guess = rate
        self._fleet = SimulatedFleet(HardwareModel(), pools, policy)
        self._fleet.run(at_rate(warm_up, 0.9 * rate))

    def late(self, rate: float) -> float:
        """The share of requests that miss the target."""
        context = multiprocessing.get_context("fork")  # which copies the fleet
        share = context.Value("d", math.nan)

        def run() -> None:
            requests = at_rate(self._requests, rate)
            results = self._fleet.run(requests, unmeasured=RAMP, give_up_at=3 * LATE)
            share.value = 1 - results.on_time

        process = context.Process(target=run)
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError("A run failed.")
        return max(float(share.value), 1e-4)

    def capacity(self) -> float:
        """Find a rate on each side of the target, close together, and interpolate."""
        low, high = (0.0, 0.0), (math.inf, 1.0)  # rates, each with its share late
        rate = self._guess
        while high[0] > 1.001 * STEP * low[0]:
            if rate < 1:
                return 0
            late = self.late(rate)
            low, high = ((rate, late), high) if late <= LATE else (low, (rate, late))
            stride = STEP if LATE / 4 < late < 4 * LATE else STEP**2
            if low[0] and high[0] < math.inf:
                rate = math.sqrt(low[0] * high[0])
            else:
                rate *= stride if late <= LATE else 1 / stride
        part = math.log(LATE / low[1]) / math.log(high[1] / low[1])
        return low[0] * math.pow(high[0] / low[0], part)


def retune(
    peer: Peer, setting: Setting, rate: float, trial: Callable[[RoutingPolicy, float], WarmedFleet]
) -> tuple[Setting, float]:
    """Search again from each of the peer's other starts that does better than `setting`."""
    for start in peer.restarts:
        if start != setting and trial(peer.policy(start), rate).late(rate) < LATE:
            found = tune(peer, start, rate * STEP, trial)
            setting, rate = max((setting, rate), found, key=lambda pair: pair[1])
    return setting, rate


def tune(
    peer: Peer, setting: Setting, rate: float, trial: Callable[[RoutingPolicy, float], WarmedFleet]
) -> tuple[Setting, float]:
    """Climb the grid, one knob at a time, to the fewest late requests at about the capacity."""
    best = trial(peer.policy(setting), rate)
    rate = best.capacity()
    if not peer.grid:
        return setting, rate
    fewest, tried, start = best.late(rate), {setting}, setting
    for knob, values in enumerate(peer.grid):
        for direction in (1, -1):
            while 0 <= (index := values.index(setting[knob]) + direction) < len(values):
                other = (*setting[:knob], values[index], *setting[knob + 1 :])
                if other in tried:
                    break
                tried.add(other)
                rival = trial(peer.policy(other), rate)
                if (late := rival.late(rate)) >= fewest:
                    break
                best, fewest, setting = rival, late, other
    return setting, rate if setting == start else best.capacity()

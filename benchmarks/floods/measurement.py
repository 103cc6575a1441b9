"""The quiet tenant's waits, and the server's throughput, beside a flood or a good neighbour."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from benchmarks.floods.kinds import MAX_BATCH_SIZE, Flood, FloodScenario
from benchmarks.floods.traffic import (
    CallProgress,
    FloodRequest,
    TenantClient,
    Traffic,
    sending,
    wait_for_condition,
)
from lorafleet.errors import LorafleetError

PROBE_TOKENS = 8
LONGEST_REST_S = 0.5  # between probes. It is random, so that they meet a step at any point
SETTLE_S = 1  # after a window's last probe, so that resuming what it paused counts in the window
DRAIN_S = 180
ROUND = (True, False, False, True)  # whether the quiet tenant is there. A steady drift cancels


@dataclass(frozen=True)
class Durations:
    fill_s: float
    wait_s: float
    window_s: float
    rounds: int


@dataclass
class FloodResult:
    """One flood's measurements. Waits are for the first token, and infinite if it timed out."""

    flooded_s: list[float] = field(default_factory=list)
    neighboured_s: list[float] = field(default_factory=list)
    alone: list[tuple[int, float]] = field(default_factory=list)  # each window's tokens and length
    shared: list[tuple[int, float]] = field(default_factory=list)
    was_full: bool = False
    failures: list[str] = field(default_factory=list)


@dataclass
class FloodMeasurement:
    scenario: FloodScenario
    loud: TenantClient
    quiet: TenantClient
    durations: Durations

    async def beside_a_neighbour(self, floods: Iterable[tuple[Flood, FloodResult]]) -> None:
        """Measure the baseline, beside a tenant whose ordinary requests all but fill the batch."""
        waits: dict[Callable[[FloodScenario, int], FloodRequest], list[float]] = {}
        floods = list(floods)
        for flood, result in floods:
            await self._warm(flood, result)
        async with sending(self.loud, self.scenario.ordinary(MAX_BATCH_SIZE - 1)) as (traffic,):
            await wait_for_condition(
                lambda: _num_answered(traffic) >= MAX_BATCH_SIZE - 1, self.durations.fill_s
            )
            for flood, result in floods:
                if flood.quiet_request not in waits:
                    probes = await self._probes(flood, result, num_tokens=1)
                    waits[flood.quiet_request] = list(map(_wait, probes))
                result.neighboured_s += waits[flood.quiet_request]

    async def under_flood(self, flood: Flood, result: FloodResult) -> None:
        """Measure the quiet tenant's waits, and the throughput with and without it."""
        scenario, durations = self.scenario, self.durations
        await self._warm(flood, result)
        callers = flood.callers(scenario), scenario.ordinary(flood.num_ordinary)
        async with sending(self.loud, *callers) as (traffic, ordinary):

            def is_full() -> bool:
                is_busy = _num_answered(ordinary) >= flood.num_ordinary
                return is_busy and flood.is_full(scenario, traffic)

            result.was_full = await wait_for_condition(is_full, durations.fill_s)
            start = await self._next_delivery(traffic)
            for is_shared in ROUND * durations.rounds:
                probes = await self._probes(flood, result, PROBE_TOKENS) if is_shared else []
                result.flooded_s += map(_wait, probes)
                if math.inf in result.flooded_s:
                    break  # with the quiet tenant shut out, there is no sharing to put a cost on
                await asyncio.sleep(SETTLE_S if is_shared else durations.window_s + SETTLE_S)
                end = await self._next_delivery(traffic)
                tokens = _tokens([*traffic.calls, *ordinary.calls, *probes], start, end)
                (result.shared if is_shared else result.alone).append((tokens, end - start))
                start = end
            result.failures += traffic.failures + ordinary.failures

    async def _warm(self, flood: Flood, result: FloodResult) -> None:
        """Load the quiet tenant's adapter, and wait for the server to drop earlier traffic."""
        await self._probe(flood, result, 1, DRAIN_S)

    async def _probes(
        self, flood: Flood, result: FloodResult, num_tokens: int
    ) -> list[CallProgress]:
        probes: list[CallProgress] = []
        end = time.monotonic() + self.durations.window_s
        while not probes or time.monotonic() < end:
            await asyncio.sleep(random.uniform(0, LONGEST_REST_S))
            probes.append(await self._probe(flood, result, num_tokens, self.durations.wait_s))
        return probes

    async def _probe(
        self, flood: Flood, result: FloodResult, num_tokens: int, limit_s: float
    ) -> CallProgress:
        call = CallProgress(flood.quiet_request(self.scenario, num_tokens), self.quiet.clock())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(limit_s):
                    await self.quiet.call(call)
        except LorafleetError as error:
            result.failures.append(f"The quiet tenant's: {error}")
        return call

    async def _next_delivery(self, traffic: Traffic) -> float:
        """Wait for the flood's next tokens. Windows end there, as some come seconds apart."""

        def later() -> list[float]:
            recent = (
                call for call in traffic.calls if call.arrivals and call.arrivals[-1][0] > now
            )
            return [when for call in recent for when, _ in call.arrivals if when > now]

        now = self.loud.clock()
        await wait_for_condition(later, self.durations.wait_s)
        return min(later(), default=self.loud.clock())


def _num_answered(traffic: Traffic) -> int:
    return sum(bool(call.arrivals) for call in traffic.calls)


def _wait(probe: CallProgress) -> float:
    return probe.first_token if probe.arrivals else math.inf


def _tokens(calls: Iterable[CallProgress], start: float, end: float) -> int:
    """Output tokens. Where an answer has at most one, the work is its prompt, so that counts."""
    total = 0
    for call in calls:
        counts = [count for when, count in call.arrivals if start < when <= end]
        if isinstance(call.sent, FloodRequest) and call.sent.fields.get("max_tokens") in (0, 1):
            total += len(counts) * len(call.sent.fields["prompt"])
        total += sum(counts)
    return total

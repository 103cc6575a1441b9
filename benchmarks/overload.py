"""How much useful work a fleet does when it is offered more than it can serve.

Run it from the repository's root: .venv/bin/python -m benchmarks.overload
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import lorafleet
from benchmarks.fleet import NO_DRAFTS, Fleet, serving
from lorafleet_cluster.config import DEFAULT_MODEL

EXAMPLES = sorted(Path("examples/adapters").iterdir())
FACTORS = (0.5, 1, 2, 5, 10)
MAX_BATCH_SIZE = 16  # in the replica. With more, too few batches would end within a step
PROMPT_TOKENS, NEW_TOKENS = 16, range(16, 49)  # answers differ, or they would end in waves
TIMEOUT_S = 60  # an answer that comes later is of no use
ROUNDS, TURN_S = 10, 8  # the machine's speed drifts, so the highest load also takes turns with 1
SETTLING = 0.25  # of each step, which is not counted


@dataclass(frozen=True)
class Outcome:
    began: float
    ended: float
    tokens: int = 0
    error: lorafleet.LorafleetError | None = None


@dataclass(frozen=True)
class LoadStep:
    start: float
    seconds: float
    outcomes: list[Outcome]

    @property
    def tokens_a_second(self) -> float:
        """The goodput: tokens of the requests that ended while the load was on."""
        tokens = sum(each.tokens for each in self.outcomes if self._counts(each.ended))
        return tokens / (self.seconds * (1 - SETTLING))

    @property
    def offered(self) -> list[Outcome]:
        """The requests that began in the step, however late they ended."""
        return [each for each in self.outcomes if self._counts(each.began)]

    def _counts(self, time: float) -> bool:
        return SETTLING < (time - self.start) / self.seconds <= 1


class LoadGenerator:
    def __init__(self, models: list[lorafleet.AsyncModel], seconds: float) -> None:
        self._models = models
        self._seconds = seconds
        self._rng = random.Random(0)

    async def closed(self) -> LoadStep:
        """Enough callers to keep the replica full, and too few to be refused."""

        async def client_loop() -> None:
            while time.monotonic() < start + self._seconds:
                outcomes.append(await self._request(time.monotonic()))

        start, outcomes = time.monotonic(), list[Outcome]()
        await asyncio.gather(*(client_loop() for _ in range(MAX_BATCH_SIZE * 3 // 2)))
        return LoadStep(start, self._seconds, outcomes)

    async def open(self, rate: float) -> LoadStep:
        """Poisson arrivals, which wait for no answer. Latency counts from when each was due."""
        start = time.monotonic()
        tasks = await self._offer(rate, self._seconds)
        return LoadStep(start, self._seconds, await asyncio.gather(*tasks))

    async def in_turns(self, rates: tuple[float, float]) -> list[list[float]]:
        """Useful tokens a second in each turn, by rate. The queue never empties between them."""
        tasks, starts = await self._offer(max(rates), TURN_S), list[float]()
        for rate in rates * ROUNDS:
            starts.append(time.monotonic())
            tasks += await self._offer(rate, TURN_S)
        outcomes = await asyncio.gather(*tasks)
        useful = [
            sum(each.tokens for each in outcomes if 0 < each.ended - start <= TURN_S) / TURN_S
            for start in starts
        ]
        return [useful[0::2], useful[1::2]]

    async def _offer(self, rate: float, seconds: float) -> list[asyncio.Task[Outcome]]:
        start = due = time.monotonic()
        tasks = []
        while (due := due + self._rng.expovariate(rate)) < start + seconds:
            await asyncio.sleep(due - time.monotonic())
            tasks.append(asyncio.create_task(self._request(due)))
        await asyncio.sleep(start + seconds - time.monotonic())
        return tasks

    async def _request(self, began: float) -> Outcome:
        model, length = self._rng.choice(self._models), self._rng.choice(NEW_TOKENS)
        prompt = self._rng.choices(range(100, 10_000), k=PROMPT_TOKENS)
        try:
            answer = await model.complete(prompt, max_tokens=length, temperature=0, ignore_eos=True)
        except lorafleet.LorafleetError as error:
            return Outcome(began, time.monotonic(), error=error)
        return Outcome(began, time.monotonic(), len(answer.token_ids))


def latency(outcomes: list[Outcome]) -> str:
    if not outcomes:
        return ""
    median, slow = np.percentile([1000 * (each.ended - each.began) for each in outcomes], [50, 99])
    return f"{median:,.0f} ({slow:,.0f})"


async def measure(fleet: Fleet, seconds: float) -> None:
    async with lorafleet.AsyncClient(fleet.address, fleet.key, TIMEOUT_S, max_retries=0) as client:
        models = [client.model(folder.name) for folder in EXAMPLES]
        for model, folder in zip(models, EXAMPLES, strict=True):
            await model.push(folder)
            await model.warm()
        load = LoadGenerator(models, seconds)
        capacity = (await load.closed()).tokens_a_second
        rate = capacity / float(np.mean(NEW_TOKENS))
        print(f"Capacity: {capacity:.0f} tokens or {rate:.1f} requests a second", flush=True)
        steps = {factor: await load.open(factor * rate) for factor in FACTORS}
        full, flooded = await load.in_turns((rate, FACTORS[-1] * rate))

    peak = max(capacity, *(step.tokens_a_second for step in steps.values()))
    print(
        "| Offered | Useful tokens/s | Of the peak | Completed | Refused | Failed "
        "| Refusal, ms (p99) | Completed, ms (p99) |\n|---|---|---|---|---|---|---|---|"
    )
    for factor, step in steps.items():
        useful, outcomes = step.tokens_a_second, step.offered
        completed = [each for each in outcomes if not each.error]
        refused = [each for each in outcomes if isinstance(each.error, lorafleet.OverloadedError)]
        num_failed = len(outcomes) - len(completed) - len(refused)
        print(
            f"| {factor} | {useful:.0f} | {useful / peak:.0%} | {len(completed)} | {len(refused)} "
            f"| {num_failed} | {latency(refused)} | {latency(completed)} |"
        )
    ratios = np.divide(flooded, full)
    print(
        f"In turns: {np.mean(full):.0f} tokens/s at capacity, and {np.mean(flooded):.0f} at "
        f"{FACTORS[-1]} times it, which is {sum(flooded) / sum(full):.0%} "
        f"({ratios.min():.0%} to {ratios.max():.0%} in single rounds)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40, help="of each step")
    parser.add_argument("--cpus", type=int, help="for the replica. By default it takes them all")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "fleet.yaml")
        pool = NO_DRAFTS | {"max_requests": MAX_BATCH_SIZE, "cpus": arguments.cpus}
        base = {"model": DEFAULT_MODEL, "pools": [pool]}
        config.write_text(json.dumps({"bases": [base]}))
        with serving(Path(scratch, "data"), ["--config", str(config)]) as fleet:
            asyncio.run(measure(fleet, arguments.seconds))


if __name__ == "__main__":
    main()

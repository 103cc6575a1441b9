"""Sends the same requests in turn to a pool that speculates and to one that does not.

Run it from the repository's root: .venv/bin/python -m benchmarks.speculation
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice, permutations
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.fleet import NO_DRAFTS, Fleet, serving
from benchmarks.speculation import proofreader
from benchmarks.speed.assets import WORK, Assets
from benchmarks.speed.server import num_cores
from lorafleet import AsyncClient
from lorafleet_cluster.config import DEFAULT_MODEL

SIDES = {"plain": NO_DRAFTS, "speculating": {}}  # a base each, by id
SUBJECTS = ("a fox", "a sailor", "the moon", "a baker", "an old map", "a storm", "a violin")
EDIT_TOKENS, PROSE_TOKENS = 256, 96  # the most in an answer
REPORT_S = 1.5  # a replica's counters are up to a second old


@dataclass(frozen=True)
class Workload:
    title: str
    is_edit: bool
    concurrency: int
    temperature: float

    def prompts(self) -> Iterator[str]:
        """Yield prompts without end. They are its own, so none is in the prefix cache."""
        rng = random.Random(self.title)
        if self.is_edit:
            texts = cycle(proofreader.paragraphs(is_held_out=True))
            return (proofreader.prompt_for(text, rng) for text in texts)
        stories = [
            f"Write a story about {a}, {b} and {c}." for a, b, c in permutations(SUBJECTS, 3)
        ]
        return cycle(rng.sample(stories, len(stories)))


WORKLOADS = {
    "edit": Workload("1 edit", True, 1, 0),
    "edit-sampled": Workload("1 edit, sampled", True, 1, 0.7),
    "edit-8": Workload("8 edits", True, 8, 0),
    "prose": Workload("1 story", False, 1, 0),
    "prose-sampled": Workload("1 story, sampled", False, 1, 0.7),
    "prose-8": Workload("8 stories, sampled", False, 8, 0.7),
    "prose-32": Workload("32 stories, sampled", False, 32, 0.7),
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="on the hub, or a folder. It needs a chat template")
    add("--pool", type=json.loads, default={}, help="settings of both pools, as JSON")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--rounds", type=int, default=8, help="of each workload")
    add("--examples", type=int, default=64, help="to train the adapter on")
    add("--work", type=Path, default=WORK, help="where the adapter is kept between runs")
    return parser.parse_args()


async def answer(
    client: AsyncClient, side: str, workload: Workload, prompts: list[str]
) -> tuple[list[list[int]], float]:
    """Send the prompts at once. Return the answers' tokens, and the seconds until the last."""
    model = client.model(f"proofreader-{side}" if workload.is_edit else side)
    options: Any = {
        "temperature": workload.temperature,
        "max_tokens": EDIT_TOKENS if workload.is_edit else PROSE_TOKENS,
    }
    start = time.perf_counter()
    answers = await asyncio.gather(
        *(model.chat(prompt, seed=seed, **options) for seed, prompt in enumerate(prompts))
    )
    return [each.token_ids for each in answers], time.perf_counter() - start


async def counters(client: AsyncClient) -> Counter[str]:
    await asyncio.sleep(REPORT_S)
    pools = (await client.status()).pools
    return next(Counter(pool.replicas[0].counters) for pool in pools if pool.name == "speculating")


async def measure(client: AsyncClient, workload: Workload, num_rounds: int) -> list[str]:
    """Return a workload's row of the table. Exit if speculation changes a token."""
    prompts, before = workload.prompts(), await counters(client)
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    num_tokens = 0
    for order in islice(cycle(permutations(SIDES)), num_rounds):
        batch, tokens = list(islice(prompts, workload.concurrency)), {}
        for side in order:
            tokens[side], took = await answer(client, side, workload, batch)
            seconds[side].append(took)
        if tokens["plain"] != tokens["speculating"]:
            sys.exit(f"Speculation changed an answer to one of {batch}.")
        num_tokens += sum(map(len, tokens["plain"]))
    counts = await counters(client) - before
    plain, speculating = (num_tokens / sum(each) for each in seconds.values())
    ratios = [slow / fast for slow, fast in zip(*seconds.values(), strict=True)]
    return [
        workload.title,
        f"{plain:.1f}",
        f"{speculating:.1f}",
        f"{speculating / plain:.2f}",
        f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{counts['accepted_draft_tokens']} of {counts['draft_tokens']}",
    ]


async def compare(fleet: Fleet, adapter: Path, flags: argparse.Namespace) -> None:
    async with AsyncClient(fleet.address, fleet.key, timeout=None) as client:
        for side in SIDES:
            await client.model(f"proofreader-{side}").push(adapter, base=side)
            await client.model(f"proofreader-{side}").chat("Warm up.", max_tokens=4)
        print("| Work | Tokens/s without | With | Ratio | In each round | Drafts accepted |")
        print("|---|---|---|---|---|---|")
        for name in flags.workloads:
            row = await measure(client, WORKLOADS[name], flags.rounds)
            print("|", " | ".join(row), "|", flush=True)
    print("\nAll answers had the same tokens with and without speculation.")


def main() -> None:
    flags = parse()
    assets = Assets(flags.model, flags.work)
    adapter = proofreader.trained(assets, flags.examples)
    pool = {"cpus": num_cores()} | flags.pool  # only one of the two works at a time
    bases = [
        {"model": str(assets.model), "id": side, "pools": [pool | own | {"name": side}]}
        for side, own in SIDES.items()
    ]
    with tempfile.TemporaryDirectory(dir=assets.folder) as scratch:
        (config := Path(scratch, "fleet.yaml")).write_text(json.dumps({"bases": bases}))
        with serving(Path(scratch, "data"), ["--config", str(config)]) as fleet:
            asyncio.run(compare(fleet, adapter, flags))


if __name__ == "__main__":
    main()

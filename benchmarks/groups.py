"""Answers a second for a trainer's group, as one request and as many, beside PEFT's `generate`.

Run it from the repository's root: .venv/bin/python -m benchmarks.groups
"""

import argparse
import asyncio
import os
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx

import lorafleet
from benchmarks.fleet import NO_DRAFTS, Fleet
from benchmarks.speed import ours
from benchmarks.speed.assets import FULL, WORK, Assets
from benchmarks.speed.report import table
from lorafleet_cluster.config import DEFAULT_MODEL
from lorafleet_cluster.environment import NO_HUB_KERNEL

OPTIONS: dict[str, Any] = {
    "temperature": 0.8,
    "logprobs": 0,
    "logprobs_mode": "processed_logprobs",
    "ignore_eos": True,
}
PEFT_TOKENS = 3000  # of prompts in its batch, since it reads and stores the prompt for each answer
REPORT_S = 1.5  # for a replica's counters to reach the gateway

Row = list[str]


async def measure(fleet: Fleet, assets: Assets, name: str, flags: argparse.Namespace) -> list[Row]:
    options, rng = OPTIONS | {"max_tokens": flags.new_tokens}, random.Random(0)

    async def by_sdk(prompt: list[int]) -> None:
        await model.complete_many([prompt], n=flags.answers, **options)

    async def by_http(prompt: list[int]) -> None:
        body = {"model": name, "prompt": prompt, "n": flags.answers, "return_token_ids": True}
        (await http.post("/completions", json=body | options)).raise_for_status().json()

    async def separately(prompt: list[int]) -> None:
        await asyncio.gather(*(model.complete(prompt, **options) for _ in range(flags.answers)))

    async def computed_tokens() -> int:
        await asyncio.sleep(REPORT_S)
        (pool,) = (await client.status()).pools
        return sum(replica.counters["computed_tokens"] for replica in pool.replicas)

    ways: dict[str, Callable[[list[int]], Awaitable[None]]] = {
        "One request, SDK": by_sdk,
        "One request, HTTP": by_http,
        "A request for each, SDK": separately,
    }
    headers, rows = {"authorization": f"Bearer {fleet.key}"}, []
    async with (
        lorafleet.AsyncClient(fleet.address, fleet.key) as client,
        httpx.AsyncClient(
            base_url=fleet.url, headers=headers, timeout=600, trust_env=False
        ) as http,
    ):
        model = client.model(name)
        await model.complete_many(["Hello"], n=32, max_tokens=2, **OPTIONS)
        total = await computed_tokens()
        for length in flags.prompt_tokens:
            for way, sample in ways.items():
                prompt, start = rng.choices(assets.token_ids, k=length), time.perf_counter()
                await sample(prompt)
                seconds = time.perf_counter() - start
                before, total = total, await computed_tokens()
                read = total - before - flags.answers * (flags.new_tokens - 1)
                rows.append(_row(length, way, flags.answers, seconds, read))
    return rows


def measure_peft(assets: Assets, adapter: Path, flags: argparse.Namespace) -> list[Row]:
    os.environ.update(NO_HUB_KERNEL)
    import torch

    from benchmarks.speed.peft_server import load

    model, rng, rows = load(str(assets.model), [adapter]), random.Random(0), []
    generate = partial(
        model.generate,
        do_sample=True,
        temperature=OPTIONS["temperature"],
        top_k=0,
        eos_token_id=None,
    )
    generate(torch.tensor([assets.token_ids[:8]]), max_new_tokens=2)
    for length in flags.prompt_tokens:
        count = min(max(PEFT_TOKENS // length, 1), flags.answers)
        prompt, start = torch.tensor([rng.choices(assets.token_ids, k=length)]), time.perf_counter()
        generate(prompt, max_new_tokens=flags.new_tokens, num_return_sequences=count)
        seconds = time.perf_counter() - start
        rows.append(_row(length, "PEFT, `num_return_sequences`", count, seconds, count * length))
    return rows


def _row(length: int, way: str, answers: int, seconds: float, read: int) -> Row:
    return [str(length), way, str(answers), f"{answers / seconds:.1f}", f"{read:,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--work", type=Path, default=WORK)
    parser.add_argument("--answers", type=int, default=256)
    parser.add_argument("--prompt-tokens", type=int, nargs="+", default=[24, 500])
    parser.add_argument("--new-tokens", type=int, default=8)
    flags = parser.parse_args()
    assets = Assets(flags.model, flags.work)
    (adapter,) = assets.adapters(FULL, 1)
    with ours.fleet_of(assets, [adapter], NO_DRAFTS) as (fleet, _):
        rows = asyncio.run(measure(fleet, assets, adapter.name, flags))
    rows = sorted(rows + measure_peft(assets, adapter, flags), key=lambda row: int(row[0]))
    print(table(["Prompt", "Sent as", "Answers", "Answers/s", "Prompt tokens computed"], rows))


if __name__ == "__main__":
    main()

"""Output tokens a second through the gateway, beside transformers + PEFT in the same run.

Run it from the repository's root: .venv/bin/python -m benchmarks.yardstick
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import lorafleet
from benchmarks.fleet import Fleet, serving
from cluster.config import DEFAULT_MODEL

NUM_REQUESTS, PROMPT_TOKENS, NEW_TOKENS, RANK = 32, 64, 64, 16
NAMES = [f"a{index}" for index in range(NUM_REQUESTS)]
BASE = "__base__"  # PEFT's name for it
WORKLOADS = {
    "32 requests, 32 adapters": NAMES,
    "32 requests, 1 adapter": NAMES[:1] * NUM_REQUESTS,
    "32 requests, base": [BASE] * NUM_REQUESTS,
    "1 request, adapter": NAMES[:1],
}

Tokens = list[list[int]]


def make_adapters(model_id: str, folder: Path) -> Any:
    """PEFT's model with all the adapters loaded. They are saved in `folder` too."""
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    base = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    model = get_peft_model(base, config, NAMES[0])
    for name in NAMES[1:]:
        model.add_adapter(name, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    model.save_pretrained(str(folder))
    return model.eval()


def ask_peft(model: Any, prompts: torch.Tensor, names: list[str]) -> Tokens:
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        adapter_names=names,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        eos_token_id=None,
    )
    return list(output[:, PROMPT_TOKENS:].tolist())


def ask_fleet(fleet: Fleet, base: str, prompts: torch.Tensor, names: list[str]) -> Tokens:
    async def stream(model: lorafleet.AsyncModel, prompt: list[int]) -> list[int]:
        parts = model.stream_complete(prompt, max_tokens=NEW_TOKENS, temperature=0, ignore_eos=True)
        return [token async for part in parts for token in part.token_ids]

    async def ask_all() -> Tokens:
        async with lorafleet.AsyncClient(fleet.address, fleet.key) as client:
            models = [client.model(base if name == BASE else name) for name in names]
            return await asyncio.gather(*map(stream, models, prompts.tolist()))

    return asyncio.run(ask_all())


def timed(ask: Callable[[], Tokens]) -> tuple[float, Tokens]:
    start = time.perf_counter()
    answers = ask()
    return sum(map(len, answers)) / (time.perf_counter() - start), answers


def summary(rates: list[float]) -> str:
    return f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as scratch:
        peft = make_adapters(arguments.model, Path(scratch))
        flags = ["--model", arguments.model, "--replicas", "1"]
        with serving(Path(scratch, "data"), flags) as fleet:
            with lorafleet.Client(fleet.address, fleet.key) as client:
                versions = [client.model(name).push(Path(scratch, name)) for name in NAMES]
            ours = partial(ask_fleet, fleet, versions[0].base)
            ours(torch.randint(100, 10_000, (NUM_REQUESTS, PROMPT_TOKENS)), NAMES)  # loads them

            print("| Work | lorafleet | transformers + PEFT | Ratio | Same tokens |")
            print("|---|---|---|---|---|")
            for label, names in WORKLOADS.items():
                our_rates, peft_rates, num_same = [], [], 0
                for _ in range(arguments.runs):
                    prompts = torch.randint(100, 10_000, (len(names), PROMPT_TOKENS))
                    our_rate, answers = timed(partial(ours, prompts, names))
                    peft_rate, expected = timed(partial(ask_peft, peft, prompts, names))
                    our_rates.append(our_rate)
                    peft_rates.append(peft_rate)
                    num_same += sum(a == b for a, b in zip(answers, expected, strict=True))
                ratio = statistics.median(our_rates) / statistics.median(peft_rates)
                print(
                    f"| {label} | {summary(our_rates)} | {summary(peft_rates)} | {ratio:.1f} "
                    f"| {num_same} of {arguments.runs * len(names)} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""Checks the built-in engine against PEFT on a GPU, and times both. The 8B shape needs 80 GB.

Run it from the repository's root: python -m benchmarks.gpu
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu.models import (
    BASE,
    SHAPES,
    AdapterPrompt,
    EngineLoop,
    add_adapters,
    make_base,
    updates_of,
)
from lorafleet.errors import LorafleetError
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner, start_kernels
from lorafleet_deployments.protocol import EngineSettings, SamplingParams, Token

LARGEST_RATIO = 2  # of the engine's error to PEFT's own at that precision
CHECKED_TOKENS, ALTERNATIVES = 8, 20
KV_CACHE_BYTES = {"8b": 4 << 30, "tiny": 1 << 20}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="8b")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--adapters", type=int, default=32, help="and as many requests")
    add("--rank", type=int, default=16)
    add("--prompt-tokens", type=int, default=64)
    add("--new-tokens", type=int, default=64)
    add("--runs", type=int, default=3)
    flags = parser.parse_args()
    if min(value for value in vars(flags).values() if isinstance(value, int)) < 1:
        parser.error("every number must be at least 1")
    return flags


def new_requests(names: Sequence[str], flags: argparse.Namespace) -> list[AdapterPrompt]:
    """Draw fresh prompts each time, since the prefix cache would remember old ones."""
    prompts = torch.randint(SHAPES[flags.shape][0], (len(names), flags.prompt_tokens))
    return list(zip(names, prompts.tolist(), strict=True))


def time_all(ours: EngineLoop, peft: Any, names: list[str], flags: argparse.Namespace) -> None:
    def by_us(adapters: list[str], temperature: float) -> float:
        requests, start = new_requests(adapters, flags), time.perf_counter()
        ours.answer(requests, flags.new_tokens, SamplingParams(temperature))
        return count * int(flags.new_tokens) / (time.perf_counter() - start)

    def by_peft(length: int) -> float:
        prompts = torch.tensor([prompt for _, prompt in new_requests(names, flags)]).to(peft.device)
        options = {"attention_mask": torch.ones_like(prompts), "do_sample": False}
        start = time.perf_counter()
        peft.generate(prompts, adapter_names=names, max_new_tokens=length, **options).cpu()
        return count * length / (time.perf_counter() - start)

    def show(title: str, runs: Sequence[float]) -> None:
        spread = f"{median(runs):,.0f} ({min(runs):,.0f} to {max(runs):,.0f})"
        print(f"| {title} | {spread} | {median(runs) / base:.1%} |", flush=True)

    count = len(names)
    cases = {
        "base": ([BASE] * count, 0),
        "1 adapter": (names[:1] * count, 0),
        f"{count} distinct adapters": (names, 0),
        f"{count} distinct adapters, at temperature 1": (names, 1),
    }
    # The first round compiles kernels and captures graphs.
    _, *rounds = ([by_us(*case) for case in cases.values()] for _ in range(1 + flags.runs))
    base = median(rates[0] for rates in rounds)
    print(f"| {count} requests | Output tokens a second | Of our base's |\n|---|---|---|")
    for title, *runs in zip(cases, *rounds, strict=True):
        show(f"lorafleet, {title}", runs)
    by_peft(1)
    show(f"PEFT, {count} distinct adapters", [by_peft(flags.new_tokens)])  # once, as it is slow


@torch.no_grad()
def teacher_forced(peft: Any, requests: list[AdapterPrompt], answers: list[list[Token]]) -> Tensor:
    """PEFT's log-probabilities for the engine's alternatives: [answers, tokens * alternatives]."""
    pairs = list(zip(requests, answers, strict=True))
    ids = [prompt + [token.id for token in answer[:-1]] for (_, prompt), answer in pairs]
    top = [[[each for each, _ in token.top] for token in answer] for answer in answers]
    options = {"adapter_names": [name for name, _ in requests], "logits_to_keep": CHECKED_TOKENS}
    logits: Tensor = peft(torch.tensor(ids, device=peft.device), **options).logits
    return logits.float().log_softmax(-1).cpu().gather(2, torch.tensor(top)).flatten(1)


def check(ours: EngineLoop, peft: Any, requests: list[AdapterPrompt]) -> bool:
    """Compare the engine's error with PEFT's own. This leaves PEFT's model in float32."""
    # So that the graph which is checked was captured for other adapters and pages.
    ours.answer([(requests[-1][0], prompt[::-1]) for _, prompt in requests], 2, SamplingParams())
    answers = ours.answer(requests, CHECKED_TOKENS, SamplingParams(logprobs=ALTERNATIVES))
    found = torch.tensor([[p for token in each for _, p in token.top] for each in answers])
    rounded = teacher_forced(peft, requests, answers)
    expected = teacher_forced(peft.float(), requests, answers)
    unadapted = teacher_forced(peft, [(BASE, prompt) for _, prompt in requests], answers)

    pefts_error = (rounded - expected).norm(dim=1)
    ratios = (found - expected).norm(dim=1) / pefts_error
    mistaken = ((unadapted - expected).norm(dim=1) / pefts_error)[[n != BASE for n, _ in requests]]
    print(
        f"\nIn one mixed batch, our error against float32 PEFT is {ratios.min():.2f} to "
        f"{ratios.max():.2f} times PEFT's own, and may be {LARGEST_RATIO}. Leaving the adapter "
        f"out gives at least {mistaken.min():.1f}, and must give more than {LARGEST_RATIO}."
    )
    return bool(ratios.max() <= LARGEST_RATIO < mistaken.min())


def main() -> None:
    flags = parse()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # as the engine does
    names = [f"adapter{number}" for number in range(flags.adapters)]
    with tempfile.TemporaryDirectory() as folder:
        settings = EngineSettings(
            *(Path(folder), "cuda", flags.dtype, None, flags.rank),
            context_length=flags.prompt_tokens + max(flags.new_tokens, CHECKED_TOKENS),
            threads=1,
            kv_cache_bytes=KV_CACHE_BYTES[flags.shape],
        )
        kernels = start_kernels(settings)
        base = make_base(flags.shape, settings.model, kernels.device, kernels.dtype)
        model = ModelRunner(settings, kernels)
    peft = add_adapters(base, names, flags.rank)
    ours = EngineLoop(model, {name: model.pack(updates_of(peft, name)) for name in names})

    is_real = kernels.device.type == "cuda"
    device = (
        torch.cuda.get_device_name() if is_real else "Triton's interpreter, so times mean nothing"
    )
    print(f"The {flags.shape} shape in {flags.dtype}, at rank {flags.rank}, on {device}.\n")
    time_all(ours, peft, names, flags)
    if not check(ours, peft, new_requests([BASE, *names], flags)):
        sys.exit("The check failed.")


if __name__ == "__main__":
    try:
        main()
    except LorafleetError as error:
        sys.exit(str(error))

"""Output tokens a second with the base, one adapter and all distinct, beside the limit and PEFT."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from statistics import median
from typing import Any

import torch

from benchmarks.gpu.engine_loop import Request, answer, time_device, time_graph
from benchmarks.gpu.models import BASE, adapter_names, kv_bytes
from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.lora_batch import PreparedAdapter
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.protocol import SamplingParams

DISTINCT_TARGETS = {32: 0.9, 256: 0.7}  # of our base's rate, by the number of requests
BASE_TARGET = 0.7  # of the memory-bound limit
PEFT_STEPS = 4
GREEDY, NUCLEUS = SamplingParams(), SamplingParams(1.0, top_p=0.9)


@dataclass(frozen=True)
class Workload:
    config: Any
    prompt_tokens: int
    new_tokens: int
    runs: int

    def prompts(self, count: int) -> torch.Tensor:
        return torch.randint(self.config.vocab_size, (count, self.prompt_tokens))


def measure_bandwidth() -> float:
    """Return the most bytes a second that the device's memory gives, to a sum or to a copy."""
    # Not zeros, which can move faster than real values.
    source, target = torch.randn(2, 1 << (29 if device.IS_REAL else 10), device=device.DEVICE)

    def read() -> None:
        source.sum()

    def copy() -> None:
        target.copy_(source)

    return int(source.nbytes) / min(time_graph(read), time_graph(copy) / 2)


def time_peft(peft: Any, workload: Workload, counts: Sequence[int]) -> None:
    """Time PEFT's decoding, with as many distinct adapters as it has."""

    def time_step(names: list[str]) -> float:
        prompts = workload.prompts(len(names)).to(peft.device)
        options = {"attention_mask": torch.ones_like(prompts), "adapter_names": names}
        _, short_s, long_s = (
            time_device(partial(peft.generate, prompts, max_new_tokens=length, **options))
            for length in (2, 1, 1 + PEFT_STEPS)  # the first warms up
        )
        return (long_s - short_s) / PEFT_STEPS

    print("| Requests | Adapters | Tokens a second, decoding |\n|---|---|---|")
    for count in counts:
        cases = {"none": [BASE] * count, "one": adapter_names(1) * count}
        if 1 < count <= len(peft.peft_config):
            cases["distinct"] = adapter_names(count)
        for title, names in cases.items():
            print(f"| {count} | {title} | {count / time_step(names):,.0f} |")


def time_engine(
    model: ModelRunner,
    in_host: list[PreparedAdapter],
    workload: Workload,
    counts: Sequence[int],
    bandwidth: float,
) -> None:
    """Time the engine. Distinct adapters are copies of `in_host`, each in memory of its own."""
    print(
        "| Requests | Adapters | Tokens a second, decoding | Of our base's | Of the memory-bound "
        "limit | Tokens a second, with prompts and loads | Target |\n|---|---|---|---|---|---|---|"
    )
    for count in counts:
        _time_cases(model, list(islice(cycle(in_host), count)), workload, bandwidth)


def _time_cases(
    model: ModelRunner, in_host: list[PreparedAdapter], workload: Workload, bandwidth: float
) -> None:
    kernels, count = model.kernels, len(in_host)
    # A step reads every weight but the embedding, every adapter, and all keys and values.
    shapes = (each.shape for each in model.layers.values() if each.kind in ("linear", "head"))
    num_tokens = count * (workload.prompt_tokens + workload.new_tokens // 2)
    base_bytes = kernels.dtype.itemsize * sum(outputs * inputs for outputs, inputs in shapes)
    base_bytes += num_tokens * kv_bytes(workload.config, kernels.dtype)
    base_step_s = 0.0

    def show(
        title: str,
        adapters: Callable[[], Sequence[PreparedAdapter | Future[PreparedAdapter] | None]],
        used: list[PreparedAdapter],
        target: str = "",
        sampling: SamplingParams = GREEDY,
    ) -> None:
        nonlocal base_step_s
        runs = [
            answer(
                model,
                map(Request, workload.prompts(count).tolist(), adapters()),
                workload.new_tokens,
                sampling,
            )
            for _ in range(workload.runs)
        ]
        overall = count * workload.new_tokens / median(run.seconds for run in runs)
        decoding = "| | |"  # if loads are slow, the first request ends before the last starts
        if steps_s := [seconds for run in runs for seconds in run.decoding_steps_s]:
            step_s = median(steps_s)
            base_step_s = base_step_s or step_s
            limit_s = (base_bytes + sum(each.lora.storage.nbytes for each in used)) / bandwidth
            decoding = (
                f"{count / step_s:,.0f} | {base_step_s / step_s:.0%} | {limit_s / step_s:.0%} |"
            )
        print(f"| {count} | {title} | {decoding} {overall:,.0f} | {target} |")

    show("none", lambda: [None] * count, [], f"{BASE_TARGET:.0%} of the limit")
    loaded = [adapter.to_device(kernels) for adapter in in_host]
    show("one", lambda: loaded[:1] * count, in_host[:1])
    if count > 1:
        target = f"{DISTINCT_TARGETS[count]:.0%} of our base's" if count in DISTINCT_TARGETS else ""
        show("distinct", lambda: loaded, in_host, target)
    show("distinct, with top-p", lambda: loaded, in_host, sampling=NUCLEUS)
    loaded.clear()
    with ThreadPoolExecutor(1) as loader:
        show(
            "distinct, cold",
            lambda: [loader.submit(a.to_device, kernels) for a in in_host],
            in_host,
        )

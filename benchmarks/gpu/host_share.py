"""The host's share of a decoding step on a GPU, with the kernels left out. It needs no GPU.

Run it from the repository's root: TRITON_INTERPRET=1 python -m benchmarks.gpu.host_share
"""

import time
from statistics import median, quantiles
from typing import Any
from unittest import mock

import torch

from benchmarks.gpu.engine_loop import Request, answer
from benchmarks.gpu.models import add_adapters, make_config, start_engine, updates_of
from lorafleet_deployments.engines.builtin import cuda_sampler
from lorafleet_deployments.engines.builtin.kernels.cuda.device import GraphPool
from lorafleet_deployments.protocol import SamplingParams

TARGET_MS = 2
SAMPLING = SamplingParams(1.0, top_p=0.9, repetition_penalty=1.1)


def time_host_share(rows: int = 256, prompt_tokens: int = 1024, steps: int = 200) -> None:
    """Time the engine's thread. The model is tiny, since a graph costs the host alike for any."""
    longest = 3 * prompt_tokens // 2
    length = steps + rows * prompt_tokens // 1024  # so that the first outlasts the others' prefill
    with (
        mock.patch.object(GraphPool, "capture", return_value=lambda: None),
        mock.patch.object(type(cuda_sampler._sample), "run", _skip_launch),
    ):
        model, base = start_engine(make_config("tiny"), "float32", rows * (longest + length))
        packed = model.pack(updates_of(add_adapters(base, 1), "adapter0"))
        requests = [
            Request(
                torch.randint(model.vocab_size, [size]).tolist(), packed.to_device(model.kernels)
            )
            for size in torch.randint(prompt_tokens // 2, longest, [rows]).tolist()
        ]
        run = answer(model, requests, length, SAMPLING, time.thread_time)
    times = [1e3 * seconds for seconds in run.decoding_steps_s]
    print(
        f"With {rows} distinct adapters, top-p and a penalty, after prompts of about "
        f"{prompt_tokens:,} tokens, the host takes {median(times):.2f} ms a step "
        f"({quantiles(times, n=10)[-1]:.2f} at the 90th percentile). The target is {TARGET_MS}."
    )


def _skip_launch(kernel: Any, *arguments: Any, **_: Any) -> None:
    if kernel is cuda_sampler._sample:
        arguments[-1].fill_(1)  # every row draws token 1


if __name__ == "__main__":
    torch.set_num_threads(1)  # as the engine does
    time_host_share()

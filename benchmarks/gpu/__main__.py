"""Checks the built-in engine on a GPU, and times it beside its peers. The 8B shape needs 80 GB.

Run it from the repository's root: python -m benchmarks.gpu | tee results.md
"""

import argparse
import faulthandler
import gc
import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import transformers

from benchmarks.gpu import throughput
from benchmarks.gpu.engine_loop import time_device
from benchmarks.gpu.exactness import CHECKED_TOKENS, check_mixed_batch
from benchmarks.gpu.host_share import time_host_share
from benchmarks.gpu.kernel_checks import all_checks
from benchmarks.gpu.lora_kernels import time_lora_kernels
from benchmarks.gpu.models import (
    RANKS,
    SHAPES,
    adapter_names,
    add_adapters,
    make_base,
    make_config,
    start_engine,
    updates_of,
)
from benchmarks.gpu.quantized_kernels import time_quantized_kernels
from lorafleet.errors import LorafleetError
from lorafleet_cluster.environment import NO_HUB_KERNEL
from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE

MAX_PEFT_ADAPTERS = 32  # with 256, adding them and each of its steps would take too long


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="8b")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--requests", type=int, nargs="+", default=[1, 32, 256])
    add("--kernel-adapters", type=int, default=128, help="for the LoRA kernels alone")
    add("--prompt-tokens", type=int, default=64)
    add("--new-tokens", type=int, default=64)
    add("--runs", type=int, default=2)
    add("--seconds", type=int, default=460, help="stop after this long, whatever is left")
    flags = parser.parse_args()
    if min(*flags.requests, *(each for each in vars(flags).values() if isinstance(each, int))) < 1:
        parser.error("every number must be at least 1")
    return flags


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Report:
    """Prints sections as they run. One that fails does not cost the others their device time."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self._start = time.monotonic()

    @contextmanager
    def section(self, title: str) -> Iterator[None]:
        print(f"\n## {title} (at {time.monotonic() - self._start:.0f} s)\n")
        with self.attempt(title):
            yield
        free_memory()

    @contextmanager
    def attempt(self, title: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            print(f"{title} FAILED:\n\n```\n{traceback.format_exc()}```")
            self.failures.append(title)


def run(flags: argparse.Namespace, report: Report) -> None:
    config, dtype = make_config(flags.shape), getattr(torch, flags.dtype)
    CudaKernels(dtype)  # which explains a missing GPU
    name = torch.cuda.get_device_name() if device.IS_REAL else "Triton's interpreter"
    bandwidth = throughput.measure_bandwidth()
    print(
        f"# The {flags.shape} shape in {flags.dtype}, on {name}, with torch {torch.__version__}\n"
    )
    print(f"Its memory gives {bandwidth / 1e9:,.0f} GB a second. Adapters have the ranks {RANKS}.")
    if not device.IS_REAL:
        print("The interpreter's times say nothing of a GPU's.")

    with report.section("The kernels against their oracles"):
        for title, check in all_checks(config, dtype):
            with report.attempt(title):
                check()
                print(f"- {title}: agrees")

    torch.set_num_threads(1)  # as the engine does
    workload = throughput.Workload(config, flags.prompt_tokens, flags.new_tokens, flags.runs)
    with report.section("The engine"):
        run_engine(flags, workload, bandwidth, report)
    with report.section("The host's share of a step"):
        time_host_share(max(flags.requests), 16 * flags.prompt_tokens)
    with report.section("The LoRA kernels"):
        time_lora_kernels(config, dtype, flags.kernel_adapters, bandwidth)
    with report.section("The quantized kernels"):
        time_quantized_kernels(config, dtype, flags.requests, bandwidth)
    with report.section("PEFT"):
        count = min(max(flags.requests), MAX_PEFT_ADAPTERS)
        peft = add_adapters(make_base(config, dtype), count).to(dtype)
        throughput.time_peft(peft, workload, flags.requests)


def run_engine(
    flags: argparse.Namespace, workload: throughput.Workload, bandwidth: float, report: Report
) -> None:
    """Start the engine, and run the sections that need it."""
    longest = flags.prompt_tokens + max(flags.new_tokens, CHECKED_TOKENS) + PAGE_SIZE
    num_tokens = longest * max(*flags.requests, 1 + len(RANKS))
    model, peft = start_engine(workload.config, flags.dtype, num_tokens)
    print(f"It has captured {len(model.replayer.graphs)} graphs.")

    peft, in_host, loaded = add_adapters(peft, len(RANKS)), [], {}
    with report.section("Cold loads"):
        print(
            "| Rank | Megabytes | Milliseconds to pack | To copy to the device |\n|---|---|---|---|"
        )
        for name, rank in zip(adapter_names(len(RANKS)), RANKS, strict=True):
            updates, start = list(updates_of(peft, name)), time.perf_counter()
            in_host.append(adapter := model.pack(updates))
            pack_s = time.perf_counter() - start
            load = partial(adapter.to_device, model.kernels)
            loaded[name] = load()
            copy_s, size = time_device(load), adapter.lora.storage.nbytes
            print(f"| {rank} | {size / 1e6:,.0f} | {1e3 * pack_s:,.0f} | {1e3 * copy_s:,.1f} |")
    with report.section("A mixed batch against PEFT"):
        check_mixed_batch(model, loaded, peft, flags.prompt_tokens)
    del loaded, peft  # their memory is for the distinct adapters
    free_memory()

    with report.section("lorafleet"):
        throughput.time_engine(model, in_host, workload, flags.requests, bandwidth)


def main() -> None:
    flags, report = parse(), Report()
    faulthandler.dump_traceback_later(flags.seconds, exit=True)  # even inside a kernel that hangs
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.environ.update(NO_HUB_KERNEL)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    try:
        run(flags, report)
    except LorafleetError as error:
        sys.exit(str(error))
    if report.failures:
        sys.exit(f"These failed: {', '.join(report.failures)}.")


if __name__ == "__main__":
    main()

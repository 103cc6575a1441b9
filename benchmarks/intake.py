"""Pushes an adapter of 1 GB while a stream runs: intake's memory, and the stream's longest pause.

Run it from the repository's root: .venv/bin/python -m benchmarks.intake
"""

import json
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml
from safetensors.torch import save_file

import lorafleet
from benchmarks.fleet import Fleet, serving
from lorafleet_cluster.config import DEFAULT_MODEL
from lorafleet_deployments.models.files import locate_model
from lorafleet_store.tensors.safetensors_io import SafetensorsFile

SIZE_BYTES = 10**9
QUIET_S = 10
CASES: list[tuple[str, torch.dtype, Any, str]] = [
    ("float32 safetensors", torch.float32, save_file, "adapter_model.safetensors"),
    ("bfloat16 safetensors", torch.bfloat16, save_file, "adapter_model.safetensors"),
    ("float32 .bin", torch.float32, torch.save, "adapter_model.bin"),
]


def make_factors(dtype: torch.dtype) -> tuple[int, dict[str, torch.Tensor]]:
    """At the rank that brings the base's linear layers to the size."""
    base = SafetensorsFile(locate_model(DEFAULT_MODEL)[0] / "model.safetensors")
    shapes = {key: shape for key, shape in base.shapes.items() if key.endswith("_proj.weight")}
    rank = SIZE_BYTES // (dtype.itemsize * sum(map(sum, shapes.values())))
    tensors = {}
    for key, (outputs, inputs) in shapes.items():
        module = f"base_model.model.{key.removesuffix('.weight')}"
        tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs).to(dtype)
        tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank).to(dtype)
    return rank, tensors


def resident_bytes(fleet: Fleet) -> int:
    total = 0
    for process in psutil.Process(fleet.pid).children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def peak_growth(fleet: Fleet, work: Future[Any]) -> int:
    before = peak = resident_bytes(fleet)
    while not work.done():
        peak = max(peak, resident_bytes(fleet))
        time.sleep(0.1)
    return peak - before


def stream_during(model: lorafleet.Model, work: Future[Any]) -> tuple[float, float]:
    """Tokens a second, and the longest pause."""
    times, count = [time.perf_counter()], 0
    while not work.done():
        for part in model.stream_complete([100] * 8, max_tokens=128, ignore_eos=True):
            times.append(time.perf_counter())
            count += len(part.token_ids)
            if work.done():
                break
    return count / (times[-1] - times[0]), max(late - early for early, late in pairwise(times))


def measure(fleet: Fleet, folder: Path) -> str:
    with lorafleet.Client(fleet.address, fleet.key) as client, ThreadPoolExecutor() as threads:
        base = client.model(DEFAULT_MODEL)
        quiet_rate, quiet_pause = stream_during(base, threads.submit(time.sleep, QUIET_S))
        start, push = time.perf_counter(), threads.submit(client.model("large").push, folder)
        growth = threads.submit(peak_growth, fleet, push)
        rate, pause = stream_during(base, push)
        push.result()
    return (
        f"{time.perf_counter() - start:.0f} s | {growth.result() / SIZE_BYTES:.2f} | "
        f"{rate / quiet_rate:.2f} | {pause:.2f} s ({quiet_pause:.2f} s)"
    )


def main() -> None:
    pool = {"max_rank": 4096, "host_cache": "4GB"}
    print("| File | Push | Memory / file | Stream's rate / quiet | Longest pause (quiet) |")
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "fleet.yaml")
        config.write_text(yaml.safe_dump({"bases": [{"model": DEFAULT_MODEL, "pools": [pool]}]}))
        with serving(Path(scratch, "data"), ["--config", str(config)]) as fleet:
            for label, dtype, save, name in CASES:
                with tempfile.TemporaryDirectory() as folder:
                    rank, tensors = make_factors(dtype)
                    save(tensors, Path(folder, name))
                    settings = {"peft_type": "LORA", "r": rank}
                    Path(folder, "adapter_config.json").write_text(json.dumps(settings))
                    print(f"| {label} | {measure(fleet, Path(folder))} |", flush=True)


if __name__ == "__main__":
    main()

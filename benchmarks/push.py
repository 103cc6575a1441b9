"""Times pushes: of 10 MB up to the first token, and of 1 GB against hashing and writing it.

Run it from the repository's root: .venv/bin/python -m benchmarks.push
vLLM's own load is beside both. It reads a path on its own disk, and checks and stores nothing.
"""

import argparse
import asyncio
import hashlib
import json
import os
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import BinaryIO
from urllib.parse import urlsplit

import numpy as np
from safetensors.numpy import save_file

import lorafleet
from benchmarks.fleet import NO_DRAFTS, Fleet
from benchmarks.speed import others, ours
from benchmarks.speed.assets import BASE_ID, FULL, WEIGHTS, WORK, Assets
from benchmarks.speed.server import ServerRequirements, num_cores
from lorafleet_cluster.bench.client import BenchClient
from lorafleet_cluster.bench.workloads import BenchRequest
from lorafleet_cluster.config import DEFAULT_MODEL

# vLLM's highest rank is 512, at which the smaller base has no adapter of 1 GB.
LARGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL_RANK, LARGE_RANK, VLLM_LARGE_RANK = 8, 461, 512
SMALL_ROUNDS, LARGE_ROUNDS = 15, 3
PROMPT, ANSWER_TOKENS = list(range(100, 116)), 32
BLOCK_BYTES = 1 << 20
NAME = "policy"


class Checkpoint:
    """A float32 adapter on all linear layers: in memory, in a folder and in a tar."""

    def __init__(self, assets: Assets, rank: int, folder: Path) -> None:
        self.folder, self.weights, self.tar = folder, folder / WEIGHTS, folder.with_suffix(".tar")
        modules, self._rng = assets.modules(FULL), np.random.default_rng()
        targets = sorted({path.rpartition(".")[2] for path in modules})
        self.config = {
            "peft_type": "LORA",
            "r": rank,
            "lora_alpha": rank,
            "target_modules": targets,
        }
        self.tensors = {}
        for path, module in modules.items():
            outputs, inputs = module.shape
            for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = (self._rng.random(shape, np.float32) - 0.5) / 50
                self.tensors[f"base_model.model.{path}.lora_{factor}.weight"] = values
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        save_file(self.tensors, self.weights)
        with tarfile.open(self.tar, "w", copybufsize=BLOCK_BYTES) as archive:  # type: ignore[call-overload]
            archive.add(folder, ".")
        with tarfile.open(self.tar) as archive:
            self._start_in_tar = archive.getmember(f"./{WEIGHTS}").offset_data

    def change(self) -> None:
        """Gives each form a new weight, so that no push of it finds its bytes stored already."""
        next(iter(self.tensors.values()))[0, 0] = self._rng.random() / 100
        last = self.weights.stat().st_size - 4
        for file, offset in ((self.weights, last), (self.tar, self._start_in_tar + last)):
            with file.open("r+b") as opened:
                opened.seek(offset)
                opened.write(np.float32(self._rng.random() / 100).tobytes())
                opened.flush()
                os.fsync(opened.fileno())


Push = Callable[[Checkpoint], object]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def post(url: str, body: bytes | BinaryIO, headers: dict[str, str]) -> None:
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, blocksize=BLOCK_BYTES)) as connection:
        connection.request("POST", parts.path, body, headers)
        if (reply := connection.getresponse()).status >= 300:
            raise SystemExit(f"{url} answered {reply.status}: {reply.read().decode()}")


def push_by_rest(fleet: Fleet, checkpoint: Checkpoint) -> None:
    size = checkpoint.tar.stat().st_size
    headers = {"Authorization": f"Bearer {fleet.key}", "Content-Length": str(size)}
    with checkpoint.tar.open("rb") as body:
        post(f"{fleet.url}/adapters/{NAME}/versions", body, headers)


def ways_to_push(fleet: Fleet, model: lorafleet.Model) -> dict[str, Push]:
    return {
        "SDK, from a folder": lambda checkpoint: model.push(checkpoint.folder),
        "SDK, from memory": lambda each: model.push(each.tensors, config=each.config),
        "REST, a tar": partial(push_by_rest, fleet),
    }


def load_into_vllm(target: BenchClient, checkpoint: Checkpoint) -> None:
    """Loads it under a new name, which is all that keeps vLLM from serving stale weights."""
    target.adapters = [f"{NAME}-{time.monotonic_ns()}"]
    request = {"lora_name": target.adapters[0], "lora_path": str(checkpoint.folder)}
    headers = {"Content-Type": "application/json"}
    post(f"{target.url}/load_lora_adapter", json.dumps(request).encode(), headers)


def answer(target: BenchClient, num_tokens: int) -> None:
    asyncio.run(target.run([BenchRequest(0, PROMPT, num_tokens)], 1))


def hash_and_write(file: Path, to: Path) -> None:
    """Does the least that a push must: takes the file's SHA-256, and copies it durably."""
    digest = hashlib.sha256()
    with file.open("rb") as source, to.open("wb") as copy:
        while block := source.read(BLOCK_BYTES):
            digest.update(block)
            copy.write(block)
        copy.flush()
        os.fsync(copy.fileno())


@contextmanager
def our_fleet(assets: Assets, rank: int) -> Iterator[tuple[Fleet, lorafleet.Model, BenchClient]]:
    pool = NO_DRAFTS | {"max_rank": max(rank, 64), "host_cache": "4GB"}
    with (
        ours.fleet_of(assets, [], pool) as (fleet, _),
        lorafleet.Client(fleet.address, fleet.key) as client,
    ):
        yield fleet, client.model(NAME), BenchClient(fleet.url, BASE_ID, [NAME], fleet.key)


@contextmanager
def vllm(assets: Assets, rank: int) -> Iterator[BenchClient]:
    needs = ServerRequirements([], 1, len(PROMPT) + ANSWER_TOKENS + 1, num_cores())
    flags = ["--enable-lora", "--max-lora-rank", str(rank)]
    with others.vllm(assets, needs, flags, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}) as server:
        yield server.target


def time_steps(label: str, push: Push, target: BenchClient, steps: list[Checkpoint]) -> None:
    """Pushes each step as soon as the one before has given a token, and prints a row."""
    pushed, to_token = [], []
    for checkpoint in steps:
        checkpoint.change()
    for checkpoint in steps:
        pushed.append(seconds(partial(push, checkpoint)))
        to_token.append(pushed[-1] + seconds(partial(answer, target, 1)))
    answer_s = median(seconds(partial(answer, target, ANSWER_TOKENS)) for _ in range(5))
    print(
        f"| {label} | {median(pushed):.3f} s | {median(to_token):.3f} s | {max(to_token):.3f} s | "
        f"{answer_s:.3f} s | {median(to_token) / answer_s:.2f} |",
        flush=True,
    )


def small(scratch: Path, with_vllm: bool) -> None:
    assets = Assets(DEFAULT_MODEL, WORK)
    steps = [Checkpoint(assets, SMALL_RANK, scratch / f"step-{n}") for n in range(SMALL_ROUNDS)]
    print(f"\n{steps[0].weights.stat().st_size / 1e6:.1f} MB, {SMALL_ROUNDS} pushes back to back\n")
    print("| How | Push | To first token | Slowest | 32-token answer | Ratio |")
    with our_fleet(assets, SMALL_RANK) as (fleet, model, target):
        for label, push in ways_to_push(fleet, model).items():
            time_steps(label, push, target, steps)
    if with_vllm:
        with vllm(assets, SMALL_RANK) as target:
            time_steps("vLLM's own load", partial(load_into_vllm, target), target, steps)


def large(scratch: Path, with_vllm: bool) -> None:
    assets = Assets(LARGE_MODEL, WORK)
    checkpoint = Checkpoint(assets, LARGE_RANK, scratch / "large")
    floors, pushed, token_s = [], defaultdict(list), {}
    with our_fleet(assets, LARGE_RANK) as (fleet, model, target):
        for number in range(1, LARGE_ROUNDS + 1):
            floors.append(seconds(partial(hash_and_write, checkpoint.weights, scratch / "copy")))
            (scratch / "copy").unlink()
            for label, push in ways_to_push(fleet, model).items():
                checkpoint.change()
                pushed[label].append(seconds(partial(push, checkpoint)))
                if number == LARGE_ROUNDS:
                    token_s[label] = seconds(partial(answer, target, 1))
                model.delete()

    # A virtual machine may take seconds to get idle memory back from its host, so times vary.
    print(f"\n{checkpoint.weights.stat().st_size / 1e9:.2f} GB, {LARGE_ROUNDS} times each\n")
    print("| How | Median | Fastest | Ratio of medians | Of the fastest | Then a first token |")
    print(f"| Hashing and writing it | {median(floors):.1f} s | {min(floors):.1f} s | | | |")
    for label, times in pushed.items():
        ratios = f"{median(times) / median(floors):.1f} | {min(times) / min(floors):.1f}"
        row = f"{median(times):.1f} s | {min(times):.1f} s | {ratios} | {token_s[label]:.1f} s"
        print(f"| {label} | {row} |", flush=True)
    if with_vllm:
        with vllm(assets, VLLM_LARGE_RANK) as target:
            load_s = seconds(partial(load_into_vllm, target, checkpoint))
            first_s = seconds(partial(answer, target, 1))
        print(f"| vLLM's own load, once | {load_s:.1f} s | | | | {first_s:.1f} s |")


def main() -> None:
    sizes = {"small": small, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sizes)
    parser.add_argument("--no-vllm", action="store_true")
    flags = parser.parse_args()
    for size in [flags.only] if flags.only else sizes:
        with tempfile.TemporaryDirectory() as scratch:
            sizes[size](Path(scratch), not flags.no_vllm)


if __name__ == "__main__":
    main()

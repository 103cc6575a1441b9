"""A server under measurement: its processes and memory. It is frozen while others are measured."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from lorafleet.errors import LorafleetError
from lorafleet_cluster.bench.client import BenchClient
from lorafleet_cluster.bench.workloads import BenchRequest
from lorafleet_cluster.environment import NO_TELEMETRY

HOST = "127.0.0.1"
START_S, THAW_S = 900, 60
SETTLE_S = 1  # for a thawed server's overdue timers


@dataclass(frozen=True)
class ServerRequirements:
    """What the chosen workloads ask of a server."""

    adapters: Sequence[Path]
    concurrency: int
    context_length: int
    threads: int


@dataclass(frozen=True)
class Server:
    target: BenchClient
    pid: int

    def processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    def memory_mib(self) -> float:
        """Return its PSS, so that a page which processes share counts once."""
        total = 0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().pss
        return total / 2**20

    def freeze(self) -> None:
        """Suspend its processes. Even an idle server takes CPU from the one that is measured."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    @contextmanager
    def unfrozen(self) -> Iterator[None]:
        self.thaw()
        self.wait_until_it_answers(THAW_S)
        time.sleep(SETTLE_S)
        yield
        self.freeze()

    def wait_until_it_answers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                asyncio.run(self.target.run([BenchRequest(None, [100], 1)], 1))
                return
            except LorafleetError as error:
                has_ended = psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
                if has_ended or time.monotonic() > deadline:
                    raise LorafleetError(f"The server does not answer. {error}") from None
                time.sleep(0.25)


def num_cores() -> int:
    return min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(
    command: Sequence[object],
    env: Mapping[str, str],
    target: BenchClient,
    log: Path,
    cwd: Path | None = None,
) -> Iterator[Server]:
    words, env = list(map(str, command)), {**os.environ, **NO_TELEMETRY, **env}
    with (
        log.open("w") as output,
        subprocess.Popen(words, env=env, cwd=cwd, stdout=output, stderr=output) as process,
    ):
        server = Server(target, process.pid)
        try:
            try:
                server.wait_until_it_answers(START_S)
            except LorafleetError as error:
                sys.exit(f"{error} Its log is {log}.")
            yield server
        finally:
            family = server.processes()
            process.terminate()
            for straggler in psutil.wait_procs(family, timeout=20)[1]:
                with suppress(psutil.NoSuchProcess):
                    straggler.kill()

"""Threads that share a job by claiming its tasks one at a time.

A job waits only for tasks that have been claimed, so a thread that has lost its core to another
process holds up nobody. Numba's own pools wait for every thread at the end of each loop.
"""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from deployments.engines.builtin.kernels.cpu.compiler import entry_point, native
from deployments.engines.builtin.kernels.cpu.intrinsics import (
    atomic_decrement,
    atomic_load,
    atomic_store,
    call_task,
    yield_core,
)

# Byte offsets in the board that the threads share. Busy words have a cache line each.
AWAKE, UNCLAIMED, UNFINISHED, TASK, NUM_TASKS, ARGUMENTS = 0, 128, 256, 384, 392, 400
BOARD_SIZE = 1024
SPINS_BEFORE_YIELDING = 200_000  # about as long as a task lasts


class Team:
    """The caller of `run` is one of the threads. The others help only inside `awake`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._board = np.zeros(BOARD_SIZE // 8, np.int64)
        self._address = self._board.ctypes.data
        self._wake = threading.Event()
        self._closed = False
        self._helpers = [
            threading.Thread(target=self._help, name="lorafleet-kernels", daemon=True)
            for _ in range(size - 1)
        ]
        for helper in self._helpers:
            helper.start()

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Have the helpers poll for jobs, which come too fast to wake them for each."""
        self._board[AWAKE // 8] = 1
        self._wake.set()
        try:
            yield
        finally:
            self._wake.clear()
            self._board[AWAKE // 8] = 0

    def run(self, task: Any, num_tasks: int, *arguments: int) -> None:
        """Call `task(arguments, index)` for each index, and return when all have finished."""
        struct.pack_into(f"{len(arguments)}q", self._board.data, ARGUMENTS, *arguments)
        _lead(self._address, task.address, num_tasks)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        for helper in self._helpers:
            helper.join()

    def _help(self) -> None:
        while self._wake.wait() and not self._closed:
            _poll(self._address)


@native
def _claim_tasks(board: int) -> None:
    while atomic_load(board + UNCLAIMED) > 0:
        ticket = atomic_decrement(board + UNCLAIMED)
        if ticket > 0:
            # Read the job only now: it cannot be replaced until this task has finished.
            index = atomic_load(board + NUM_TASKS) - ticket
            call_task(atomic_load(board + TASK), board + ARGUMENTS, index)
            atomic_decrement(board + UNFINISHED)


@entry_point
def _lead(board: int, task: int, num_tasks: int) -> None:
    atomic_store(board + TASK, task)
    atomic_store(board + NUM_TASKS, num_tasks)
    atomic_store(board + UNFINISHED, num_tasks)
    atomic_store(board + UNCLAIMED, num_tasks)
    _claim_tasks(board)
    spins = 0
    while atomic_load(board + UNFINISHED) > 0:
        spins += 1
        if spins > SPINS_BEFORE_YIELDING:
            yield_core()


@entry_point
def _poll(board: int) -> None:
    while atomic_load(board + AWAKE):
        _claim_tasks(board)
        yield_core()

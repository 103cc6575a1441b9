"""Threads that run instructions, sharing each job by claiming its tasks one at a time.

A job waits only for tasks that have been claimed, so a thread that has lost its core to another
process holds up little. Numba's own pools wait for every thread at the end of each loop. Each
begins with a share of its own, so that it reads memory in order, and then takes from the others'.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import entry_point, native
from lorafleet_deployments.engines.builtin.kernels.cpu.instructions import (
    BLOCK_ROWS,
    HEAD_WORDS,
    INSTRUCTION_WORDS,
    ROW_GROUPS,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.intrinsics import (
    atomic_load,
    atomic_store,
    atomic_subtract,
    call_task,
    integers_at,
    sleep_microseconds,
    unpack,
    yield_core,
)

# Byte offsets in the board that the threads share. Busy words have a line each.
LINE = 128
PATIENCE = 8  # in turns; see `_wait`
AWAKE, JOB, UNFINISHED, UNCLAIMED = 0, LINE, 2 * LINE, 3 * LINE  # the last has one for each share
INSTRUCTION = 8 * INSTRUCTION_WORDS
# Together, a little longer than a task lasts, which grows with its rows.
SPINS, YIELDS, YIELDS_PER_ROW = 20_000, 22, 8


class Team:
    """The caller of `run` is one of the threads. The others help only inside `awake`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._board = np.zeros((UNCLAIMED + LINE * size) // 8, np.int64)
        self._address = self._board.ctypes.data
        self._wake = threading.Event()
        self._closed = False
        self._helpers = [
            threading.Thread(target=self._help, args=[n], name="lorafleet-kernels", daemon=True)
            for n in range(1, size)
        ]
        for helper in self._helpers:
            helper.start()

    @contextmanager
    def awake(self, rows: int) -> Iterator[None]:
        """Have the helpers poll for jobs, which come too fast to wake them for each."""
        self._board[PATIENCE // 8] = YIELDS + YIELDS_PER_ROW * min(rows, BLOCK_ROWS)
        self._board[AWAKE // 8] = 1
        self._wake.set()
        try:
            yield
        finally:
            self._wake.clear()
            self._board[AWAKE // 8] = 0

    def run(self, first: int, end: int, step: int) -> None:
        """Run the instructions between two addresses."""
        _lead(self._address, self._size, first, end, step)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        for helper in self._helpers:
            helper.join()

    def _help(self, own: int) -> None:
        while self._wake.wait() and not self._closed:
            _poll(self._address, self._size, own)


@native
def _wait(board: int, turns: int) -> None:
    """Whoever is this late has lost its core, and may get ours if that is idle."""
    if turns < atomic_load(board + PATIENCE):
        yield_core()
    else:
        sleep_microseconds(np.uint32(1))


@native
def _run_task(first: int, end: int, step: int, index: int) -> None:
    for instruction in range(first, end, INSTRUCTION):
        task, unit, times = unpack(integers_at(instruction), 0, 3)
        num_tasks = integers_at(step)[unit] * times
        if 0 <= index < num_tasks:
            call_task(task, instruction + 8 * HEAD_WORDS, step, index)
        if unit != ROW_GROUPS:
            index -= num_tasks


@native
def _claim_tasks(board: int, size: int, own: int) -> int:
    num_done = 0
    for turn in range(size):
        share = (own + turn) % size
        unclaimed = board + UNCLAIMED + LINE * share
        while atomic_load(unclaimed) > 0:
            ticket = atomic_subtract(unclaimed, 1)
            if ticket > 0:
                # Read the job only now: it cannot be replaced until this task is counted.
                first, end, step, num_tasks = unpack(integers_at(board + JOB), 0, 4)
                _run_task(first, end, step, num_tasks * (share + 1) // size - ticket)
                num_done += 1
    if num_done:
        atomic_subtract(board + UNFINISHED, num_done)
    return num_done


@native
def _run_job(board: int, size: int, first: int, end: int, step: int, num_tasks: int) -> None:
    job = integers_at(board + JOB)
    job[0], job[1], job[2], job[3] = first, end, step, num_tasks
    atomic_store(board + UNFINISHED, num_tasks)
    for share in range(size):
        count = num_tasks * (share + 1) // size - num_tasks * share // size
        atomic_store(board + UNCLAIMED + LINE * share, count)
    _claim_tasks(board, size, 0)
    spins = 0
    while atomic_load(board + UNFINISHED) > 0:
        spins += 1
        if spins > SPINS:
            _wait(board, spins - SPINS)


@entry_point
def _lead(board: int, size: int, first: int, last: int, step: int) -> None:
    while first < last:
        end, num_tasks = first, 0
        while end == first or (end < last and integers_at(end)[3]):
            _, unit, times = unpack(integers_at(end), 0, 3)
            num_tasks = integers_at(step)[unit] * times + num_tasks * (unit != ROW_GROUPS)
            end += INSTRUCTION
        if num_tasks == 1:
            _run_task(first, end, step, 0)
        elif num_tasks:
            _run_job(board, size, first, end, step, num_tasks)
        first = end


@entry_point
def _poll(board: int, size: int, own: int) -> None:
    turns = 0
    while atomic_load(board + AWAKE):
        turns = 0 if _claim_tasks(board, size, own) else turns + 1
        _wait(board, turns)

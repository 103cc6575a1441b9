"""A team of threads that runs native instructions, by work stealing.

A job is one or more instructions, split into tasks that threads claim one at a time. Each thread
begins with its own share, so that it reads memory in order, and then steals from the others'.

A job waits only for tasks that have been claimed, so a thread that has lost its core to another
process holds up little. Numba's own pools wait for every thread at the end of each loop.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    atomic_load,
    atomic_store,
    atomic_subtract,
    call_task,
    entry_point,
    integers_at,
    native,
    sleep_microseconds,
    unpack,
    yield_core,
)

# Native code gets its arguments as 64-bit words. These index the words that describe a step.
ROWS, ROW_GROUPS, ROW_BLOCKS = 0, 1, 2
ADAPTERS, SEGMENTS, NUM_SEGMENTS = 3, 4, 5  # see linear.Segments
BLOCKS, NUM_BLOCKS, NUM_BLOCKS_TO_STORE = 6, 7, 8  # see attention.AttentionMetadata
SPANS, NUM_SPANS = 9, 10  # see step_tables.state_table
STEP_WORDS = 11

GROUP_ROWS = 4  # for a task that works along rows
BLOCK_ROWS = 72  # for one that multiplies: these inputs and a panel fit a core's own cache

HEAD_WORDS, INSTRUCTION_WORDS = 4, 26
INSTRUCTION_BYTES = 8 * INSTRUCTION_WORDS

# Byte offsets in the memory that the threads share. Contended words have a cache line each.
LINE_BYTES = 128
AWAKE, JOB, UNFINISHED = 0, LINE_BYTES, 2 * LINE_BYTES
UNCLAIMED = 3 * LINE_BYTES  # followed by a line for each further thread
YIELD_LIMIT = 8  # see `_back_off`

# How long to wait before sleeping: a little longer than a task lasts, which grows with its rows.
SPINS, YIELDS, YIELDS_PER_ROW = 20_000, 22, 8


class Instruction(NamedTuple):
    """A native function and its arguments, to be run as `step[unit] * times` tasks.

    Joined instructions make one job. Those whose unit is ROW_GROUPS run one after another on each
    group, while it is in cache. Others run side by side.
    """

    task: Any
    arguments: tuple[int, ...]
    unit: int = ROW_GROUPS
    times: int = 1
    is_joined: bool = False  # to the one before

    def words(self) -> list[int]:
        """Return its row in a program's table."""
        words = [self.task.address, self.unit, self.times, self.is_joined, *self.arguments]
        return words + [0] * (INSTRUCTION_WORDS - len(words))


def layout(tensor: Tensor, dimensions: int = 1) -> tuple[int, ...]:
    """Return a tensor's address, and the strides of its first dimensions in bytes."""
    return tensor.data_ptr(), *(tensor.itemsize * each for each in tensor.stride()[:dimensions])


def address(vector: Tensor | None) -> int:
    return 0 if vector is None else vector.data_ptr()


class ThreadTeam:
    """Runs instructions on the calling thread, helped by worker threads while it is `awake`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._shared = np.zeros((UNCLAIMED + LINE_BYTES * size) // 8, np.int64)
        self._address = self._shared.ctypes.data
        self._wake = threading.Event()
        self._closed = False
        self._workers = [
            threading.Thread(target=self._work, args=[n], name="lorafleet-kernels", daemon=True)
            for n in range(1, size)
        ]
        for worker in self._workers:
            worker.start()

    @contextmanager
    def awake(self, rows: int) -> Iterator[None]:
        """Have the workers poll for jobs, which come too fast to wake them for each."""
        self._shared[YIELD_LIMIT // 8] = YIELDS + YIELDS_PER_ROW * min(rows, BLOCK_ROWS)
        self._shared[AWAKE // 8] = 1
        self._wake.set()
        try:
            yield
        finally:
            self._wake.clear()
            self._shared[AWAKE // 8] = 0

    def run(self, first: int, end: int, step: int) -> None:
        """Run the instructions between two addresses."""
        _run_instructions(self._address, self._size, first, end, step)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        for worker in self._workers:
            worker.join()

    def _work(self, own: int) -> None:
        while self._wake.wait() and not self._closed:
            _poll_for_jobs(self._address, self._size, own)


@native
def _back_off(shared: int, attempts: int) -> None:
    """Yield, or past the limit sleep: a thread that late has lost its core, and may get ours."""
    if attempts < atomic_load(shared + YIELD_LIMIT):
        yield_core()
    else:
        sleep_microseconds(np.uint32(1))


@native
def _run_task(first: int, end: int, step: int, index: int) -> None:
    """Run one task of the job between two addresses."""
    for instruction in range(first, end, INSTRUCTION_BYTES):
        task, unit, times = unpack(integers_at(instruction), 0, 3)
        num_tasks = integers_at(step)[unit] * times
        if 0 <= index < num_tasks:
            call_task(task, instruction + 8 * HEAD_WORDS, step, index)
        if unit != ROW_GROUPS:
            index -= num_tasks


@native
def _claim_tasks(shared: int, size: int, own: int) -> int:
    """Run unclaimed tasks, from this thread's own share first. Return how many."""
    num_done = 0
    for offset in range(size):
        share = (own + offset) % size
        unclaimed = shared + UNCLAIMED + LINE_BYTES * share
        while atomic_load(unclaimed) > 0:
            ticket = atomic_subtract(unclaimed, 1)
            if ticket > 0:
                # Read the job only now: it cannot be replaced until this task is counted.
                first, end, step, num_tasks = unpack(integers_at(shared + JOB), 0, 4)
                _run_task(first, end, step, num_tasks * (share + 1) // size - ticket)
                num_done += 1
    if num_done:
        atomic_subtract(shared + UNFINISHED, num_done)
    return num_done


@native
def _run_job(shared: int, size: int, first: int, end: int, step: int, num_tasks: int) -> None:
    """Publish a job, take part in it, and wait for its last task."""
    job = integers_at(shared + JOB)
    job[0], job[1], job[2], job[3] = first, end, step, num_tasks
    atomic_store(shared + UNFINISHED, num_tasks)
    for share in range(size):
        count = num_tasks * (share + 1) // size - num_tasks * share // size
        atomic_store(shared + UNCLAIMED + LINE_BYTES * share, count)
    _claim_tasks(shared, size, 0)
    spins = 0
    while atomic_load(shared + UNFINISHED) > 0:
        spins += 1
        if spins > SPINS:
            _back_off(shared, spins - SPINS)


@entry_point
def _run_instructions(shared: int, size: int, first: int, last: int, step: int) -> None:
    """Run the instructions between two addresses, one job at a time."""
    while first < last:
        end, num_tasks = first, 0
        while end == first or (end < last and integers_at(end)[3]):
            _, unit, times = unpack(integers_at(end), 0, 3)
            num_tasks = integers_at(step)[unit] * times + num_tasks * (unit != ROW_GROUPS)
            end += INSTRUCTION_BYTES
        if num_tasks == 1:
            _run_task(first, end, step, 0)
        elif num_tasks:
            _run_job(shared, size, first, end, step, num_tasks)
        first = end


@entry_point
def _poll_for_jobs(shared: int, size: int, own: int) -> None:
    """Take part in each job that is published, while the team is awake."""
    attempts = 0
    while atomic_load(shared + AWAKE):
        attempts = 0 if _claim_tasks(shared, size, own) else attempts + 1
        _back_off(shared, attempts)

"""Copies, streams and graphs: all that differs between a GPU and Triton's interpreter."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
IS_REAL = not IS_INTERPRETED.value
DEVICE = torch.device("cuda" if IS_REAL else "cpu")
INTERPRETED_PROGRAMS = 3  # since each takes the interpreter a while, even with nothing to do


def grid(num_programs: int) -> tuple[int]:
    """Return the grid for a kernel whose programs take turns over however much work there is."""
    return (num_programs if IS_REAL else min(num_programs, INTERPRETED_PROGRAMS),)


def upload(values: NDArray[Any]) -> Tensor:
    """Queue a copy to the device, without waiting for the work that is queued before it."""
    return _pinned(values).to(DEVICE, non_blocking=True)


def upload_table(counts: Sequence[int], arrays: Sequence[NDArray[np.int64]]) -> Tensor:
    """Upload arrays in one copy, and return a header of the counts and the arrays' addresses.

    A kernel that finds its work through a header is launched alike for every batch. So a graph of
    such launches serves any batch, once that batch's header is copied over its own.
    """
    header_size = len(counts) + len(arrays)
    *starts, size = accumulate((array.size for array in arrays), initial=header_size)
    table = torch.empty(size, dtype=torch.int64, device=DEVICE)
    addresses = [table.data_ptr() + table.itemsize * start for start in starts]
    words = np.concatenate([[*counts, *addresses], *(array.ravel() for array in arrays)])
    return table.copy_(_pinned(words), non_blocking=True)[:header_size]


def _pinned(values: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if IS_REAL else tensor.clone()


def download(tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """Queue copies to the host. Return a function that waits for them, but for no later work."""
    copies = [tensor.to(torch.device("cpu"), non_blocking=True) for tensor in tensors]
    done = torch.cuda.Event(blocking=True) if IS_REAL else None
    if done:
        done.record()

    def wait() -> list[Tensor]:
        if done:
            done.synchronize()
        return copies

    return wait


def memory() -> tuple[int, int] | None:
    """Return the device's total bytes, and those in use."""
    if not IS_REAL:
        return None
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return total, total - free


class CopyStream:
    """Copies weights to the device beside the running step, and not in line behind it."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream() if IS_REAL else None

    def copy(self, tensor: Tensor) -> Tensor:
        """Return once the copy is complete. The caller must keep it while any step may read it."""
        # Not from pinned memory: torch rounds that up to a power of two, and never gives it back.
        with torch.cuda.stream(self._stream) if IS_REAL else nullcontext():
            return tensor.to(DEVICE)


class GraphPool:
    """Captures CUDA graphs, which run one at a time and so share their scratch memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle() if IS_REAL else None
        # On torch's shared one, another engine's end would free the workspace that cuBLAS uses.
        self._stream = torch.cuda.Stream() if IS_REAL else None

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats those launches."""
        if not IS_REAL:
            return launch
        launch()  # which compiles kernels and uploads constants, as a capture may not
        graph = torch.cuda.CUDAGraph()
        # Another engine's thread may be using the device meanwhile.
        with (
            _pause_garbage_collection(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            launch()
        return graph.replay


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Keep a closed engine's graphs for now, since destroying one would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@triton.jit
def integer_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.int32)


@triton.jit
def array_at(word: tl.tensor) -> tl.tensor:
    """Return the array whose address is in a header's word."""
    return tl.load(word).to(tl.pointer_type(tl.int64))


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:  # it would multiply bfloat16's bits as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")

"""Memory on huge pages, without which reading weights spends a tenth of its time on addresses."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import CACHE_LINE

HUGE_PAGE = 2**21
SLAB_BYTES = 2**28


def allocate(num_bytes: int) -> Tensor:
    """Return zeros that take no memory until written, and go back to the system when freed."""
    if num_bytes < HUGE_PAGE:  # advice splits a mapping, and a process may have only so many
        return torch.frombuffer(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    memory = mmap.mmap(-1, num_bytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # the system may be built without them
            memory.madvise(mmap.MADV_HUGEPAGE, start, num_bytes)
    return whole[start : start + num_bytes]


class Arena:
    """Lays allocations end to end, so that small ones share huge pages. They are freed together."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def allocate(self, num_bytes: int) -> Tensor:
        if num_bytes > len(self._rest):
            self._rest = allocate(max(num_bytes, SLAB_BYTES))
        taken, self._rest = (
            self._rest[:num_bytes],
            self._rest[num_bytes + -num_bytes % CACHE_LINE :],
        )
        return taken

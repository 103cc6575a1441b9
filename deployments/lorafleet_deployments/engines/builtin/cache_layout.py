"""What a model caches, read from its trace, and where that lies in the pool's equal blocks.

A page is what vLLM calls a block: the keys and values of `PAGE_SIZE` tokens. Layers that have the
same window share a page table, and one block holds a page of all of them. Where they are too many
for a block, they take several tables. A sequence's state takes some whole blocks.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AnyKernels,
    AttentionOp,
    ConvolutionOp,
    PagedCache,
    RecurrenceOp,
    StateCache,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.tracing import Node, Trace
from lorafleet_deployments.protocol import EngineSettings

ALIGNMENT = 64  # bytes
FLOAT = torch.float32.itemsize

Place = tuple[int, int]  # which of several blocks, and the byte in that


@dataclass(frozen=True)
class CacheSpec:
    """How many blocks a sequence needs."""

    step_tokens: int  # the most in a chunk
    windows: tuple[int | None, ...] = (None,)  # by page table. None: it keeps every token
    state_blocks: int = 0
    page_size: int = PAGE_SIZE

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def blocks_for(self, num_tokens: int, is_peak: bool = True) -> int:
        """Return the blocks that a sequence of this length holds at its peak, or else usually.

        At its peak it reads its state from a snapshot, and has two chunks past a window in flight.
        """
        reach = self.step_tokens * (2 if is_peak else 1) + self.page_size
        lengths = (min(num_tokens, each + reach) if each else num_tokens for each in self.windows)
        return sum(map(self.pages_for, lengths)) + self.state_blocks * (2 if is_peak else 1)

    def first_tokens(self, length: int = 1) -> TokenSpan:
        """Return a span in the pool's first blocks, for a run that has the pool to itself."""
        count = self.pages_for(length)
        end = count * len(self.windows)
        state = range(end, end + self.state_blocks)
        pages = [range(first, first + count) for first in range(0, end, count)]
        return TokenSpan(0, length, pages, [(0, state), (length, state)] if state else ())


class CacheLayout:
    """Places each of a trace's caches."""

    def __init__(
        self, trace: Trace, context_length: int, step_tokens: int, dtype: torch.dtype | None = None
    ) -> None:
        """Keys and values are stored in `dtype`, or else as they are computed."""
        self._trace, self._dtype = trace, dtype
        self._owners = _find_owners(trace.nodes)
        windows: defaultdict[int, int] = defaultdict(int)  # the widest that reads each cache
        page_bytes = {}
        for index, owner in self._owners.items():
            op = trace.nodes[index]
            assert isinstance(op, AttentionOp)
            windows[owner] = min(
                max(windows[owner], op.params.window or context_length), context_length
            )
            page_bytes[owner] = self._page_bytes(op)
        by_window: defaultdict[int, list[int]] = defaultdict(list)
        for owner, window in windows.items():
            by_window[window].append(owner)
        pieces = {
            index: [_aligned(FLOAT * size) for size in op.piece_sizes]
            for index, op in enumerate(trace.nodes)
            if isinstance(op, ConvolutionOp | RecurrenceOp)
        }
        sizes = [size for each in pieces.values() for size in each]

        # A page of the window that has least, so that little of any block is left over.
        totals = [sum(page_bytes[owner] for owner in owners) for owners in by_window.values()]
        self.block_bytes = max(
            min(totals, default=sum(sizes)), *page_bytes.values(), *sizes, ALIGNMENT
        )

        tables: list[int | None] = []
        self._pages: dict[int, Place] = {}  # by owner: its table, and its offset
        for window, owners in by_window.items():
            places = self._pack(page_bytes[owner] for owner in owners)
            for owner, (block, offset) in zip(owners, places, strict=True):
                self._pages[owner] = len(tables) + block, offset
            tables += [window if window < context_length else None] * (places[-1][0] + 1)
        places = self._pack(sizes)
        remaining = iter(places)
        self._pieces = {index: [next(remaining) for _ in each] for index, each in pieces.items()}
        self.spec = CacheSpec(step_tokens, tuple(tables), places[-1][0] + 1 if places else 0)
        self.context_bytes = self.block_bytes * max(self.spec.blocks_for(context_length), 1)

    def allocate(self, num_blocks: int, kernels: AnyKernels) -> Tensor:
        """Return the pool's memory, as a row of bytes for each block."""
        return kernels.allocate(num_blocks * self.block_bytes).view(num_blocks, -1)

    def bind(self, blocks: Tensor, kernels: AnyKernels) -> Trace:
        """Return the trace with each operation's cache in these blocks."""
        nodes = [
            self._bind(index, node, blocks, kernels) for index, node in enumerate(self._trace.nodes)
        ]
        return replace(self._trace, nodes=nodes)

    def _bind(self, index: int, op: Node, blocks: Tensor, kernels: AnyKernels) -> Node:
        if isinstance(op, AttentionOp):
            table, offset = self._pages[owner := self._owners[index]]
            size = self._page_bytes(op)
            pages = blocks[:, offset : offset + size].view(self._dtype or op.key.dtype)
            return replace(op, cache=PagedCache(pages, table), is_stored=owner != index)
        if isinstance(op, ConvolutionOp | RecurrenceOp):
            places = kernels.upload(
                [(block, offset // FLOAT) for block, offset in self._pieces[index]]
            )
            return replace(op, cache=StateCache(blocks.view(torch.float32), places))
        return op

    def _page_bytes(self, op: AttentionOp) -> int:
        itemsize = (self._dtype or op.key.dtype).itemsize
        return PAGE_SIZE * itemsize * (op.key.numel() + op.value.numel())

    def _pack(self, sizes: Iterable[int]) -> list[Place]:
        """Lay things end to end, and start a new block where the next would not fit."""
        places, block, offset = [], 0, 0
        for size in sizes:
            if offset + size > self.block_bytes:
                block, offset = block + 1, 0
            places.append((block, offset))
            offset += size
        return places


def cache_dtype(settings: EngineSettings) -> torch.dtype | None:
    """Return 16 bits for a CPU pool that quantizes at load, whose other errors are larger."""
    return torch.bfloat16 if settings.quantization and settings.device == "cpu" else None


def _find_owners(nodes: list[Node]) -> dict[int, int]:
    """Map each attention's index to that of the first that has the very same keys and values."""
    owners: dict[int, int] = {}
    first: dict[tuple[object, ...], int] = {}
    for index, op in enumerate(nodes):
        if isinstance(op, AttentionOp):
            identity = op.key.data_ptr(), op.key.shape, op.value.data_ptr(), op.value.shape
            owners[index] = first.setdefault(identity, index)
    return owners


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT

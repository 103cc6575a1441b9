"""Causal attention over a paged cache. A program has a few tokens and one key-value head."""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda.device import multiply_add, upload
from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AttentionOp,
    TokenSpan,
)

PAGE = tl.constexpr(PAGE_SIZE)
BLOCK_WORDS = tl.constexpr(4)  # its first row, its rows, its first position, its pages' address
BLOCK_TOKENS = 16
MIN_QUERIES, MAX_QUERIES = 16, 64  # in a program: each is a token's, for one query head
MIN_HEAD_SIZE = 16
NO_WINDOW = 2**30


@dataclass(frozen=True)
class AttentionMetadata:
    """A step's spans, cut into blocks of a few tokens."""

    table: Tensor  # [blocks, BLOCK_WORDS]
    slots: Tensor  # where each row's key and value go
    pages: Tensor  # which `table` points into
    is_decoding: bool  # each span is one token


def build_metadata(spans: Sequence[TokenSpan]) -> AttentionMetadata:
    """Upload the tables that a step's attention layers share."""
    pages = upload([page for span in spans for page in span.pages])
    blocks, address = [], pages.data_ptr()
    slots: list[int] = []
    for span in spans:
        for done in range(0, span.length, BLOCK_TOKENS):
            count = min(BLOCK_TOKENS, span.length - done)
            blocks.append((len(slots) + done, count, span.start + done, address))
        for position in range(span.start, span.start + span.length):
            slots.append(PAGE_SIZE * span.pages[position // PAGE_SIZE] + position % PAGE_SIZE)
        address += pages.itemsize * len(span.pages)
    return AttentionMetadata(upload(blocks), upload(slots), pages, len(slots) == len(spans))


def attend(op: AttentionOp, blocks: AttentionMetadata) -> None:
    """Store keys and values, and attend. The cache is [2, slots, heads, size], keys first."""
    (keys, values), rows = op.cache, len(blocks.slots)
    keys.index_copy_(0, blocks.slots, op.key[:rows])
    values.index_copy_(0, blocks.slots, op.value[:rows])

    (_, num_heads, size), (scale, cap, window) = keys.shape, op.params
    group = op.query.shape[1] // num_heads
    num_queries = group * (1 if blocks.is_decoding else BLOCK_TOKENS)
    height = min(max(triton.next_power_of_2(num_queries), MIN_QUERIES), MAX_QUERIES)
    width = max(triton.next_power_of_2(size), MIN_HEAD_SIZE)
    _attend[len(blocks.table), num_heads, triton.cdiv(num_queries, height)](
        *(op.query, op.query.stride(0), op.y, op.y.stride(0), keys, values, blocks.table),
        *(float(scale), window or NO_WINDOW, float(cap or 0)),
        *(num_heads, group, size, height, width),
    )


@triton.jit
def _attend(
    query: tl.tensor,
    query_stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.constexpr,
    num_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    block, head = blocks + tl.program_id(0) * BLOCK_WORDS, tl.program_id(1)
    count, start = tl.load(block + 1).to(tl.int32), tl.load(block + 2).to(tl.int32)
    pages = tl.load(block + 3).to(tl.pointer_type(tl.int64))
    if height * tl.program_id(2) < count * group:
        indices = height * tl.program_id(2) + tl.arange(0, height)[:, None]
        tokens, across = indices // group, tl.arange(0, width)[None, :]
        rows, columns = tl.load(block) + tokens, (head * group + indices % group) * size + across
        is_query = (tokens < count) & (across < size)
        queries = tl.load(query + rows * query_stride + columns, is_query, 0.0)

        # Softmax, a page at a time. The top starts finite, as a page may be all out of a window.
        top = tl.full((height, 1), -1e30, tl.float32)
        total, mixed = tl.zeros((height, 1), tl.float32), tl.zeros((height, width), tl.float32)
        for index in range(tl.maximum(start + 1 - window, 0) // PAGE, tl.cdiv(start + count, PAGE)):
            offsets = tl.arange(0, PAGE)[:, None]
            places = ((tl.load(pages + index) * PAGE + offsets) * num_heads + head) * size + across
            # Past the end lie another sequence's old values, and zero times its NaN would be NaN.
            is_stored = (index * PAGE + offsets < start + count) & (across < size)
            page = tl.trans(tl.load(keys + places, is_stored, 0.0))
            scores = scale * multiply_add(queries, page, tl.zeros((height, PAGE), tl.float32))
            if cap != 0:
                scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
            ages = start + tokens - index * PAGE - tl.arange(0, PAGE)[None, :]
            scores = tl.where((ages >= 0) & (ages < window), scores, -float("inf"))

            new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
            weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
            top, total = new_top, total * decay + tl.sum(weights, 1, keep_dims=True)
            stored = tl.load(values + places, is_stored, 0.0)
            mixed = multiply_add(weights.to(stored.dtype), stored, mixed * decay)
        tl.store(y + rows * y_stride + columns, (mixed / total).to(y.dtype.element_ty), is_query)

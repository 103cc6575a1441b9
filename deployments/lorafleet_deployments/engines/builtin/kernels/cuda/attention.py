"""Causal attention over a paged cache. A piece of work is a few tokens and one key-value head.

A prompt is cut into blocks of tokens. A decoding token has too few queries for that, so its keys
are split instead, and the splits' results are merged (as in Flash-Decoding).
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.device import (
    array_at,
    integer_at,
    multiply_add,
)
from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AttentionOp,
    TokenSpan,
)

PAGE = tl.constexpr(PAGE_SIZE)
BLOCK_TOKENS = 64
# A step's decoding is cut about this many ways, which with 8 heads fills an H100 four times over.
MAX_SPLITS = tl.constexpr(64)
MIN_SPLIT_TOKENS = 128
PREFILL_PROGRAMS, MERGE_PROGRAMS = 263, 1024
MIN_TILE = 16  # the least that tensor cores take
NO_WINDOW = 2**30
LOWEST = tl.constexpr(-1e30)  # finite, since a split or a turn may have no key in the window

# The words of a step's header.
NUM_ROWS, NUM_SPLITS, NUM_BLOCKS, NUM_MERGES = map(tl.constexpr, range(4))
SLOTS, PAGES, SPLITS, BLOCKS, MERGES = map(tl.constexpr, range(4, 9))
# The words of a split or a block.
FIRST_ROW, COUNT, POSITION, FIRST_PAGE, SPLIT, SPLIT_OF, ITEM_WORDS = map(tl.constexpr, range(7))

Integers = NDArray[np.int64]


class AttentionMetadata(NamedTuple):
    header: Tensor


def build_metadata(spans: Sequence[TokenSpan]) -> AttentionMetadata:
    """Upload the tables that a step's attention layers share."""
    all_pages = array("q")
    for span in spans:
        all_pages.extend(span.pages)
    pages = np.frombuffer(all_pages, np.int64)
    starts = np.array([span.start for span in spans])
    lengths = np.array([span.length for span in spans])
    first_rows, first_pages = _offsets(lengths), _offsets(np.array([len(s.pages) for s in spans]))

    span_of, nth = _enumerate_parts(lengths)
    page_index, offset = np.divmod(starts[span_of] + nth, PAGE_SIZE)
    slots = pages[first_pages[span_of] + page_index] * PAGE_SIZE + offset

    items = np.column_stack([first_rows, lengths, starts, first_pages])
    splits, blocks = _split_keys(items[lengths == 1]), _cut_blocks(items[lengths > 1])
    merges = np.flatnonzero((splits[:, SPLIT.value] == 0) & (splits[:, SPLIT_OF.value] > 1))
    counts = len(slots), len(splits), len(blocks), len(merges)
    return AttentionMetadata(device.upload_table(counts, [slots, pages, splits, blocks, merges]))


def _split_keys(tokens: Integers) -> Integers:
    """Split the decoding tokens that have many keys. Those come first, as `partials` expects."""
    tokens = tokens[np.argsort(-tokens[:, POSITION.value])]
    num_keys = tokens[:, POSITION.value] + 1
    size = max(MIN_SPLIT_TOKENS, -(-num_keys.sum() // MAX_SPLITS.value))
    token_of, nth = _enumerate_parts(num_splits := -(-num_keys // size))
    return np.column_stack([tokens[token_of], nth, num_splits[token_of]])


def _cut_blocks(spans: Integers) -> Integers:
    """Cut prompts into blocks, with the costliest first so that programs end together."""
    span_of, nth = _enumerate_parts(-(-spans[:, COUNT.value] // BLOCK_TOKENS))
    (row, count, position, page), done = spans[span_of].T, nth * BLOCK_TOKENS
    count, zeros = np.minimum(count - done, BLOCK_TOKENS), np.zeros_like(row)
    blocks = np.column_stack([row + done, count, position + done, page, zeros, zeros + 1])
    return blocks.take(np.argsort(-blocks[:, POSITION.value]), axis=0)


def _offsets(sizes: Integers) -> Integers:
    offsets: Integers = sizes.cumsum() - sizes
    return offsets


def _enumerate_parts(num_parts: Integers) -> tuple[Integers, Integers]:
    """Given each whole's number of parts, return each part's whole and its number within that."""
    wholes = np.arange(len(num_parts)).repeat(num_parts)
    return wholes, np.arange(len(wholes)) - _offsets(num_parts)[wholes]


def attend(op: AttentionOp, rows: int, metadata: AttentionMetadata) -> None:
    """Store keys and values, and attend. `rows` is at least the step's, and only sizes the grids.

    The cache is [2, slots, heads, size], keys first.
    """
    (keys, values), (scale, cap, window), header = op.cache, op.params, metadata.header
    (_, num_heads, size), num_query_heads = keys.shape, op.query.shape[1]
    group, width = num_query_heads // num_heads, max(triton.next_power_of_2(size), MIN_TILE)
    _store[device.grid(rows)](
        *(op.key, op.key.stride(0), op.value, op.value.stride(0), keys, values, header),
        *(num_heads * size, triton.next_power_of_2(num_heads * size)),
    )

    # Each split's mixed values, largest score and total weight. Rounding up at most doubles them.
    shape = 2 * MAX_SPLITS.value, num_query_heads, size + 2
    partials = op.query.new_empty(shape, dtype=torch.float32)
    depth = 64 if width <= 128 else 32  # keys in a turn, within shared memory

    def launch(num_programs: int, num_tokens: int, height: int) -> None:
        _attend[device.grid(num_programs)](
            *(op.query, op.query.stride(0), op.y, op.y.stride(0), keys, values, partials, header),
            *(float(scale), window or NO_WINDOW, float(cap or 0), num_tokens == 1),
            *(num_heads, group, size, triton.cdiv(num_tokens * group, height)),
            *(height, width, depth),
            num_warps=8 if height > 64 else 4,
        )

    launch((rows + MAX_SPLITS.value) * num_heads, 1, MIN_TILE)
    _merge[device.grid(min(rows * num_query_heads, MERGE_PROGRAMS))](
        op.y, op.y.stride(0), partials, header, num_query_heads, size, width
    )
    if rows > 1:
        launch(PREFILL_PROGRAMS, BLOCK_TOKENS, 2 * depth if group > 1 else BLOCK_TOKENS)


@triton.jit
def _store(
    key: tl.tensor,
    key_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    header: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    slots, across = array_at(header + SLOTS), tl.arange(0, width)
    for row in range(tl.program_id(0), integer_at(header + NUM_ROWS), tl.num_programs(0)):
        places, is_value = tl.load(slots + row) * size + across, across < size
        tl.store(keys + places, tl.load(key + row * key_stride + across, is_value), is_value)
        tl.store(values + places, tl.load(value + row * value_stride + across, is_value), is_value)


@triton.jit
def _attend(
    query: tl.tensor,
    query_stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    header: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.constexpr,
    is_decoding: tl.constexpr,
    num_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    num_tiles: tl.constexpr,  # of an item's queries: one for each token and head of the group
    height: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    items = array_at(header + (SPLITS if is_decoding else BLOCKS))
    num_items = integer_at(header + (NUM_SPLITS if is_decoding else NUM_BLOCKS))
    for work in range(tl.program_id(0), num_items * num_tiles * num_heads, tl.num_programs(0)):
        index, head = work // (num_tiles * num_heads), work % num_heads
        item, first_query = items + index * ITEM_WORDS, work // num_heads % num_tiles * height
        count, position = integer_at(item + COUNT), integer_at(item + POSITION)
        if first_query < count * group:
            indices = first_query + tl.arange(0, height)[:, None]
            tokens, query_heads = indices // group, head * group + indices % group
            rows, across = tl.load(item + FIRST_ROW) + tokens, tl.arange(0, width)[None, :]
            columns, is_query = query_heads * size + across, (tokens < count) & (across < size)
            queries = tl.load(query + rows * query_stride + columns, is_query, 0.0)

            # This split's share of the keys that any of these queries can see.
            start = tl.maximum(position + first_query // group + 1 - window, 0)
            end = position + tl.minimum(tl.cdiv(first_query + height, group), count)
            num_splits = integer_at(item + SPLIT_OF)
            share = tl.cdiv(end - start, num_splits * depth) * depth
            start += integer_at(item + SPLIT) * share
            end = tl.minimum(start + share, end)

            pages = array_at(header + PAGES) + tl.load(item + FIRST_PAGE)
            top = tl.full((height, 1), LOWEST, tl.float32)
            total, mixed = tl.zeros((height, 1), tl.float32), tl.zeros((height, width), tl.float32)
            for first_key in range(start, end, depth):
                at = first_key + tl.arange(0, depth)
                slots = tl.load(pages + at // PAGE, at < end, 0) * PAGE + at % PAGE
                places = (slots[:, None] * num_heads + head) * size + across
                # Past the end lie another sequence's old values, and zero times its NaN is NaN.
                is_stored = (at[:, None] < end) & (across < size)
                stored = tl.trans(tl.load(keys + places, is_stored, 0.0))
                scores = scale * multiply_add(
                    queries, stored, tl.zeros((height, depth), tl.float32)
                )
                if cap != 0:
                    scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # tanh
                ages = position + tokens - at[None, :]
                scores = tl.where((ages >= 0) & (ages < window), scores, -float("inf"))

                new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
                weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
                top, total = new_top, total * decay + tl.sum(weights, 1, keep_dims=True)
                mixing = tl.load(values + places, is_stored, 0.0)
                mixed = multiply_add(weights.to(mixing.dtype), mixing, mixed * decay)

            if is_decoding and num_splits > 1:
                partial = partials + (index * num_heads * group + query_heads) * (size + 2)
                tl.store(partial + across, mixed, is_query)
                tl.store(partial + size, top, tokens < count)
                tl.store(partial + size + 1, total, tokens < count)
            else:
                output = (mixed / total).to(y.dtype.element_ty)
                tl.store(y + rows * y_stride + columns, output, is_query)


@triton.jit
def _merge(
    y: tl.tensor,
    y_stride: tl.tensor,
    partials: tl.tensor,
    header: tl.tensor,
    num_heads: tl.constexpr,
    size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    splits, across = tl.arange(0, MAX_SPLITS), tl.arange(0, width)
    num_merges = integer_at(header + NUM_MERGES)
    for work in range(tl.program_id(0), num_merges * num_heads, tl.num_programs(0)):
        first, head = tl.load(array_at(header + MERGES) + work // num_heads), work % num_heads
        item = array_at(header + SPLITS) + first * ITEM_WORDS
        partial = partials + ((first + splits) * num_heads + head) * (size + 2)
        is_split = splits < tl.load(item + SPLIT_OF)
        tops = tl.load(partial + size, is_split, LOWEST)
        decays = tl.exp(tops - tl.max(tops))
        total = tl.sum(decays * tl.load(partial + size + 1, is_split, 0.0))
        mixed = tl.load(partial[:, None] + across, is_split[:, None] & (across < size), 0.0)
        output = (tl.sum(decays[:, None] * mixed, 0) / total).to(y.dtype.element_ty)
        row = y + tl.load(item + FIRST_ROW) * y_stride
        tl.store(row + head * size + across, output, across < size)

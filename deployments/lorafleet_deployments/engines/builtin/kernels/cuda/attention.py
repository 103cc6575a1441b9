"""Causal attention over a paged cache. A piece of work is a few tokens and one key-value head.

A prompt is cut into blocks of tokens. A decoding token has too few queries for that, so its keys
are split instead, and the splits' results are merged (as in Flash-Decoding).
"""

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
from lorafleet_deployments.engines.builtin.kernels.step_tables import page_tables, state_table

PAGE = tl.constexpr(PAGE_SIZE)
BLOCK_TOKENS = 64
# A step's decoding is cut about this many ways, which with 8 heads fills an H100 four times over.
MAX_SPLITS = tl.constexpr(64)
MIN_SPLIT_TOKENS = 128
PREFILL_PROGRAMS, MERGE_PROGRAMS = 263, 1024
MIN_TILE = 16  # the least that tensor cores take
TURN_VALUES = 8192  # of keys at a time, within shared memory
NO_WINDOW = 2**30
LOWEST = tl.constexpr(-1e30)  # finite, since a split or a turn may have no key in the window

# The words of a step's header.
NUM_ROWS, NUM_SPLITS, NUM_BLOCKS, NUM_MERGES = map(tl.constexpr, range(4))
TABLE_SIZE, NUM_SPANS = map(tl.constexpr, range(4, 6))
PLACES, PAGES, SPLITS, BLOCKS, MERGES, SPANS = map(tl.constexpr, range(6, 12))
# The words of a split or a block.
FIRST_ROW, COUNT, POSITION, FIRST_PAGE, SPLIT, SPLIT_OF, ITEM_WORDS = map(tl.constexpr, range(7))

Integers = NDArray[np.int64]


class AttentionMetadata(NamedTuple):
    header: Tensor


def build_metadata(spans: Sequence[TokenSpan]) -> AttentionMetadata:
    """Upload the tables by which a step's layers find their caches."""
    pages = page_tables(spans)
    num_pages = np.array([len(span.pages[0]) if span.pages else 0 for span in spans])
    starts = np.array([span.start for span in spans])
    lengths = np.array([span.length for span in spans])
    first_rows, first_pages = _offsets(lengths), _offsets(num_pages)

    span_of, nth = _enumerate_parts(lengths)
    places = first_pages[span_of] * PAGE_SIZE + starts[span_of] + nth  # tokens into a page table

    items = np.column_stack([first_rows, lengths, starts, first_pages])
    splits, blocks = _split_keys(items[lengths == 1]), _cut_blocks(items[lengths > 1])
    merges = np.flatnonzero((splits[:, SPLIT.value] == 0) & (splits[:, SPLIT_OF.value] > 1))
    counts = len(places), len(splits), len(blocks), len(merges), pages.shape[1], len(spans)
    arrays = [places, pages, splits, blocks, merges, state_table(spans)]
    return AttentionMetadata(device.upload_table(counts, arrays))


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

    A page has keys as [tokens, heads, size], and then values likewise.
    """
    (pages, table), (scale, cap, window), header = op.cache, op.params, metadata.header
    (_, num_heads, size), (_, num_query_heads, value_size) = op.key.shape, op.y.shape
    width, value_width = (max(triton.next_power_of_2(n), MIN_TILE) for n in (size, value_size))
    group, cache = num_query_heads // num_heads, (pages, pages.stride(0), table, header)
    if not op.is_stored:
        sizes = num_heads * size, num_heads * value_size
        _store[device.grid(rows)](
            *(op.key, op.key.stride(0), op.value, op.value.stride(0), *cache),
            *(*sizes, triton.next_power_of_2(max(sizes))),
        )

    # Each split's mixed values, largest score and total weight. Rounding up at most doubles them.
    shape = 2 * MAX_SPLITS.value, num_query_heads, value_size + 2
    partials = op.query.new_empty(shape, dtype=torch.float32)
    depth = min(max(TURN_VALUES // width, MIN_TILE), 64)  # keys in a turn

    def launch(num_programs: int, num_tokens: int, height: int) -> None:
        _attend[device.grid(num_programs)](
            *(op.query, op.query.stride(0), op.y, op.y.stride(0), *cache, partials, op.sinks),
            *(float(scale), window or NO_WINDOW, float(cap or 0), num_tokens == 1),
            *(num_heads, group, size, value_size, triton.cdiv(num_tokens * group, height)),
            *(height, width, value_width, depth),
            num_warps=8 if height * width > TURN_VALUES else 4,
        )

    launch((rows + MAX_SPLITS.value) * num_heads, 1, MIN_TILE)
    _merge[device.grid(min(rows * num_query_heads, MERGE_PROGRAMS))](
        op.y, op.y.stride(0), partials, header, num_query_heads, value_size, value_width
    )
    if rows > 1:
        launch(
            PREFILL_PROGRAMS, BLOCK_TOKENS, 2 * depth if group > 1 else min(2 * depth, BLOCK_TOKENS)
        )


@triton.jit
def _page_table(header: tl.tensor, table: tl.tensor) -> tl.tensor:
    return array_at(header + PAGES) + table * tl.load(header + TABLE_SIZE)


@triton.jit(do_not_specialize=["table"])
def _store(
    key: tl.tensor,
    key_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    header: tl.tensor,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    width: tl.constexpr,
) -> None:
    across = tl.arange(0, width)
    is_key, is_value = across < key_size, across < value_size
    for row in range(tl.program_id(0), integer_at(header + NUM_ROWS), tl.num_programs(0)):
        place = tl.load(array_at(header + PLACES) + row)
        page = cache + tl.load(_page_table(header, table) + place // PAGE) * page_stride
        keys, values = (
            page + place % PAGE * key_size,
            page + PAGE * key_size + place % PAGE * value_size,
        )
        tl.store(keys + across, tl.load(key + row * key_stride + across, is_key), is_key)
        tl.store(values + across, tl.load(value + row * value_stride + across, is_value), is_value)


@triton.jit(do_not_specialize=["table"])
def _attend(
    query: tl.tensor,
    query_stride: tl.tensor,
    y: tl.tensor,
    y_stride: tl.tensor,
    cache: tl.tensor,
    page_stride: tl.tensor,
    table: tl.tensor,
    header: tl.tensor,
    partials: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    cap: tl.constexpr,
    is_decoding: tl.constexpr,
    num_heads: tl.constexpr,
    group: tl.constexpr,
    size: tl.constexpr,
    value_size: tl.constexpr,
    num_tiles: tl.constexpr,  # of an item's queries: one for each token and head of the group
    height: tl.constexpr,
    width: tl.constexpr,
    value_width: tl.constexpr,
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

            pages, along = (
                _page_table(header, table) + tl.load(item + FIRST_PAGE),
                tl.arange(0, value_width)[None, :],
            )
            top = tl.full((height, 1), LOWEST, tl.float32)
            total, mixed = (
                tl.zeros((height, 1), tl.float32),
                tl.zeros((height, value_width), tl.float32),
            )
            if sinks is not None:
                is_first = integer_at(item + SPLIT) == 0
                top = tl.where(is_first, tl.load(sinks + query_heads), top)
                total += is_first.to(tl.float32)
            for first_key in range(start, end, depth):
                at = first_key + tl.arange(0, depth)
                page = cache + tl.load(pages + at // PAGE, at < end, 0)[:, None] * page_stride
                slots, is_stored = at[:, None] % PAGE * num_heads + head, at[:, None] < end
                # Past the end lie another sequence's old values, and zero times its NaN is NaN.
                stored = tl.trans(
                    tl.load(page + slots * size + across, is_stored & (across < size), 0.0)
                )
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
                values = page + PAGE * num_heads * size + slots * value_size + along
                mixing = tl.load(values, is_stored & (along < value_size), 0.0)
                mixed = multiply_add(weights.to(mixing.dtype), mixing, mixed * decay)

            is_output = (tokens < count) & (along < value_size)
            if is_decoding and num_splits > 1:
                partial = partials + (index * num_heads * group + query_heads) * (value_size + 2)
                tl.store(partial + along, mixed, is_output)
                tl.store(partial + value_size, top, tokens < count)
                tl.store(partial + value_size + 1, total, tokens < count)
            else:
                outputs = y + rows * y_stride + query_heads * value_size + along
                tl.store(outputs, (mixed / total).to(y.dtype.element_ty), is_output)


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

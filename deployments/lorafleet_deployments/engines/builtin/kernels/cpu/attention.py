"""Causal attention over a paged cache. A task is a few tokens and one key-value head."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    bits_of_float,
    float_from_bits,
    floats_at,
    halves_at,
    integers_at,
    native,
    task,
    unpack,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.formats import FloatRows
from lorafleet_deployments.engines.builtin.kernels.cpu.matmul import (
    PANEL,
    TILE_ROWS,
    kernel_for,
    multiply,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.rowwise import (
    as_bits,
    softcap,
    softmax_numerators,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.team import (
    BLOCKS,
    NUM_BLOCKS,
    NUM_BLOCKS_TO_STORE,
    Instruction,
    address,
    layout,
)
from lorafleet_deployments.engines.builtin.kernels.interface import (
    PAGE_SIZE,
    AttentionOp,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.kernels.step_tables import page_tables, state_table

BLOCK_TOKENS = TILE_ROWS  # whole tiles, however many query heads share a key-value head
ONE, BFLOAT16_NAN = np.float32(1), 0x7FC0

Cache = tuple[int, int, int, int]  # a head's first page, pages' stride, their table, an item's size
ITEM = 3


class AttentionMetadata:
    """A step's spans, cut into blocks of a few tokens."""

    def __init__(self, spans: Sequence[TokenSpan]) -> None:
        self._pages = page_tables(spans)
        blocks, row, pages = [], 0, self._pages.ctypes.data
        for span in spans if self._pages.size else ():
            for done in range(0, span.length, BLOCK_TOKENS):
                count = min(BLOCK_TOKENS, span.length - done)
                blocks.append((row + done, count, span.start + done, pages, self._pages[0].nbytes))
            row, pages = row + span.length, pages + 8 * len(span.pages[0])
        self._table, self._states = np.array(blocks, np.int64), state_table(spans)
        # Where one block reads what another writes, all must be stored before any attends.
        num_to_store = len(blocks) if len(blocks) > len(spans) else 0
        self.words = self._table.ctypes.data, len(blocks), num_to_store
        self.state_words = self._states.ctypes.data, len(spans)


def instructions(op: AttentionOp) -> list[Instruction]:
    """Return the instructions that store keys and values, and then attend.

    In a page, each head has keys as [size, tokens] and then values as [tokens, size], so that
    neither needs transposing. They are float32 or bfloat16.
    """
    (_, num_heads, size), value_size = op.key.shape, op.value.shape[2]
    pages = op.cache.pages
    cache = *layout(pages), op.cache.table, num_heads, size, value_size
    shared = *cache, *layout(op.key), *layout(op.value), pages.itemsize
    kernel = kernel_for(FloatRows("float32" if pages.itemsize == FLOAT else "bfloat16"))
    scale, cap, window = op.params
    own = *layout(op.query), *layout(op.y), op.query.shape[1] // num_heads, op.is_stored
    params = as_bits(scale), as_bits(cap or 0), window or sys.maxsize, address(op.sinks)
    storing = Instruction(_store_block, shared, NUM_BLOCKS_TO_STORE, num_heads)
    attending = Instruction(_attend_block, (*shared, *own, *params, kernel), NUM_BLOCKS, num_heads)
    return [attending] if op.is_stored else [storing, attending]


@native
def _copy(source: int, destination: int, count: int, step: int, factor: np.float32) -> None:
    values, into = floats_at(source), floats_at(destination)
    for i in range(count):
        into[i * step] = values[i] * factor


@native
def _write(source: int, destination: int, count: int, step: int, item: int) -> None:
    """Write floats to a cache whose items have so many bytes."""
    if item == FLOAT:
        _copy(source, destination, count, step, ONE)
        return
    for i in range(count):
        value = floats_at(source)[i]
        bits = bits_of_float(value)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        halves_at(destination)[i * step] = nearest if value == value else BFLOAT16_NAN


@native
def _keys_at(cache: Cache, position: int) -> int:
    """Return the address of one head's keys in the page that holds a position."""
    first_page, page_stride, pages, _ = cache
    page: int = integers_at(pages)[position // PAGE_SIZE]
    return first_page + page * page_stride


@native
def _values_at(cache: Cache, position: int, size: int) -> int:
    return _keys_at(cache, position) + cache[ITEM] * size * PAGE_SIZE


@native
def _query_key_scores(
    kernel: int, queries: int, rows: int, size: int, cache: Any, seen: Any, scores: int, stride: int
) -> None:
    """Multiply queries by the keys of the positions in the range `seen`."""
    (begin, end), row_bytes = seen, cache[ITEM] * PAGE_SIZE
    for position in range(begin, end, PANEL):
        keys, output = _keys_at(cache, position), scores + FLOAT * position
        # Pages are scattered, so prefetch the next. After the last keys come the first values.
        following = position + PAGE_SIZE
        ahead = _keys_at(cache, following) if following < end else _values_at(cache, begin, size)
        offset = cache[ITEM] * (position % PAGE_SIZE)
        inputs = rows, queries, FLOAT * size, keys + offset, row_bytes, size
        multiply(kernel, inputs, (output, stride, 0), (ahead + offset, row_bytes, keys, 0))


@native
def _weighted_values(
    kernel: int, scores: Any, rows: int, sizes: Any, cache: Any, seen: Any, mixed: int, width: int
) -> None:
    """Multiply scores by the values of the positions in the range `seen`."""
    (first, stride), (begin, end), (key_size, size) = scores, seen, sizes
    for position in range(begin, end, PAGE_SIZE):
        values = _values_at(cache, position, key_size)
        ahead = _values_at(cache, min(position + PAGE_SIZE, end - 1), key_size)
        # Past the end lie another sequence's old values, and zero times its NaN would be NaN.
        depth = min(PAGE_SIZE, end - position)
        for column in range(0, size, PANEL):
            offset, row_bytes = cache[ITEM] * column, cache[ITEM] * size
            inputs = rows, first + FLOAT * position, stride, values + offset, row_bytes, depth
            outputs = mixed + FLOAT * column, width, position - begin
            multiply(kernel, inputs, outputs, (ahead + offset, row_bytes, values, 0))


@native
def _masked_softmax(arguments: Any, scores: int, position: int, seen: Any, head: int) -> np.float32:
    """Turn one query's scores into softmax's numerators, and return its denominator."""
    scale_bits, cap_bits, window, sinks = unpack(arguments, 17, 4)
    sink = floats_at(sinks)[head] if sinks else np.float32(-np.inf)
    scale, first = float_from_bits(scale_bits), max(0, position + 1 - window)
    for hidden in range(seen[0], first):
        floats_at(scores)[hidden] = 0
    for hidden in range(position + 1, seen[1]):
        floats_at(scores)[hidden] = 0
    if cap_bits:
        softcap(scores + FLOAT * first, position + 1 - first, scale, float_from_bits(cap_bits))
    return softmax_numerators(
        scores + FLOAT * first, position + 1 - first, ONE if cap_bits else scale, sink
    )


@native
def _block(arguments: Any, step: Any, index: int) -> tuple[int, int, int, int, Any]:
    """Return a task's first row, number of rows, first position, head and cache."""
    storage, page_stride, table, num_heads, size, value_size = unpack(arguments, 0, 6)
    block, head = divmod(index, num_heads)
    first_row, count, start, pages, table_stride = unpack(integers_at(step[BLOCKS]), 5 * block, 5)
    item = arguments[10]
    first_page = storage + head * item * (size + value_size) * PAGE_SIZE
    return (
        first_row,
        count,
        start,
        head,
        (first_page, page_stride, pages + table * table_stride, item),
    )


@native
def _store(arguments: Any, step: Any, index: int) -> None:
    """Write a task's keys and values to the cache."""
    size, value_size, key, key_stride, value, value_stride = unpack(arguments, 4, 6)
    first_row, count, start, head, cache = _block(arguments, step, index)
    key, value = key + FLOAT * size * head, value + FLOAT * value_size * head
    for token in range(count):
        row, position = first_row + token, start + token
        offset = cache[ITEM] * (position % PAGE_SIZE)
        keys = _keys_at(cache, position) + offset
        values = _values_at(cache, position, size) + value_size * offset
        _write(key + row * key_stride, keys, size, PAGE_SIZE, cache[ITEM])
        _write(value + row * value_stride, values, value_size, 1, cache[ITEM])


@task
def _store_block(arguments: Any, step: Any, index: int) -> None:
    _store(arguments, step, index)


@task
def _attend_block(arguments: Any, step: Any, index: int) -> None:
    query, query_stride, output, output_stride, group, is_stored = unpack(arguments, 11, 6)
    if not (is_stored or step[NUM_BLOCKS_TO_STORE]):
        _store(arguments, step, index)
    first_row, count, start, head, cache = _block(arguments, step, index)
    size, value_size, window, kernel = arguments[4], arguments[5], arguments[19], arguments[21]
    query += first_row * query_stride + FLOAT * size * group * head
    output += first_row * output_stride + FLOAT * value_size * group * head

    # One row for each token and each query head of the group.
    rows, end = count * group, start + count
    seen = max(0, start + 1 - window) // PAGE_SIZE * PAGE_SIZE, end
    score_stride, mixed_stride = FLOAT * (end + PANEL), FLOAT * (value_size + PANEL)
    totals = np.empty(rows * (1 + size + (score_stride + mixed_stride) // FLOAT), np.float32)
    queries = np.int64(totals.ctypes.data) + FLOAT * rows  # the rest of that array is scratch
    scores = queries + FLOAT * size * rows
    mixed = scores + score_stride * rows

    for token in range(count):
        source = query + token * query_stride
        _copy(source, queries + FLOAT * size * group * token, size * group, 1, ONE)
    _query_key_scores(kernel, queries, rows, size, cache, seen, scores, score_stride)
    for row in range(rows):
        totals[row] = _masked_softmax(
            arguments,
            scores + row * score_stride,
            start + row // group,
            seen,
            head * group + row % group,
        )
    _weighted_values(
        kernel, (scores, score_stride), rows, (size, value_size), cache, seen, mixed, mixed_stride
    )
    for row in range(rows):
        destination = output + row // group * output_stride + row % group * FLOAT * value_size
        _copy(mixed + row * mixed_stride, destination, value_size, 1, ONE / totals[row])

"""Causal attention over a paged cache. A task is a few tokens and one key-value head."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deployments.engines.builtin.kernels.cpu.compiler import native, task
from deployments.engines.builtin.kernels.cpu.intrinsics import (
    float_from_bits,
    floats_at,
    integers_at,
    unpack,
)
from deployments.engines.builtin.kernels.cpu.matmul import FLOAT, PANEL, TILE_ROWS, multiply_float32
from deployments.engines.builtin.kernels.cpu.packing import allocate
from deployments.engines.builtin.kernels.cpu.rowwise import as_bits, exponentiate
from deployments.engines.builtin.kernels.cpu.team import Team
from deployments.engines.builtin.kernels.interface import PAGE_SIZE, Span

BLOCK_TOKENS = TILE_ROWS  # whole tiles, however many query heads share a key-value head
STORE, ATTEND = 1, 2  # what a task is to do


def new_cache(num_pages: int, num_heads: int, head_size: int) -> Tensor:
    """For each page and head, keys as [size, tokens] and then values as [tokens, size].

    Both are then the right-hand side of a product as they stand.
    """
    count = num_pages * num_heads * 2 * head_size * PAGE_SIZE
    return allocate(count + PANEL, torch.float32)  # reading the last value may run a panel past it


class Blocks:
    """A step's spans, cut into blocks of a few tokens."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._pages = torch.tensor([page for span in spans for page in span.pages])
        blocks, row, pages = [], 0, self._pages.data_ptr()
        for span in spans:
            for done in range(0, span.length, BLOCK_TOKENS):
                count = min(BLOCK_TOKENS, span.length - done)
                blocks.append((row + done, count, span.start + done, pages))
            row, pages = row + span.length, pages + 8 * len(span.pages)
        self.count = len(blocks)
        self.table = torch.tensor(blocks)
        # Where one block reads what another writes, all must be stored before any attends.
        self.passes = (STORE, ATTEND) if len(blocks) > len(spans) else (STORE | ATTEND,)


def attend(
    team: Team,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    cache: Tensor,
    blocks: Blocks,
) -> Tensor:
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    output = torch.empty_like(query)
    _, num_heads, size = key.shape
    addresses = [tensor.data_ptr() for tensor in (query, key, value, output, cache, blocks.table)]
    sizes = num_heads, query.shape[1] // num_heads, size
    for work in blocks.passes:
        team.run(_run_block, blocks.count * num_heads, *addresses, *sizes, as_bits(scale), work)
    return output


@native
def _copy(source: int, destination: int, count: int, step: int, factor: np.float32) -> None:
    values, into = floats_at(source), floats_at(destination)
    for i in range(count):
        into[i * step] = values[i] * factor


@native
def _keys_at(cache: tuple[int, int, int], position: int) -> int:
    """The address of one head's keys in the page that holds a position."""
    first_page, page_stride, pages = cache
    page: int = integers_at(pages)[position // PAGE_SIZE]
    return first_page + page * page_stride


@native
def _values_at(cache: tuple[int, int, int], position: int, size: int) -> int:
    return _keys_at(cache, position) + FLOAT * size * PAGE_SIZE


@native
def _score(
    queries: int, rows: int, size: int, cache: Any, end: int, scores: int, stride: int
) -> None:
    for position in range(0, end, PANEL):
        keys, output = _keys_at(cache, position), scores + FLOAT * position
        # Pages are scattered, so fetch the next by name. After the last keys come the first values.
        following = position + PAGE_SIZE
        ahead = _keys_at(cache, following) if following < end else _values_at(cache, 0, size)
        offset = FLOAT * (position % PAGE_SIZE)
        inputs = rows, queries, FLOAT * size, keys + offset, FLOAT * PAGE_SIZE, size
        multiply_float32(*inputs, output, stride, 0, ahead + offset)


@native
def _mix(
    scores: int, stride: int, rows: int, size: int, cache: Any, end: int, mixed: int, width: int
) -> None:
    for position in range(0, end, PAGE_SIZE):
        values = _values_at(cache, position, size)
        ahead = _values_at(cache, min(position + PAGE_SIZE, end - 1), size)
        # Past the end lie another sequence's old values, and zero times its NaN would be NaN.
        depth = min(PAGE_SIZE, end - position)
        for offset in range(0, FLOAT * size, FLOAT * PANEL):
            inputs = rows, scores + FLOAT * position, stride, values + offset, FLOAT * size, depth
            multiply_float32(*inputs, mixed + offset, width, int(position > 0), ahead + offset)


@task
def _run_block(arguments: Any, index: int) -> None:
    query, key, value, output, storage, blocks = unpack(arguments, 0, 6)
    num_heads, group, size, scale_bits, work = unpack(arguments, 6, 5)
    block, head = divmod(index, num_heads)
    first_row, count, start, pages = unpack(integers_at(blocks), 4 * block, 4)
    head_stride, one = 2 * FLOAT * size * PAGE_SIZE, np.float32(1)
    cache = storage + head * head_stride, num_heads * head_stride, pages

    if work & STORE:
        for token in range(count):
            source = FLOAT * size * ((first_row + token) * num_heads + head)
            keys, slot = _keys_at(cache, start + token), (start + token) % PAGE_SIZE
            _copy(key + source, keys + FLOAT * slot, size, PAGE_SIZE, one)
            _copy(value + source, keys + FLOAT * size * (PAGE_SIZE + slot), size, 1, one)
    if not work & ATTEND:
        return

    # One row for each token and each query head of the group.
    rows, end = count * group, start + count
    score_stride, mixed_stride = FLOAT * (end + PANEL), FLOAT * (size + PANEL)
    totals = np.empty(rows * (1 + size + (score_stride + mixed_stride) // FLOAT), np.float32)
    queries = np.int64(totals.ctypes.data) + FLOAT * rows  # the rest of that array is scratch
    scores = queries + FLOAT * size * rows
    mixed = scores + score_stride * rows

    for token in range(count):
        source = FLOAT * size * group * ((first_row + token) * num_heads + head)
        _copy(query + source, queries + FLOAT * size * group * token, size * group, 1, one)
    _score(queries, rows, size, cache, end, scores, score_stride)
    for row in range(rows):
        visible = start + row // group + 1
        totals[row] = exponentiate(
            scores + row * score_stride, visible, float_from_bits(scale_bits)
        )
        for position in range(visible, end):
            floats_at(scores + row * score_stride)[position] = 0
    _mix(scores, score_stride, rows, size, cache, end, mixed, mixed_stride)
    for row in range(rows):
        query_head = ((first_row + row // group) * num_heads + head) * group + row % group
        destination = output + FLOAT * size * query_head
        _copy(mixed + row * mixed_stride, destination, size, 1, one / totals[row])

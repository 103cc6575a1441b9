"""Convolutions and linear attention. A program takes part of a sequence's state through a span.

It holds that part in registers, and goes a token at a time.
"""

import triton
import triton.language as tl

from lorafleet_deployments.engines.builtin.kernels import step_tables
from lorafleet_deployments.engines.builtin.kernels.cuda import device
from lorafleet_deployments.engines.builtin.kernels.cuda.attention import (
    NUM_SPANS,
    SPANS,
    AttentionMetadata,
)
from lorafleet_deployments.engines.builtin.kernels.cuda.device import array_at, integer_at
from lorafleet_deployments.engines.builtin.kernels.interface import (
    CONV_CHANNELS,
    ConvolutionOp,
    RecurrenceOp,
)

CHANNELS = tl.constexpr(CONV_CHANNELS)
COLUMNS = tl.constexpr(32)  # of a head's matrix. They do not depend on each other
MAX_PROGRAMS = 4096
FIRST_ROW, START, FIRST_STATE, NUM_STATES, STATE_WORDS, SPAN_WORDS = map(
    tl.constexpr, range(step_tables.SPAN_WORDS + 1)
)


def convolve(op: ConvolutionOp, rows: int, metadata: AttentionMetadata) -> None:
    (blocks, places), (taps, channels) = op.cache, op.weight.shape
    _convolve[device.grid(min(rows * len(places), MAX_PROGRAMS))](
        *(op.x, op.x.stride(0), op.y, op.y.stride(0), op.weight, op.bias),
        *(blocks, blocks.stride(0), places, metadata.header),
        *(len(places), channels, taps, triton.next_power_of_2(taps)),
    )


def recur(op: RecurrenceOp, rows: int, metadata: AttentionMetadata) -> None:
    (blocks, places), (_, num_groups, key_size) = op.cache, op.key.shape
    (_, num_heads, size), tensors = (
        op.y.shape,
        (op.query, op.key, op.value, op.log_decay, op.beta, op.y),
    )
    num_parts = triton.cdiv(size, COLUMNS.value)
    _recur[device.grid(min(rows * num_heads * num_parts, MAX_PROGRAMS))](
        *(word for each in tensors for word in (each, each.stride(0))),
        *(blocks, blocks.stride(0), places, metadata.header, op.is_delta_rule),
        *(
            num_parts,
            num_heads,
            num_heads // num_groups,
            key_size,
            size,
            triton.next_power_of_2(key_size),
        ),
    )


@triton.jit
def _find_span(header: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return a span's first row, its first position, and its states' place, number and size."""
    span = array_at(header + SPANS) + index * SPAN_WORDS
    states = array_at(header + SPANS) + tl.load(span + FIRST_STATE)
    first_row, start = integer_at(span + FIRST_ROW), integer_at(span + START)
    return first_row, start, states, integer_at(span + NUM_STATES), integer_at(span + STATE_WORDS)


@triton.jit
def _find_piece(
    blocks: tl.tensor, block_stride: tl.tensor, place: tl.tensor, state: tl.tensor
) -> tl.tensor:
    return blocks + tl.load(state + 1 + tl.load(place)) * block_stride + tl.load(place + 1)


@triton.jit
def _convolve(
    x: tl.tensor,
    x_row: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    blocks: tl.tensor,
    block_stride: tl.tensor,
    places: tl.tensor,
    header: tl.tensor,
    num_pieces: tl.constexpr,
    channels: tl.constexpr,
    taps: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """A piece is a ring of the last inputs: [taps - 1, CHANNELS], by position modulo taps - 1."""
    lines = tl.arange(0, height)[:, None]
    inside, is_line = lines * CHANNELS + tl.arange(0, CHANNELS)[None, :], lines < taps - 1
    for work in range(
        tl.program_id(0), integer_at(header + NUM_SPANS) * num_pieces, tl.num_programs(0)
    ):
        first_row, start, state, num_states, words = _find_span(header, work // num_pieces)
        place, across = (
            places + 2 * (work % num_pieces),
            work % num_pieces * CHANNELS + tl.arange(0, CHANNELS),
        )
        is_channel = across < channels
        ring = tl.load(
            _find_piece(blocks, block_stride, place, state) + inside, is_line & (start > 0), 0.0
        )
        newest = tl.load(weight + (taps - 1) * channels + across, is_channel, 0.0)
        for _ in range(1, num_states):
            for token in range(integer_at(state), integer_at(state + words)):
                oldest, row = (start + token) % (taps - 1), first_row + token
                tap = (lines + taps - 1 - oldest) % (taps - 1)
                weights = tl.load(weight + tap * channels + across, is_line & is_channel, 0.0)
                inputs = tl.load(x + row * x_row + across, is_channel, 0.0).to(tl.float32)
                total = tl.sum(ring * weights, 0) + newest * inputs
                if bias is not None:
                    total += tl.load(bias + across, is_channel, 0.0)
                tl.store(y + row * y_row + across, total.to(y.dtype.element_ty), is_channel)
                ring = tl.where(lines == oldest, inputs[None, :], ring)
            state += words
            tl.store(_find_piece(blocks, block_stride, place, state) + inside, ring, is_line)


@triton.jit
def _recur(
    query: tl.tensor,
    query_row: tl.tensor,
    key: tl.tensor,
    key_row: tl.tensor,
    value: tl.tensor,
    value_row: tl.tensor,
    log_decay: tl.tensor,
    log_decay_row: tl.tensor,
    beta: tl.tensor,
    beta_row: tl.tensor,
    y: tl.tensor,
    y_row: tl.tensor,
    blocks: tl.tensor,
    block_stride: tl.tensor,
    places: tl.tensor,
    header: tl.tensor,
    is_delta_rule: tl.constexpr,
    num_parts: tl.constexpr,
    num_heads: tl.constexpr,
    group: tl.constexpr,
    key_size: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
) -> None:
    """A piece is [key size, value size]."""
    down, per_span = tl.arange(0, height)[:, None], num_heads * num_parts
    for work in range(
        tl.program_id(0), integer_at(header + NUM_SPANS) * per_span, tl.num_programs(0)
    ):
        first_row, start, state, num_states, words = _find_span(header, work // per_span)
        head, across = (
            work // num_parts % num_heads,
            work % num_parts * COLUMNS + tl.arange(0, COLUMNS),
        )
        inside, is_inside = down * size + across, (down < key_size) & (across < size)
        piece = _find_piece(blocks, block_stride, places + 2 * head, state)
        matrix = tl.load(piece + inside, is_inside & (start > 0), 0.0)
        keyed, valued = head // group * key_size + down, head * size + across
        for _ in range(1, num_states):
            for row in range(first_row + integer_at(state), first_row + integer_at(state + words)):
                keys = tl.load(key + row * key_row + keyed, down < key_size, 0.0).to(tl.float32)
                change = tl.load(value + row * value_row + valued, across < size, 0.0).to(
                    tl.float32
                )
                matrix *= tl.exp(tl.load(log_decay + row * log_decay_row + head).to(tl.float32))
                if is_delta_rule:
                    change -= tl.sum(keys * matrix, 0)
                matrix += keys * (change * tl.load(beta + row * beta_row + head).to(tl.float32))
                queries = tl.load(query + row * query_row + keyed, down < key_size, 0.0)
                output = tl.sum(queries.to(tl.float32) * matrix, 0).to(y.dtype.element_ty)
                tl.store(y + row * y_row + valued, output, across < size)
            state += words
            piece = _find_piece(blocks, block_stride, places + 2 * head, state)
            tl.store(piece + inside, matrix, is_inside)

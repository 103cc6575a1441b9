"""Convolutions and linear attention. A task takes one piece of a sequence's state through a span.

It goes a token at a time, so a result does not depend on how a prompt was cut into chunks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lorafleet_deployments.engines.builtin.kernels.cpu.compiler import (
    FLOAT,
    floats_at,
    integers_at,
    native,
    stack_floats,
    task,
    unpack,
    vectorised,
)
from lorafleet_deployments.engines.builtin.kernels.cpu.rowwise import copy, exp
from lorafleet_deployments.engines.builtin.kernels.cpu.team import (
    NUM_SPANS,
    SPANS,
    Instruction,
    address,
    layout,
)
from lorafleet_deployments.engines.builtin.kernels.interface import (
    CONV_CHANNELS,
    ConvolutionOp,
    RecurrenceOp,
)
from lorafleet_deployments.engines.builtin.kernels.step_tables import SPAN_WORDS

OWN_WORDS = 5  # where an operation's own arguments begin, after those of its cache


def convolution_instruction(op: ConvolutionOp) -> Instruction:
    own = *layout(op.x), *layout(op.y), address(op.weight), address(op.bias), *op.weight.shape
    return _instruction(_convolution, op, own)


def recurrence_instruction(op: RecurrenceOp) -> Instruction:
    vectors = (word for each in (op.query, op.key, op.value, op.y) for word in layout(each))
    group = op.value.shape[1] // op.key.shape[1]
    sizes = op.key.shape[2], op.value.shape[2], group, op.is_delta_rule
    return _instruction(
        _recurrence, op, (*vectors, *layout(op.log_decay), *layout(op.beta), *sizes)
    )


def _instruction(
    function: Any, op: ConvolutionOp | RecurrenceOp, own: tuple[int, ...]
) -> Instruction:
    (blocks, places), sizes = op.cache, op.piece_sizes
    cache = *layout(blocks), places.data_ptr(), len(sizes), sizes[0]
    return Instruction(function, (*cache, *own), NUM_SPANS, len(sizes))


@native
def _piece_at(arguments: Any, piece: int, state: int) -> int:
    """Return a piece's address, given that of a state's words."""
    blocks, block_stride, places = unpack(arguments, 0, 3)
    which, offset = unpack(integers_at(places), 2 * piece, 2)
    at: int = blocks + integers_at(state)[1 + which] * block_stride + FLOAT * offset
    return at


@native
def _copy_piece(source: int, target: int, size: int) -> None:
    copy(source, FLOAT, target, FLOAT, size if source != target else 0)


def _scanner(advance: Callable[[Any, int, int, int], None]) -> Callable[[Any, Any, int], None]:
    """Return a task's body, given how one row advances a piece in place."""

    def scan(arguments: Any, step: Any, index: int) -> None:
        (span, piece), size = divmod(index, arguments[3]), arguments[4]
        words = unpack(integers_at(step[SPANS]), SPAN_WORDS * span, 5)
        first_row, start, first_state, num_states, state_words = words
        first, stride = step[SPANS] + 8 * first_state, 8 * state_words
        own = _piece_at(arguments, piece, first + (num_states - 1) * stride)
        for i in range(0 if start else size):
            floats_at(own)[i] = 0
        if start:
            _copy_piece(_piece_at(arguments, piece, first), own, size)
        for state in range(first + stride, first + num_states * stride, stride):
            for token in range(integers_at(state - stride)[0], integers_at(state)[0]):
                advance(arguments, piece, own, first_row + token)
            _copy_piece(own, _piece_at(arguments, piece, state), size)

    return native(scan, advance.__name__)


@vectorised
def _convolve(arguments: Any, piece: int, history: int, row: int) -> None:
    """The piece is [taps - 1, CONV_CHANNELS], with the oldest input first."""
    x, x_row, y, y_row, weight, bias, taps, channels = unpack(arguments, OWN_WORDS, 8)
    first, count = (
        FLOAT * CONV_CHANNELS * piece,
        min(CONV_CHANNELS, channels - CONV_CHANNELS * piece),
    )
    outputs, biases = floats_at(y + row * y_row + first), floats_at(bias + first)
    for i in range(count):
        outputs[i] = biases[i] if bias else 0
    for tap in range(taps):
        place = history + FLOAT * CONV_CHANNELS * tap
        source = place if tap < taps - 1 else x + row * x_row + first
        inputs, weights = floats_at(source), floats_at(weight + FLOAT * channels * tap + first)
        for i in range(count):
            outputs[i] += weights[i] * inputs[i]
        if tap:
            copy(source, FLOAT, place - FLOAT * CONV_CHANNELS, FLOAT, count)


@vectorised
def _recur(arguments: Any, head: int, matrix: int, row: int) -> None:
    """The piece is [key size, value size]."""
    query, query_row, key, key_row, value, value_row, y, y_row = unpack(arguments, OWN_WORDS, 8)
    log_decay, log_decay_row, beta, beta_row = unpack(arguments, OWN_WORDS + 8, 4)
    key_size, size, group, is_delta_rule = unpack(arguments, OWN_WORDS + 12, 4)
    queries = floats_at(query + row * query_row + FLOAT * key_size * (head // group))
    keys = floats_at(key + row * key_row + FLOAT * key_size * (head // group))
    values = floats_at(value + row * value_row + FLOAT * size * head)
    decay = exp(floats_at(log_decay + row * log_decay_row)[head])
    rate = floats_at(beta + row * beta_row)[head]

    change, output = floats_at(stack_floats(size)), floats_at(y + row * y_row + FLOAT * size * head)
    for j in range(size):
        change[j] = output[j] = np.float32(0)
    for i in range(key_size if is_delta_rule else 0):
        line, factor = floats_at(matrix + FLOAT * size * i), keys[i]
        for j in range(size):
            change[j] += factor * line[j]
    for j in range(size):
        change[j] = rate * (values[j] - decay * change[j])
    for i in range(key_size):
        line, factor, asked = floats_at(matrix + FLOAT * size * i), keys[i], queries[i]
        for j in range(size):
            line[j] = updated = decay * line[j] + factor * change[j]
            output[j] += asked * updated


_scan_convolution, _scan_recurrence = _scanner(_convolve), _scanner(_recur)


@task
def _convolution(arguments: Any, step: Any, index: int) -> None:
    _scan_convolution(arguments, step, index)


@task
def _recurrence(arguments: Any, step: Any, index: int) -> None:
    _scan_recurrence(arguments, step, index)

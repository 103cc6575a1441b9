"""A step's spans as arrays of integers, by which every device's kernels find their caches."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lorafleet_deployments.engines.builtin.kernels.interface import TokenSpan

# The words of a span in `state_table`.
FIRST_ROW, START, FIRST_STATE, NUM_STATES, STATE_WORDS, SPAN_WORDS = range(6)


def page_tables(spans: Sequence[TokenSpan]) -> NDArray[np.int64]:
    """Return [tables, pages], with the spans' pages end to end."""
    pages, num_tables = array("q"), len(spans[0].pages)
    for table in range(num_tables):
        for span in spans:
            pages.extend(span.pages[table])
    return np.frombuffer(pages, np.int64).reshape(num_tables, len(pages) // max(num_tables, 1))


def state_table(spans: Sequence[TokenSpan]) -> NDArray[np.int64]:
    """Return each span's words, and then their states, or nothing for a model that has none.

    A state is its number of the span's tokens, and then its blocks. `FIRST_STATE` is an index into
    this table.
    """
    words, states, row = array("q"), array("q"), 0
    for span in spans if spans[0].states else ():
        first, size = SPAN_WORDS * len(spans) + len(states), 1 + len(span.states[0][1])
        words.extend((row, span.start, first, len(span.states), size))
        for num_tokens, blocks in span.states:
            states.append(num_tokens)
            states.extend(blocks)
        row += span.length
    return np.frombuffer(words + states, np.int64)

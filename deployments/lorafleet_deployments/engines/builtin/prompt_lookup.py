"""Guesses how an answer goes on, from what followed its last tokens earlier in the same request."""

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Ids = TypeVar("Ids", int, NDArray[np.int64])

LONGEST_NGRAM = 4
LONGEST_MATCH = 16  # longer ones count as this
EDIT_TOKENS = 8  # an answer that stops copying is expected to resume within so many
# How often a match goes on, by the bits in its length, until the answer's own record tells.
PRIOR_RATES, PRIOR_TRIALS = (0.0, 0.15, 0.35, 0.65, 0.85, 0.95), 3
MEMORY = 0.98  # what is left of a trial's weight after the next
SLOTS_PER_TOKEN, SPARE_SLOTS = 4 * LONGEST_NGRAM, 2**15  # for the prompt, and for the answer
MULTIPLIER, PRIME = 1_664_525_021, 2**31 - 1


class PromptLookup:
    """Follows one match between a sequence's end and its earlier tokens.

    N-grams are in a table that keeps only the latest in each slot, so a token takes the same time
    whatever the text. Each guess is scored, drafted or not, so acceptance is learned for nothing.
    """

    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which may grow."""
        self._tokens = tokens
        # Where an n-gram last ended, by its hash.
        self._ends = np.zeros(SLOTS_PER_TOKEN * len(tokens) + SPARE_SLOTS, np.int32)
        self._num_read = len(tokens)
        self._source = 0  # the position of the token that is expected next
        self._length = 0  # of the match that ends there. 0: there is none
        self._left_at = 0  # where the source was when a long match last failed
        self._rates = list(PRIOR_RATES)
        self._trials = [float(PRIOR_TRIALS)] * len(PRIOR_RATES)

        ids, keys = np.array(tokens[:-1], np.int64), np.zeros(len(tokens) - 1, np.int64)
        for back in range(min(LONGEST_NGRAM, len(ids))):
            keys[back:] = _mix(keys[back:], ids[: len(ids) - back])
            self._ends[keys[back:] % len(self._ends)] = np.arange(back + 1, len(tokens))
        self._find_match(self._index())

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Yield the next tokens without end, each with the chance that all so far are right."""
        while self._num_read < len(self._tokens):
            self._read_token()
        source, length, chance = self._source, self._length, 1.0
        while length:
            chance *= self._rates[length.bit_length()]
            yield self._tokens[source], chance
            # A match that runs into the sequence's end is a loop.
            source = source + 1 if source + 1 < self._num_read else self._source
            length = min(length + 1, LONGEST_MATCH)

    def _read_token(self) -> None:
        is_right = self._tokens[self._source] == self._tokens[self._num_read]
        self._num_read += 1
        earlier_ends = self._index()
        if bits := self._length.bit_length():
            self._trials[bits] = MEMORY * self._trials[bits] + 1
            self._rates[bits] += (is_right - self._rates[bits]) / self._trials[bits]
        if self._length and is_right:
            self._source, self._length = self._source + 1, min(self._length + 1, LONGEST_MATCH)
            return
        if self._length > LONGEST_NGRAM:
            self._left_at = self._source
        self._find_match(earlier_ends)

    def _index(self) -> list[int]:
        """Enter the n-grams that end with the last token read. Return the ends they replace."""
        end, key, replaced = self._num_read, 0, []
        for token in reversed(self._tokens[max(end - LONGEST_NGRAM, 0) : end]):
            key = _mix(key, token)
            replaced.append(self._ends.item(slot := key % len(self._ends)))
            self._ends[slot] = end
        return replaced

    def _find_match(self, earlier_ends: list[int]) -> None:
        """Take the longest match. One that resumes the last copy counts as longer."""
        matches = [(self._match_length(end), end) for end in earlier_ends]
        for end in range(
            self._left_at + 1, self._left_at + 1 + EDIT_TOKENS if self._left_at else 0
        ):
            if length := self._match_length(end):
                matches.append((min(length + LONGEST_NGRAM - 1, LONGEST_MATCH), end))
        self._length, self._source = max(matches, key=lambda match: match[0])

    def _match_length(self, end: int) -> int:
        """Return how many tokens before an earlier position are the last ones read."""
        tokens, last, length = self._tokens, self._num_read, 0
        limit = min(end, LONGEST_MATCH) if end < last else 0
        while length < limit and tokens[end - 1 - length] == tokens[last - 1 - length]:
            length += 1
        return length


def _mix(key: Ids, token: Ids) -> Ids:
    """Return an n-gram's hash, from its first token and the hash of the rest."""
    mixed: Ids = (key + token + 1) * MULTIPLIER % PRIME
    return mixed

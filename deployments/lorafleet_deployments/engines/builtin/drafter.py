"""Speculation's policy: which guesses are worth their rows in a step, and fair to the others."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from lorafleet_deployments.engines.builtin.prompt_lookup import PromptLookup
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.engines.builtin.step_costs import StepCosts

LEAST_CHANCE = 0.14  # of a guess. In free prose, a match of one token goes on less often
CAUTION = 0.9  # a gain counts for this much, since errors would make a close call a loss
ALLOWANCE = 0.015  # the share of its pace that an answer may lose to drafts
MOST_SLACK = 8  # steps: an answer that is further ahead is not slowed for longer
PROBE_STEPS = 64  # one in so many drafts all that can be afforded, to learn what that costs now


class Verification(NamedTuple):
    """What came of one sequence's drafts in a step."""

    num_drafts: int = 0
    num_accepted: int = 0
    seconds: float = 0  # of masks and sampling


class _Guess(NamedTuple):
    sequence: Sequence
    token: int
    chance: float  # that it is accepted


class Drafter:
    """Drafts for the most tokens a second, but keeps each answer at its pace without drafts.

    An answer's slack is how many steps it is ahead of that pace, less its allowance. A step may be
    slowed only as far as every answer in it can afford.
    """

    def __init__(self, max_drafts: int, costs: StepCosts) -> None:
        self._max_drafts = max_drafts
        self._costs = costs
        self._lookups: dict[Sequence, PromptLookup] = {}
        self._slack: defaultdict[Sequence, float] = defaultdict(float)
        self._num_choices = 0
        self._last_sequences: set[Sequence] = set()  # of the last step that was settled
        self._last_rows, self._last_s = 0, 0.0

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        self._slack.pop(sequence, None)
        self._last_sequences.clear()

    def draft(self, sequences: list[Sequence], room: int) -> dict[Sequence, list[int]]:
        """Return at most `room` drafts, for a step in which only these sequences decode."""
        guesses = [guess for sequence in sequences for guess in self._guesses(sequence)]
        guesses = sorted(guesses, key=attrgetter("chance"), reverse=True)[:room]
        drafts: dict[Sequence, list[int]] = {}
        for guess in guesses[: self._num_worth_it(sequences, guesses) if guesses else 0]:
            drafts.setdefault(guess.sequence, []).append(guess.token)
        return drafts

    def settle(self, step: Mapping[Sequence, Verification], model_s: float) -> None:
        """Learn from a step in which only these sequences decoded, and update their slack."""
        rows = len(step) + sum(each.num_drafts for each in step.values())
        if step.keys() == self._last_sequences and rows != self._last_rows:
            self._costs.compare(rows, self._last_rows, model_s / self._last_s)
        slowdown = self._costs.slowdowns(len(step), rows)[-1] if rows > len(step) else 1
        verifying_s = sum(each.seconds for each in step.values())
        self._last_sequences = {sequence for sequence in step if not sequence.is_removed}
        self._last_rows, self._last_s = rows, model_s
        for sequence in self._last_sequences:
            _, num_accepted, own_s = step[sequence]  # which it would have spent in later steps
            gain = 1 + num_accepted - slowdown * (1 + (verifying_s - own_s) / model_s)
            self._slack[sequence] = min(self._slack[sequence] + gain + ALLOWANCE, MOST_SLACK)

    def _guesses(self, sequence: Sequence) -> Iterator[_Guess]:
        if sequence not in self._lookups:
            self._lookups[sequence] = PromptLookup(sequence.tokens)
        count = min(self._max_drafts, sequence.max_drafts)
        for token, chance in islice(self._lookups[sequence].guesses(), count):
            if chance < LEAST_CHANCE or token in sequence.request.stop_token_ids:
                return
            yield _Guess(sequence, token, chance)

    def _num_worth_it(self, sequences: list[Sequence], guesses: list[_Guess]) -> int:
        """Return how many of the guesses, which come likeliest first, make the best step."""
        rows = len(sequences)
        slowdowns = self._costs.slowdowns(rows, rows + len(guesses))
        affordable = {sequence: 1 + self._slack[sequence] for sequence in sequences}
        self._num_choices += 1
        is_probe = self._num_choices % PROBE_STEPS == 0
        best, best_rate, num_tokens = 0, float(rows), float(rows)
        for count, (sequence, _, chance) in enumerate(guesses, 1):
            num_tokens += (gain := CAUTION * chance)
            affordable[sequence] += gain
            rate = num_tokens / slowdowns[count]
            if (is_probe or rate > best_rate) and slowdowns[count] <= min(affordable.values()):
                best, best_rate = count, rate
        return best

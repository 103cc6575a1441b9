"""The drafter on simulated machines, whose steps' times are noisy and drift."""

import math
import random
from itertools import takewhile

import pytest

from lorafleet_deployments.engines.builtin.drafter import Drafter, Verification
from lorafleet_deployments.engines.builtin.step_costs import StepCosts
from tests.deployments.engines.builtin.test_scheduler import new_sequence

STEP_TOKENS, LENGTH = 288, 150
MACHINES = {  # the time of a step, by its rows
    "memory-bound": lambda rows: max(1, rows / 24),
    "mixed": lambda rows: 0.6 + 0.05 * rows + 0.35 * math.ceil(rows / 8),
    "arithmetic-bound": lambda rows: rows,
}


def edit(rng):
    """Return a prompt, and an answer that changes one in twenty of its tokens."""
    prompt = rng.choices(range(300), k=LENGTH)
    return prompt, [rng.randrange(300) if rng.random() < 0.05 else token for token in prompt]


def prose(rng):
    """Return a prompt and an answer in which many tokens recur, by chance alone."""
    weights = [1 / rank for rank in range(1, 301)]
    return rng.choices(range(300), weights, k=30), rng.choices(range(300), weights, k=LENGTH)


class Engine:
    def __init__(self, machine, seed=0):
        self.step_s, self._rng = MACHINES[machine], random.Random(seed)
        self._drafter = Drafter(16, StepCosts(STEP_TOKENS))

    def speedups(self, kinds, accept_s=0):
        """Run answers side by side, and return each one's pace over that without drafts."""
        answers = {}
        for prompt, answer in (kind(self._rng) for kind in kinds):
            answers[new_sequence(prompt, LENGTH)] = prompt + answer
        speedups, seconds, plain_s = {}, 0, dict.fromkeys(answers, 0)
        while running := [each for each in answers if each not in speedups]:
            drafts = self._drafter.draft(running, STEP_TOKENS - len(running))
            step = {each: self._verify(each, drafts, answers[each], accept_s) for each in running}
            model_s = self.step_s(len(running) + sum(map(len, drafts.values())))
            seconds += model_s + sum(each.seconds for each in step.values())
            load = (1.3 + math.sin(seconds / 40) / 3) * self._rng.lognormvariate(0, 0.1)
            self._drafter.settle(step, model_s * load)
            for each in running:
                plain_s[each] += (1 + step[each].num_accepted) * self.step_s(len(running))
                if len(each.tokens) == len(answers[each]):
                    speedups[each] = plain_s[each] / seconds
        return [speedups[each] for each in answers]

    def _verify(self, sequence, drafts, text, accept_s):
        rest, own = text[len(sequence.tokens) :], drafts.get(sequence, [])
        assert len(own) < min(len(rest), 17)
        count = len(list(takewhile(lambda at: own[at] == rest[at], range(len(own)))))
        sequence.tokens += rest[: count + 1]
        return Verification(len(own), count, count * accept_s)

    def mean_speedups(self, kinds, **options):
        runs = [self.speedups(kinds, **options) for _ in range(6)]
        return [sum(each) / len(runs) for each in zip(*runs, strict=True)]


@pytest.mark.parametrize(
    ("machine", "count", "least"),
    [("memory-bound", 1, 6), ("memory-bound", 4, 3), ("mixed", 1, 3)],
)
def test_edits_gain_where_rows_are_cheap(machine, count, least):
    slowest = [min(Engine(machine, seed).mean_speedups([edit] * count)) for seed in range(6)]
    assert sum(slowest) / len(slowest) > least


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    "kinds", [[prose], [prose] * 8, [edit], [edit, prose], [edit] * 7 + [prose]]
)
def test_no_answer_loses_more_than_its_allowance(machine, kinds):
    engine = Engine(machine)
    engine.mean_speedups(kinds)  # which teaches it the machine
    assert min(engine.mean_speedups(kinds)) > 0.97


def test_an_edit_gains_beside_a_story_where_rows_are_free():
    gain, _ = Engine("memory-bound").mean_speedups([edit, prose])
    assert gain > 2


def test_drafts_that_are_dear_to_check_hold_up_no_other_answer():
    _, pace = Engine("memory-bound").mean_speedups([edit, prose], accept_s=0.2)
    assert pace > 0.96


def test_it_finds_out_that_rows_have_become_cheap():
    engine = Engine("arithmetic-bound")
    engine.mean_speedups([edit])
    engine.step_s = MACHINES["memory-bound"]
    engine.mean_speedups([edit])
    assert engine.mean_speedups([edit])[0] > 5

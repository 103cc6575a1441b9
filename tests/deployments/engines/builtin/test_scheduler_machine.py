"""The scheduler and its pages, under any order of arrivals, steps and aborts."""

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from deployments.engines.builtin.pages import PageAllocator
from deployments.engines.builtin.scheduler import Scheduler
from deployments.engines.builtin.sequence import Sequence
from deployments.engines.contract import Request
from tests.stepping import PICKS, pick, repeatable

pytestmark = pytest.mark.slow

PAGE_SIZE, LONGEST = 4, 8  # of a prompt and of an answer, so any one sequence fits in four pages


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sequences, self.live = [], []  # oldest first
        self.cache = {}  # what the model has written, by page and offset

    @initialize(num_pages=st.integers(4, 8), step_tokens=st.integers(1, 12))
    def start(self, num_pages, step_tokens):
        self.num_pages, self.step_tokens = num_pages, step_tokens
        self.scheduler = Scheduler(PageAllocator(num_pages, PAGE_SIZE), step_tokens)

    @rule(prompt=st.integers(1, LONGEST), answer=st.integers(1, LONGEST))
    def admit(self, prompt, answer):
        sequence = Sequence(Request("id", "tenant", None, (1,) * prompt, answer))
        self.scheduler.add(sequence)
        self.sequences.append(sequence)
        self.live.append(sequence)

    @precondition(lambda self: self.sequences)
    @rule(which=PICKS)
    def abort(self, which):
        """It may be waiting, mid-prompt, decoding, preempted, or gone already."""
        self.remove(pick(self.sequences[::-1], which))

    @precondition(lambda self: self.live)
    @rule()
    def step(self):
        oldest, reached = self.live[0], self.live[0].num_cached
        chunks = self.scheduler.schedule()
        assert (chunks[0].sequence, chunks[0].start) == (oldest, reached)
        assert sum(chunk.end - chunk.start for chunk in chunks) <= self.step_tokens
        for chunk in chunks:
            assert chunk.start < chunk.end
            for position in range(chunk.start, chunk.end):
                self.cache[cell(chunk.sequence, position)] = (chunk.sequence, position)
        for chunk in chunks:
            sequence = chunk.sequence
            assert all(self.cache[cell(sequence, at)] == (sequence, at) for at in range(chunk.end))
            if chunk.is_last and sequence.append(1):
                self.remove(sequence)

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live = [each for each in self.live if each is not sequence]

    @invariant()
    def no_page_has_two_owners_or_none(self):
        pages = [page for sequence in self.sequences for page in sequence.pages]
        assert len(pages) == len(set(pages)) == self.scheduler.pages.num_used
        assert set(pages) <= set(range(self.num_pages))
        assert [each for each in self.sequences if each.pages] == self.scheduler.running

    @invariant()
    def first_come_is_first_served(self):
        assert [*self.scheduler.running, *self.scheduler.waiting] == self.live

    def teardown(self):
        if self.sequences:
            while self.live:
                self.step()
            self.no_page_has_two_owners_or_none()
            assert (self.scheduler.has_work, self.scheduler.pages.num_used) == (False, 0)


def cell(sequence, position):
    return sequence.pages[position // PAGE_SIZE], position % PAGE_SIZE


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = repeatable(examples=60, steps=40)

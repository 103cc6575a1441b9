"""The scheduler and its pages, under any order of arrivals, steps and aborts."""

from collections import Counter
from operator import attrgetter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lorafleet_deployments.engines.builtin.kv_cache import KVCacheManager
from lorafleet_deployments.engines.builtin.scheduler import Scheduler
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.test_scheduler import ACTIVATION, new_sequence
from tests.stepping import PICKS, pick, repeatable

pytestmark = pytest.mark.slow

PAGE_SIZE, LONGEST = 2, 8  # of a prompt and of an answer, so any one sequence fits in eight pages
NAN = 0  # a token that spoils all of its chunk
# Few, so that they often begin alike.
TEXTS = st.sampled_from(
    [
        (1, 1, 1, 1, 1, 1, 1, 1),
        (1, 1, 1, 1, NAN, 1, 1, 1),
        (1, 1, 1, 1, 1, ACTIVATION, 1, 1),
        (1, ACTIVATION, 1, 1, ACTIVATION, 1, ACTIVATION, 1),
    ]
)
OWNERS = st.sampled_from(
    [("a", None), ("b", None), ("c", None), ("a", "plain"), ("a", "activated")]
)


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sequences, self.live = [], []  # oldest first
        self.cache = {}  # what the model has written, by page and offset
        self.num_computed = 0

    @initialize(num_pages=st.integers(8, 14), step_tokens=st.integers(1, 16))
    def start(self, num_pages, step_tokens):
        self.num_pages, self.step_tokens = num_pages, step_tokens
        self.scheduler = Scheduler(KVCacheManager(num_pages, PAGE_SIZE), step_tokens)

    @rule(
        owner=OWNERS,
        prompts=st.lists(st.tuples(TEXTS, st.integers(1, LONGEST)), min_size=1, max_size=3),
        answer=st.integers(1, LONGEST),
        logprobs=st.sampled_from([None, None, 0]),
    )
    def admit(self, owner, prompts, answer, logprobs):
        for text, length in prompts:
            sequence = new_sequence(
                text[:length], answer, *owner, SamplingParams(prompt_logprobs=logprobs)
            )
            self.scheduler.add(sequence)
            self.sequences.append(sequence)
            self.live.append(sequence)

    @precondition(lambda self: self.sequences)
    @rule(which=PICKS)
    def abort(self, which):
        """It may be waiting, mid-prompt, decoding, preempted, or gone already."""
        self.remove(pick(self.sequences[::-1], which))

    @precondition(lambda self: self.live)
    @rule(token=st.sampled_from([1, 1, ACTIVATION]))
    def step(self, token):
        reached = {each: each.num_computed_tokens for each in self.live}
        decoding = self.scheduler.decoding()
        chunks = self.scheduler.schedule()
        assert chunks
        computing = [chunk.sequence for chunk in chunks]
        # One that is preempted may be admitted again at once, and then waits its turn to prefill.
        assert all(each in computing for each in decoding if each in self.scheduler.decoding())
        if len({each.request.tenant for each in self.live}) == 1 and self.live[0] in decoding:
            assert (chunks[0].sequence, chunks[0].start) == (self.live[0], reached[self.live[0]])
        num_tokens = sum(chunk.end - chunk.start for chunk in chunks)
        self.num_computed += num_tokens
        assert num_tokens <= self.step_tokens
        assert self.scheduler.num_computed_tokens == self.num_computed
        for chunk in reversed(chunks):  # so that none can lean on an older one's work in this step
            self.compute(chunk.sequence, chunk.start, chunk.end)
        for chunk in chunks:
            if not chunk.is_last and NAN not in chunk.sequence.tokens[: chunk.end]:
                self.scheduler.cache_full_pages(chunk)
        for chunk, sequence in ((chunk, chunk.sequence) for chunk in chunks if chunk.is_last):
            if NAN in sequence.tokens:
                self.remove(sequence)
                continue
            assert len(sequence.prompt_logprobs) in (0, len(sequence.request.prompt))
            sequence.prompt_logprobs = []
            finish_reason = sequence.append_token(token)
            self.scheduler.cache_full_pages(chunk)
            if finish_reason:
                self.remove(sequence)

    def compute(self, sequence, start, end):
        assert start < end
        is_spoilt = NAN in sequence.tokens[:end]
        for position in range(start, end):
            page, _ = place = cell(sequence, position)
            assert self.scheduler.kv_cache.ref_counts[page] == 1
            self.cache[place] = NAN if is_spoilt else meaning(sequence, position)
        if not is_spoilt:
            assert all(self.cache[cell(sequence, at)] == meaning(sequence, at) for at in range(end))
        if sequence.prompt_logprobs:
            assert all(at >= start for at in sequence.pending_logprob_positions(end))
            sequence.prompt_logprobs += sequence.pending_logprob_positions(end)

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live = [each for each in self.live if each is not sequence]

    @invariant()
    def each_page_counts_its_references(self):
        held = Counter(page for sequence in self.sequences for page in sequence.pages)
        assert held == self.scheduler.kv_cache.ref_counts
        assert len(held) == self.scheduler.kv_cache.num_used
        assert set(held) <= set(range(self.num_pages))
        assert {each for each in self.sequences if each.pages} == set(self.scheduler.running)

    @invariant()
    def only_what_is_computed_is_cached(self):
        assert all(
            each.num_cached_pages * PAGE_SIZE <= each.num_computed_tokens for each in self.live
        )

    @invariant()
    def within_a_tenant_first_come_is_first_served(self):
        everyone = [*self.scheduler.running, *self.scheduler.waiting]
        by_tenant = attrgetter("request.tenant")
        assert sorted(everyone, key=by_tenant) == sorted(self.live, key=by_tenant)

    def teardown(self):
        if self.sequences:
            for _ in range(4 * LONGEST * len(self.sequences) ** 2):
                if not self.live:
                    break
                self.step(1)
                self.each_page_counts_its_references()
                self.only_what_is_computed_is_cached()
            assert (self.scheduler.has_work, self.scheduler.kv_cache.num_used) == (False, 0)
            pages = []
            assert self.scheduler.kv_cache.allocate(pages, self.num_pages * PAGE_SIZE)
            assert sorted(pages) == list(range(self.num_pages))


def cell(sequence, position):
    return sequence.pages[position // PAGE_SIZE], position % PAGE_SIZE


def meaning(sequence, position):
    """All that a position's keys and values depend on, and whose they are."""
    history = [(sequence.tokens[at], sequence.adapter_at(at)) for at in range(position + 1)]
    return sequence.request.tenant, sequence.request.digest, history


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = repeatable(examples=60, steps=40)

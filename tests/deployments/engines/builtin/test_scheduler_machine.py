"""The scheduler and its pages, under any order of arrivals, steps, drafts and aborts."""

from collections import Counter
from itertools import chain
from operator import attrgetter

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lorafleet_deployments.engines.builtin.cache_layout import CacheSpec
from lorafleet_deployments.engines.builtin.kv_cache import NO_BLOCK
from lorafleet_deployments.protocol import SamplingParams
from lorafleet_store.fleet.load import Group
from tests.deployments.engines.builtin.test_scheduler import ACTIVATION, new_scheduler, new_sequence
from tests.stepping import PICKS, pick, repeatable

pytestmark = pytest.mark.slow

PAGE_SIZE, LONGEST = 2, 8  # of a prompt and of an answer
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
WINDOWS = st.sampled_from([(None,), (None,), (None, 3), (2, 5), ()])
DRAFTS = st.lists(st.sampled_from([1, 1, 1, ACTIVATION, NAN]), max_size=5)


class GivenDrafts:
    """Drafts the same tokens for every sequence, as far as they fit."""

    tokens = ()

    def draft(self, sequences, room):
        count = room // len(sequences)
        return {each: list(self.tokens[: min(count, each.max_drafts)]) for each in sequences}

    def forget(self, sequence):
        pass


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.sequences, self.live = [], []  # oldest first
        self.cache = {}  # what the model has written, by page and offset
        self.num_computed = 0
        self.drafter = GivenDrafts()

    @initialize(
        spare=st.integers(0, 6),
        step_tokens=st.integers(1, 16),
        windows=WINDOWS,
        state=st.sampled_from([0, 0, 1, 2]),
    )
    def start(self, spare, step_tokens, windows, state):
        spec = {
            "windows": windows,
            "state_blocks": state or int(not windows),
            "page_size": PAGE_SIZE,
        }
        # Enough for any one sequence.
        self.num_pages = CacheSpec(step_tokens, **spec).blocks_for(2 * LONGEST) + spare
        self.step_tokens, self.windows = step_tokens, windows
        self.scheduler = new_scheduler(
            self.num_pages, step_tokens, drafter=self.drafter, copy=self.copy_block, **spec
        )
        self.pool = self.scheduler.kv_cache.pool

    def copy_block(self, source, target):
        assert self.pool.ref_counts[target] == 1
        self.cache |= {(target, at): self.cache.get((source, at)) for at in range(PAGE_SIZE)}

    @rule(
        owner=OWNERS,
        prompts=st.lists(st.tuples(TEXTS, st.integers(1, LONGEST)), min_size=1, max_size=3),
        answer=st.integers(1, LONGEST),
        logprobs=st.sampled_from([None, None, 0]),
        is_background=st.sampled_from([False, False, True]),
        n=st.sampled_from([1, 1, 2]),
    )
    def admit(self, owner, prompts, answer, logprobs, is_background, n):
        for text, length in prompts * n:
            sampling = SamplingParams(prompt_logprobs=logprobs)
            group = Group("g", n, length) if n > 1 else None
            sequence = new_sequence(
                text[:length], answer, *owner, sampling, is_background=is_background, group=group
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
    @rule(token=st.sampled_from([1, 1, ACTIVATION]), drafts=DRAFTS)
    def step(self, token, drafts):
        self.drafter.tokens = drafts
        reached = {each: each.num_computed_tokens for each in self.live}
        decoding = self.scheduler.decoding()
        interactive = [each for each in self.live if not each.share.is_background]
        in_background = self.scheduler.decoding(is_background=True)
        chunks = self.scheduler.schedule()
        assert chunks
        computing = [chunk.sequence for chunk in chunks]
        # One that is preempted may be admitted again at once, and then waits its turn to prefill.
        assert all(each in computing for each in decoding if each in self.scheduler.decoding())
        if len({each.request.tenant for each in interactive}) == 1 and interactive[0] in decoding:
            oldest = interactive[0]
            assert (chunks[0].sequence, chunks[0].start) == (oldest, reached[oldest])
        if interactive and any(each.share.is_background for each in computing):
            assert set(interactive) == set(decoding) <= set(computing)
        num_tokens = sum(chunk.end - chunk.start + len(chunk.drafts) for chunk in chunks)
        if any(chunk.drafts for chunk in chunks):
            assert set(computing) <= set(decoding if interactive else in_background)
            assert not self.scheduler.waiting.keys() & (interactive or self.live)
            assert not any(chunk.states for chunk in chunks)
        self.num_computed += num_tokens
        assert num_tokens <= self.step_tokens
        assert self.scheduler.num_computed_tokens == self.num_computed
        for chunk in reversed(chunks):  # so that none can lean on an older one's work in this step
            length = len(chunk.sequence.tokens)
            chunk.sequence.tokens += chunk.drafts  # as the model sees it
            self.compute(chunk.sequence, chunk.start, chunk.end + len(chunk.drafts))
            del chunk.sequence.tokens[length:]
            self.compute_state(chunk)
        for chunk in [chunk for chunk in chunks if NAN in chunk.drafts]:
            self.scheduler.retry_without_drafts(chunk)
            chunks.remove(chunk)
        while chunks:
            self.finish(chunks, token)
            chunks = list(filter(None, map(self.scheduler.accept_draft, chunks)))

    def finish(self, chunks, token):
        for chunk in chunks:
            self.scheduler.finish_chunk(chunk, NAN not in chunk.sequence.tokens[: chunk.end])
        for sequence in (chunk.sequence for chunk in chunks if chunk.is_last):
            if NAN in sequence.tokens:
                self.remove(sequence)
                continue
            assert len(sequence.prompt_logprobs) in (0, len(sequence.request.prompt))
            sequence.prompt_logprobs = []
            finish_reason = sequence.append_token(token)
            if finish_reason:
                self.remove(sequence)

    def compute(self, sequence, start, end):
        assert start < end
        is_spoilt = NAN in sequence.tokens[:end]
        for table, window in enumerate(self.windows):
            for position in range(start, end):
                page, _ = place = cell(sequence, table, position)
                assert self.pool.ref_counts[page] == 1
                self.cache[place] = NAN if is_spoilt else (table, meaning(sequence, position))
            for at in range(max(start + 1 - window, 0) if window else 0, 0 if is_spoilt else end):
                assert self.cache[cell(sequence, table, at)] == (table, meaning(sequence, at))
        if sequence.prompt_logprobs:
            assert all(at >= start for at in sequence.pending_logprob_positions(end))
            sequence.prompt_logprobs += sequence.pending_logprob_positions(end)

    def compute_state(self, chunk):
        def state(done, part):
            end = chunk.start + done
            return (
                NAN
                if NAN in chunk.sequence.tokens[:end]
                else (part, meaning(chunk.sequence, end - 1))
            )

        for done, blocks in chunk.states:
            for part, block in enumerate(blocks):
                if done:
                    assert self.pool.ref_counts[block] == 1
                    self.cache |= {(block, at): state(done, ~part) for at in range(PAGE_SIZE)}
                elif chunk.start:
                    assert {
                        self.cache[block, at] == state(0, ~part) for at in range(PAGE_SIZE)
                    } == {True}

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live = [each for each in self.live if each is not sequence]

    @invariant()
    def each_page_counts_its_references(self):
        held = Counter(block for sequence in self.sequences for block in blocks_of(sequence))
        assert held == self.pool.ref_counts
        assert len(held) == self.pool.num_used
        assert set(held) <= set(range(self.num_pages))
        assert {each for each in self.sequences if blocks_of(each)} == set(self.scheduler.running)

    @invariant()
    def only_what_is_computed_is_cached(self):
        assert all(
            each.cache.num_cached_pages * PAGE_SIZE <= each.num_computed_tokens
            for each in self.live
        )

    @invariant()
    def within_a_tenant_first_come_is_first_served(self):
        everyone = [*self.scheduler.running, *self.scheduler.waiting]
        by_tenant = attrgetter("share.account")
        assert sorted(everyone, key=by_tenant) == sorted(self.live, key=by_tenant)

    def teardown(self):
        if self.sequences:
            for _ in range(4 * LONGEST * len(self.sequences) ** 2):
                if not self.live:
                    break
                self.step(1, [1, 1, ACTIVATION])
                self.each_page_counts_its_references()
                self.only_what_is_computed_is_cached()
            assert (self.scheduler.has_work, self.pool.num_used) == (False, 0)
            assert {self.pool.take() for _ in range(self.num_pages)} == set(range(self.num_pages))


def blocks_of(sequence):
    cache = sequence.cache
    return [
        each
        for each in chain(*cache.pages, cache.state, *cache.snapshots.values())
        if each != NO_BLOCK
    ]


def cell(sequence, table, position):
    return sequence.cache.pages[table][position // PAGE_SIZE], position % PAGE_SIZE


def meaning(sequence, position):
    """All that a position's keys and values depend on, and whose they are."""
    history = [(sequence.tokens[at], sequence.adapter_at(at)) for at in range(position + 1)]
    return sequence.request.tenant, sequence.request.digest, history


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = repeatable(examples=100, steps=40)

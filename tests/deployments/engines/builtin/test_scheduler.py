import itertools
from collections import Counter
from types import SimpleNamespace

import pytest

from lorafleet_deployments.engines.builtin.cache_layout import CacheSpec
from lorafleet_deployments.engines.builtin.kv_cache import KVCacheManager
from lorafleet_deployments.engines.builtin.scheduler import Scheduler
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.fairness.batch import BACKGROUND_STEP_TOKENS
from lorafleet_deployments.fairness.policy import MIN_RUN_TOKENS
from lorafleet_deployments.protocol import EngineRequest, SamplingParams

PAGE_SIZE, ACTIVATION, ANSWER = 4, 2, 1
ADAPTERS = {
    None: None,
    "plain": SimpleNamespace(activation_tokens=()),
    "activated": SimpleNamespace(activation_tokens=(ACTIVATION,), before_activation="dormant"),
}
PLAIN = SamplingParams()
_unused_tokens = itertools.count(100)


def new_sequence(prompt, max_tokens, tenant="tenant", digest=None, sampling=PLAIN, **fields):
    request = EngineRequest("id", tenant, digest, tuple(prompt), max_tokens, sampling, **fields)
    return Sequence(request, 1000, ADAPTERS[digest])


def new_scheduler(num_blocks, step_tokens, page_size=PAGE_SIZE, drafter=None, copy=None, **spec):
    spec = CacheSpec(step_tokens, page_size=page_size, **spec)
    return Scheduler(KVCacheManager(num_blocks, spec, copy), drafter)


def new_text(length):
    return list(itertools.islice(_unused_tokens, length))


def add(scheduler, prompt, max_tokens=100, **fields):
    sequence = new_sequence(prompt, max_tokens, **fields)
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        finish_reason = chunk.is_last and chunk.sequence.append_token(ANSWER)
        scheduler.finish_chunk(chunk)
        if finish_reason:
            scheduler.remove(chunk.sequence)
    return [(chunk.sequence, chunk.start, chunk.end) for chunk in chunks]


def num_cache_hits(scheduler, prompt, max_tokens=1, **fields):
    """Answer a request to its end."""
    before = scheduler.num_cached_tokens
    add(scheduler, prompt, max_tokens, **fields)
    while scheduler.has_work:
        step(scheduler)
    return scheduler.num_cached_tokens - before


def test_pages_are_given_all_together_or_not_at_all():
    scheduler = new_scheduler(3, 20)
    kv_cache, sequence = scheduler.kv_cache, add(scheduler, new_text(5))
    scheduler.schedule()
    sequence.tokens += new_text(8)
    assert not kv_cache.extend(sequence)
    assert (list(sequence.cache.pages[0]), kv_cache.pool.num_used) == ([0, 1], 2)
    sequence.tokens.pop()
    assert kv_cache.extend(sequence)
    assert list(sequence.cache.pages[0]) == [0, 1, 2]


def test_the_pages_freed_last_are_reused_first():
    scheduler = new_scheduler(10, 20)
    earlier = [add(scheduler, new_text(8)) for _ in range(2)]
    scheduler.schedule()
    for sequence in earlier:
        scheduler.remove(sequence)
    third = add(scheduler, new_text(20))
    scheduler.schedule()
    assert list(third.cache.pages[0]) == [2, 3, 0, 1, 4]


def test_a_long_prompt_is_read_in_chunks_while_others_keep_decoding():
    scheduler = new_scheduler(100, step_tokens=8)
    short, long, late = (add(scheduler, new_text(length)) for length in (2, 15, 3))
    assert step(scheduler) == [(short, 0, 2), (long, 0, 6)]
    assert step(scheduler) == [(short, 2, 3), (long, 6, 13)]
    assert step(scheduler) == [(short, 3, 4), (long, 13, 15), (late, 0, 3)]


def test_the_youngest_is_preempted_and_later_recomputed_ahead_of_newcomers():
    scheduler = new_scheduler(2, step_tokens=8)
    old = add(scheduler, new_text(4), max_tokens=2)
    young, newcomer = add(scheduler, new_text(4)), add(scheduler, new_text(1))
    assert step(scheduler) == [(old, 0, 4), (young, 0, 4)]
    assert step(scheduler) == [(old, 4, 5)]
    assert step(scheduler) == [(young, 0, 5)]
    assert (list(scheduler.waiting), scheduler.num_preemptions) == ([newcomer], 1)


def test_a_preempted_sequence_finds_the_pages_that_nobody_needed():
    scheduler = new_scheduler(4, step_tokens=16)
    old, young = add(scheduler, new_text(4), max_tokens=2), add(scheduler, new_text(12))
    assert step(scheduler) == [(old, 0, 4), (young, 0, 12)]
    assert step(scheduler) == [(old, 4, 5)]
    assert step(scheduler) == [(young, 8, 13)]


def test_those_that_arrive_together_wait_for_the_first_and_share_its_pages():
    scheduler, prompt = new_scheduler(100, step_tokens=50), new_text(12)
    first, second, third = (add(scheduler, prompt) for _ in range(3))
    assert step(scheduler) == [(first, 0, 12)]
    assert step(scheduler) == [(first, 12, 13), (second, 8, 12), (third, 8, 12)]
    assert first.cache.pages[0][:3] == second.cache.pages[0] == third.cache.pages[0]  # twins merged
    assert scheduler.kv_cache.pool.num_used == 4


def test_their_wait_holds_up_no_other_tenant():
    scheduler, prompt = new_scheduler(100, 50), new_text(12)
    first, _, other = (add(scheduler, prompt, tenant=tenant) for tenant in "aab")
    assert step(scheduler) == [(first, 0, 12), (other, 0, 12)]


def test_a_short_prompt_is_read_before_another_tenants_long_ones():
    scheduler = new_scheduler(1000, step_tokens=20)
    long, *_ = [add(scheduler, new_text(100)) for _ in range(30)]
    step(scheduler)
    short = add(scheduler, new_text(3), tenant="quiet")
    assert step(scheduler) == [(short, 0, 3), (long, 20, 37)]


def test_long_prompts_are_read_in_proportion_to_their_tenants_weights():
    scheduler, read = new_scheduler(1000, step_tokens=20), Counter()
    for _ in range(30):
        add(scheduler, new_text(50), 1, tenant="light")
        add(scheduler, new_text(70), 1, tenant="heavy", weight=3)
    for _ in range(100):
        for sequence, start, end in step(scheduler):
            read[sequence.request.tenant] += end - start
    assert read.total() == 2000
    assert abs(read["heavy"] - 1500) <= 20


def test_a_newcomer_to_a_full_cache_gets_the_pages_of_the_leaders_youngest():
    scheduler = new_scheduler(12, step_tokens=50)
    *older, youngest = [add(scheduler, new_text(13)) for _ in range(3)]
    step(scheduler)
    quiet = add(scheduler, new_text(3), tenant="quiet")
    assert [sequence for sequence, _, _ in step(scheduler)] == [*older, quiet]
    assert list(scheduler.waiting) == [youngest]


def test_when_pages_run_out_the_tenant_over_its_share_is_preempted():
    scheduler = new_scheduler(20, step_tokens=50)
    for _ in range(4):
        add(scheduler, new_text(10), max_tokens=60)
    step(scheduler)
    quiet = add(scheduler, new_text(3), max_tokens=20, tenant="quiet")
    assert all(quiet in [sequence for sequence, _, _ in step(scheduler)] for _ in range(20))
    assert scheduler.num_preemptions >= 2


def test_answers_that_share_a_prompt_are_not_preempted_for_pages_that_they_would_not_free():
    scheduler, prompt = new_scheduler(20, step_tokens=99), new_text(41)
    for _ in range(4):
        add(scheduler, prompt)
    step(scheduler), step(scheduler)
    add(scheduler, new_text(48), tenant="other")
    step(scheduler)
    assert (len(scheduler.running), scheduler.num_preemptions) == (4, 0)


def test_a_prompt_that_fills_the_cache_neither_starves_nor_holds_up_short_ones_for_long():
    scheduler = new_scheduler(100, step_tokens=100)
    arrivals, waits, huge = {}, [], None
    for now in range(400):
        if now == 10:
            huge = add(scheduler, new_text(340), max_tokens=60, tenant="huge")
        if now % 2:
            arrivals[add(scheduler, new_text(20), max_tokens=6, tenant=f"quiet{now}")] = now
        for sequence, _, _ in step(scheduler):
            if sequence in arrivals:
                waits.append(now - arrivals.pop(sequence))
    assert len(huge.tokens) == 400
    assert len(waits) > 190
    assert max(waits) <= 2 * MIN_RUN_TOKENS


def test_a_prompt_that_needs_the_whole_cache_waits_only_for_those_before_it():
    scheduler = new_scheduler(100, step_tokens=400)
    add(scheduler, new_text(20), max_tokens=50, tenant="earlier")
    step(scheduler)
    huge = add(scheduler, new_text(398), max_tokens=1, tenant="huge")
    for now in range(49):
        if now % 2:
            short = add(scheduler, new_text(3), max_tokens=4, tenant=f"quiet{now}")
            assert (short, 0, 3) in step(scheduler)
        else:
            step(scheduler)
    assert step(scheduler) == [(huge, 0, 398)]


def test_a_long_prompt_that_waits_keeps_no_free_pages_from_shorter_ones():
    scheduler = new_scheduler(100, step_tokens=400)
    add(scheduler, new_text(50), tenant="earlier")
    step(scheduler)
    add(scheduler, new_text(360), tenant="huge")
    step(scheduler)
    shorter = add(scheduler, new_text(150), tenant="quiet")
    assert (shorter, 0, 150) in step(scheduler)


def test_a_prompt_that_fills_the_cache_gives_way_half_read_and_loses_nothing():
    scheduler = new_scheduler(100, step_tokens=20)
    huge = add(scheduler, new_text(396), tenant="huge")
    for _ in range(4):
        step(scheduler)
    quiet = add(scheduler, new_text(10), max_tokens=1, tenant="quiet")
    assert step(scheduler) == [(quiet, 0, 10)]
    assert step(scheduler) == [(huge, 80, 100)]


def test_a_trickle_of_prompts_leaves_no_debt_for_a_newcomer_to_collect():
    scheduler = new_scheduler(1000, step_tokens=20)
    add(scheduler, new_text(1800), max_tokens=1, tenant="first")
    for now in range(110):
        add(scheduler, new_text(2), max_tokens=1, tenant="trickle")
        if now == 105:
            add(scheduler, new_text(1800), tenant="flood")
        step(scheduler)
    short = add(scheduler, new_text(3), tenant="first")
    assert (short, 0, 3) in step(scheduler)


def test_a_short_prompt_goes_past_a_long_one_that_waits_for_pages():
    scheduler = new_scheduler(100, step_tokens=400)
    for tenant in "abc":
        add(scheduler, new_text(150), tenant=tenant)
    step(scheduler)
    short = add(scheduler, new_text(3), tenant="quiet")
    assert (short, 0, 3) in step(scheduler)
    assert (len(scheduler.waiting), scheduler.num_preemptions) == (1, 0)


def test_a_page_is_found_only_after_the_same_history():
    scheduler = new_scheduler(100, step_tokens=50)
    one, two, three = new_text(4), new_text(4), new_text(4)
    assert num_cache_hits(scheduler, [*one, *two, 9]) == 0
    assert num_cache_hits(scheduler, [*three, *two, 9]) == 0
    assert num_cache_hits(scheduler, [*one, *three, *two, 9]) == 4
    assert num_cache_hits(scheduler, [*one, *two, 8]) == 8


def test_an_answers_pages_are_found_up_to_its_last_token_which_was_never_computed():
    scheduler, prompt = new_scheduler(100, step_tokens=50), new_text(3)
    num_cache_hits(scheduler, prompt, max_tokens=9)
    assert num_cache_hits(scheduler, prompt + [ANSWER] * 20) == 8


def test_the_least_recently_used_prompt_gives_up_its_room_from_its_end():
    scheduler = new_scheduler(5, step_tokens=50)
    kept, trimmed = new_text(9), new_text(9)
    assert [num_cache_hits(scheduler, each) for each in (kept, trimmed, kept)] == [0, 0, 8]
    num_cache_hits(scheduler, new_text(5))
    assert [num_cache_hits(scheduler, each) for each in (kept, trimmed)] == [8, 4]


def test_pages_before_an_activation_are_shared_wherever_it_comes():
    scheduler, text = new_scheduler(100, step_tokens=50), new_text(12)
    first_turn = [*text[:5], ACTIVATION, *text[5:]]
    turns = [first_turn, [*first_turn, 9], [*first_turn, ACTIVATION], [*first_turn, 9, ACTIVATION]]
    assert [num_cache_hits(scheduler, turn, digest="activated") for turn in turns] == [0, 12, 4, 12]


def test_a_window_holds_only_the_pages_that_it_sees():
    scheduler = new_scheduler(8, step_tokens=8, windows=(6,))  # a quarter of the sequence
    sequence, held = add(scheduler, new_text(100), max_tokens=28), []
    while scheduler.has_work:
        step(scheduler)
        held.append(scheduler.kv_cache.pool.num_used)
    assert (len(sequence.tokens), scheduler.num_preemptions, max(held)) == (128, 0, 2)


def test_a_prefix_is_found_only_as_far_as_its_windows_pages_have_lasted():
    scheduler, prompt = new_scheduler(100, step_tokens=50, windows=(None, 6)), new_text(40)
    num_cache_hits(scheduler, prompt)
    assert num_cache_hits(scheduler, [*prompt[:21], 9]) == 20
    hashes = new_sequence(prompt, 1).page_hashes(PAGE_SIZE)
    scheduler.kv_cache.pool.forget((hashes[3], 1))
    assert num_cache_hits(scheduler, [*prompt[:21], 8]) == 12


@pytest.mark.parametrize("windows", [(None,), ()])
def test_a_state_is_found_near_a_prompts_end_and_at_an_answers(windows):
    scheduler, prompt = new_scheduler(100, 10, windows=windows, state_blocks=2), new_text(42)
    num_cache_hits(scheduler, prompt, max_tokens=30)
    # Of the snapshots that were taken on the way, only the last is left.
    assert scheduler.kv_cache.pool.num_idle == 17 * len(windows) + 2 * 2
    assert num_cache_hits(scheduler, [*prompt, *[ANSWER] * 30, *new_text(5)]) == 68
    assert num_cache_hits(scheduler, [*prompt[:-4], *new_text(20)]) == 32


def test_a_state_is_kept_where_prompts_part():
    scheduler, system = new_scheduler(100, step_tokens=50, state_blocks=2), new_text(13)
    assert [num_cache_hits(scheduler, system + new_text(20)) for _ in range(3)] == [0, 0, 12]


def start_a_job(scheduler, num_rows, prompt_tokens=4, **fields):
    job = [
        add(scheduler, new_text(prompt_tokens), is_background=True, **fields)
        for _ in range(num_rows)
    ]
    step(scheduler)
    return job


def test_background_work_fills_idle_steps_and_stays_out_of_a_prompts():
    scheduler = new_scheduler(2000, step_tokens=288)
    job = start_a_job(scheduler, 60, prompt_tokens=8)
    assert scheduler.num_computed_tokens == 288
    chat = add(scheduler, new_text(20), max_tokens=2)
    assert step(scheduler) == [(chat, 0, 20)]
    assert [each for each, _, _ in step(scheduler)] == [chat, *job[:8]]
    assert [each for each, _, _ in step(scheduler)] == job


def test_a_large_step_of_background_work_alone_is_kept_short():
    scheduler = new_scheduler(2000, step_tokens=2048)
    start_a_job(scheduler, 4, prompt_tokens=1000)
    assert scheduler.num_computed_tokens == BACKGROUND_STEP_TOKENS


@pytest.mark.parametrize("num_chats", [1, 8, 9, 40])
def test_background_work_adds_little_to_answers_that_never_end_and_still_ends(num_chats):
    scheduler = new_scheduler(9000, step_tokens=288)
    for _ in range(num_chats):
        add(scheduler, new_text(2), max_tokens=1000)
    job = start_a_job(scheduler, 6, max_tokens=3)
    for _ in range(40):
        num_rows = sum(end - start for _, start, end in step(scheduler))
        assert num_chats <= num_rows <= max(9, num_chats * 9 / 8)
    assert all(each.is_removed for each in job)


def test_a_tenants_own_background_work_gives_up_pages_and_takes_none_back():
    scheduler = new_scheduler(20, step_tokens=288)
    job = start_a_job(scheduler, 5, prompt_tokens=14, max_tokens=20)
    chat = add(scheduler, new_text(30), max_tokens=48)
    for _ in range(48):
        assert step(scheduler)[0][0] is chat
    while scheduler.has_work:
        step(scheduler)
    assert [len(each.tokens) for each in [chat, *job]] == [78] + [34] * 5


def test_a_request_does_not_wait_for_a_prefix_that_background_work_is_computing():
    scheduler, prompt = new_scheduler(100, step_tokens=8), new_text(40)
    add(scheduler, prompt, is_background=True)
    step(scheduler)
    chat = add(scheduler, prompt)
    assert step(scheduler) == [(chat, 8, 16)]


def test_a_job_does_not_flush_chats_from_the_prefix_cache():
    scheduler, chat, shared = new_scheduler(20, step_tokens=20), new_text(17), new_text(8)
    num_cache_hits(scheduler, chat)
    hits = [num_cache_hits(scheduler, shared + new_text(9), is_background=True) for _ in range(30)]
    assert hits[1:] == [8] * 29
    assert num_cache_hits(scheduler, chat) == 16

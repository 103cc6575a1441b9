from deployments.engines.builtin.pages import PageAllocator
from deployments.engines.builtin.scheduler import Scheduler
from deployments.engines.builtin.sequence import Sequence
from deployments.engines.contract import Request

PAGE_SIZE = 4


def add(scheduler, prompt_length, max_tokens=100):
    sequence = Sequence(Request("id", "tenant", None, (1,) * prompt_length, max_tokens))
    scheduler.add(sequence)
    return sequence


def step(scheduler):
    chunks = scheduler.schedule()
    for chunk in chunks:
        if chunk.is_last and chunk.sequence.append(1):
            scheduler.remove(chunk.sequence)
    return [(chunk.sequence, chunk.start, chunk.end) for chunk in chunks]


def test_pages_are_given_all_together_or_not_at_all():
    allocator, pages = PageAllocator(3, PAGE_SIZE), []
    assert allocator.grow(pages, 5)
    assert not allocator.grow(pages, 13)
    assert (pages, allocator.num_used) == ([0, 1], 2)
    assert allocator.grow(pages, 12)
    assert pages == [0, 1, 2]


def test_the_pages_freed_last_are_reused_first():
    allocator, first, second, third = PageAllocator(10, PAGE_SIZE), [], [], []
    allocator.grow(first, 8)
    allocator.grow(second, 8)
    allocator.release(first)
    allocator.release(second)
    allocator.grow(third, 20)
    assert third == [2, 3, 0, 1, 4]


def test_a_long_prompt_is_read_in_chunks_while_others_keep_decoding():
    scheduler = Scheduler(PageAllocator(100, PAGE_SIZE), step_tokens=8)
    short, long, late = add(scheduler, 2), add(scheduler, 15), add(scheduler, 3)
    assert step(scheduler) == [(short, 0, 2), (long, 0, 6)]
    assert step(scheduler) == [(short, 2, 3), (long, 6, 13)]
    assert step(scheduler) == [(short, 3, 4), (long, 13, 15), (late, 0, 3)]


def test_the_youngest_is_preempted_and_later_recomputed_ahead_of_newcomers():
    scheduler = Scheduler(PageAllocator(2, PAGE_SIZE), step_tokens=8)
    old, young, newcomer = add(scheduler, 4, max_tokens=2), add(scheduler, 4), add(scheduler, 1)
    assert step(scheduler) == [(old, 0, 4), (young, 0, 4)]
    assert step(scheduler) == [(old, 4, 5)]
    assert step(scheduler) == [(young, 0, 5)]
    assert (list(scheduler.waiting), scheduler.num_preemptions) == ([newcomer], 1)

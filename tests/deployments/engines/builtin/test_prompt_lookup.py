import random
from itertools import islice

import pytest

from lorafleet_deployments.engines.builtin.prompt_lookup import PromptLookup


def guessed(lookup, count):
    return [token for token, _ in islice(lookup.guesses(), count)]


def answered(prompt, answer):
    lookup = PromptLookup(tokens := list(prompt))
    tokens += answer
    return lookup


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1], []),
        ([1, 2, 3], []),
        ([1, 1], [1, 1, 1, 1]),
        ([1, 2, 3, 1], [2, 3, 1, 2]),
        ([1, 2, 3, 9, 2, 4, 8, 1, 2], [3, 9, 2, 4]),  # the longer match
        ([1, 2, 9, 1, 3, 8, 1], [3, 8, 1, 3]),  # the later one
    ],
)
def test_it_guesses_what_followed_the_last_tokens(text, expected):
    assert guessed(PromptLookup(text), 4) == expected


@pytest.mark.parametrize("seed", range(20))
def test_it_finds_a_passage_in_the_prompt_or_the_answer(seed):
    rng = random.Random(seed)
    text = rng.sample(range(200_000), 300)
    start, cut = rng.randrange(280), rng.randrange(1, 300)
    lookup = answered(text[:cut], text[cut:] + text[start : start + rng.randint(2, 6)])
    last = text.index(guessed(lookup, 1)[0])
    assert start + 2 <= last <= start + 6
    assert guessed(lookup, 10) == text[last : last + 10]


def test_after_an_edit_it_resumes_where_the_copy_stopped():
    text = [*range(10, 20), 1, 2, 3, 4, 5, 6, 2, 7]
    assert guessed(answered(text, [*range(10, 20), 99, 2]), 3) == [3, 4, 5]


def test_chances_fall_along_a_draft_and_follow_the_answers_record():
    text = list(range(100, 400))
    copying = [token for start in range(0, 290, 10) for token in text[start:][:10]]
    scattered = [token for start in range(290, 0, -10) for token in text[start:][:2]]
    sure, unsure = (
        [chance for _, chance in islice(answered(text, answer).guesses(), 8)]
        for answer in (copying, scattered)
    )
    assert sure == sorted(sure, reverse=True)
    assert sure[0] > 0.95
    assert unsure[0] < 0.1


class CountedList(list):
    num_read = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.num_read += len(found) if isinstance(index, slice) else 1
        return found


@pytest.mark.parametrize("alphabet", [1, 2, 50_000])
def test_a_token_takes_little_work_however_long_and_repetitive_the_text(alphabet):
    rng = random.Random(0)
    tokens = CountedList(rng.choices(range(alphabet), k=100_000))
    lookup = PromptLookup(tokens)
    for _ in range(500):
        tokens.append(rng.randrange(alphabet + 1))
        tokens.num_read = 0
        guessed(lookup, 16)
        assert tokens.num_read < 500

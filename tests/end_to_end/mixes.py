"""PEFT's own exact sum, as the oracle of a mix."""

import pytest

from tests import models

PROMPT = models.random_prompt(5, 20)
OPTIONS = {"max_tokens": 6, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def listed(**scales):
    return [{"name": name, "scale": scale} for name, scale in scales.items()]


def matches(answer, expected):
    logprobs = [token.logprob for token in answer.logprobs]
    return answer.token_ids == expected.token_ids and logprobs == pytest.approx(
        expected.logprobs, abs=1e-3
    )


def pefts_mix(base, scaled_folders):
    (first, *others), scales = zip(*scaled_folders, strict=True)
    model = models.load_peft(base, first)
    names = ["default", *(f"other{number}" for number in range(len(others)))]
    for name, folder in zip(names[1:], others, strict=True):
        model.load_adapter(folder, name)
    model.add_weighted_adapter(names, list(scales), "mix", combination_type="cat")
    model.set_adapter("mix")
    return model.eval()

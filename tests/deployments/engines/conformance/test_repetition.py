"""Answers that repeat themselves, so that an engine which speculates has drafts to accept."""

import json
from dataclasses import replace

import pytest

from lorafleet_deployments.protocol import ReasoningTags
from tests.deployments.engines.conformance.common import PROMPT, request_with
from tests.deployments.engines.harness import IS_16_BIT, answer_all, collect, ids
from tests.deployments.engines.logits_oracle import END, START, TOKENIZER, assert_processed

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="package")]

TWO_TOKENS = ((5, 100), (6, 100))
ROWS = [[1, 2], [1, 2], [1, 3], [1, 2]]


@pytest.fixture
def assert_some_drafts_stood(engine, variant):
    """Where the engine speculates, some of the test's drafts must be right, and some wrong."""
    before = engine.counters()

    def check():
        if "speculative_tokens" in variant[1]:
            names = "draft_tokens", "accepted_draft_tokens"
            drafted, accepted = (engine.counters()[name] - before[name] for name in names)
            assert 3 < accepted < drafted

    return check


async def test_penalties_count_every_repeat(engine, oracles, assert_some_drafts_stood):
    request = request_with("rank-8", 24, logit_bias=TWO_TOKENS, frequency_penalty=2)
    tokens = await collect(engine.generate(request))

    assert_processed(tokens, oracles["rank-8"].model, request)
    oracles["rank-8"].assert_logprobs(tokens, request)
    assert_some_drafts_stood()


async def test_each_random_token_is_the_one_drawn_alone(engine, oracles, assert_some_drafts_stood):
    request = request_with("rank-8", 20, logit_bias=TWO_TOKENS, temperature=2, seed=1)
    tokens = await collect(engine.generate(request))
    assert_some_drafts_stood()

    answer = ids(tokens)
    singly = [replace(request.after(answer[:n]), max_tokens=n + 1) for n in range(len(answer))]
    drawn = [token.id for [token] in await answer_all(engine, singly)]
    assert IS_16_BIT or drawn == answer
    oracles["rank-8"].assert_logprobs(tokens, request)


@pytest.mark.parametrize("thinks", [False, True])
async def test_a_schema_holds_against_a_prompt_that_breaks_it(
    engine, oracles, assert_some_drafts_stood, thinks
):
    """Drafts from the prompt run through the end of the reasoning, and past the stop token."""
    value = json.dumps(ROWS, separators=(",", ":"))
    lure = [START, *TOKENIZER.encode(value.replace("3", "4")), END, *TOKENIZER.encode("]]")]
    thought = TOKENIZER.encode("Hm")
    settings = {"json_schema": json.dumps({"const": ROWS})}
    if thinks:
        tags = ReasoningTags("<t>", "</t>", is_open=True, tokens=((START, "</t>"),))
        settings |= {"reasoning": tags, "logit_bias": ((thought[-1], 100), (START, 99))}
        settings |= {"frequency_penalty": 2}
    prompt = [*PROMPT, *thought, *thought[-1:] * 3, *lure]
    request = request_with("rank-8", 60, prompt, [END], **settings)
    *tokens, stop = await collect(engine.generate(request))

    assert json.loads(TOKENIZER.decode(ids(tokens)).rpartition("<|start|>")[2]) == ROWS
    assert stop.id == END
    oracles["rank-8"].assert_logprobs([*tokens, stop], request)
    assert_some_drafts_stood()

"""Biases, penalties, schemas, and the log-probabilities of prompts."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace

import pydantic
import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.protocol import CallSyntax, Grammar, ReasoningTags, Token
from tests.deployments.engines.conformance.common import (
    ALL_AT_ONCE,
    FAVOURED,
    PROMPT,
    assert_serves,
    request_with,
)
from tests.deployments.engines.harness import (
    GREEDY,
    IS_16_BIT,
    answer_all,
    collect,
    ids,
    make_request,
)
from tests.deployments.engines.logits_oracle import (
    END,
    START,
    TOKENIZER,
    TOOL_CALL,
    TOOL_CALLS,
    assert_processed,
)
from tests.models import VOCAB_SIZE, random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="package")]

# It compiles and starts well. Inside the array, llguidance has too many alternatives to follow.
COSTLY_LATER = json.dumps(
    {
        "type": "array",
        "minItems": 1,
        "items": {"anyOf": [{"type": "array", "prefixItems": [{"const": n}]} for n in range(2100)]},
    }
)


async def test_each_request_in_a_batch_has_its_own_biases_and_penalties(engine, oracles):
    settings = [
        {"presence_penalty": -2},
        {"frequency_penalty": -1},
        {"repetition_penalty": 3},
        {"repetition_penalty": 0.6},
        {"logit_bias": FAVOURED},
        {},
        ALL_AT_ONCE,
    ]
    requests = [request_with(d, **each) for d, each in zip(oracles, settings, strict=False)]
    for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
        oracle = oracles[request.digest]
        assert_processed(tokens, oracle.model, request)
        oracle.assert_logprobs(tokens, request)
        if request.sampling != GREEDY:
            with pytest.raises(AssertionError):
                assert_processed(tokens, oracle.model, replace(request, sampling=GREEDY))


async def test_the_comparison_catches_each_wrong_penalty(engine, oracles):
    request = request_with("rank-8", 100, **ALL_AT_ONCE)
    tokens = await collect(engine.generate(request))
    assert_processed(tokens, oracles["rank-8"].model, request)

    swapped = {"presence_penalty": 0.5, "frequency_penalty": 2}
    for mistake in [swapped, *({name: getattr(GREEDY, name)} for name in ALL_AT_ONCE)]:
        wrong = replace(request, sampling=replace(request.sampling, **mistake))
        with pytest.raises(AssertionError):
            assert_processed(tokens, oracles["rank-8"].model, wrong)


async def test_biases_come_before_top_k(engine):
    request = request_with(None, 8, temperature=2, top_k=2, logit_bias=((5, 100), (6, 100)))
    assert set(ids(await collect(engine.generate(request)))) <= {5, 6}


async def test_min_p_leaves_only_tokens_that_are_likely_enough(engine):
    def drawing(min_p):
        return request_with(None, 24, temperature=2, min_p=min_p, logit_bias=((5, 100), (6, 100)))

    greedy = ids(
        await collect(engine.generate(request_with(None, 24, logit_bias=((5, 100), (6, 100)))))
    )
    assert ids(await collect(engine.generate(drawing(1)))) == greedy
    assert ids(await collect(engine.generate(drawing(0)))) != greedy


@pytest.mark.parametrize("penalty", [0, 0.1])  # which changes how vLLM resumes
async def test_min_tokens_holds_stop_tokens_back_even_after_resuming(engine, penalty):
    request = request_with(
        "rank-8", stops=[END], min_tokens=6, logit_bias=((END, 100),), presence_penalty=penalty
    )
    answer = ids(await collect(engine.generate(request)))
    assert answer.index(END) == 6
    assert ids(await collect(engine.generate(request.after(answer[:4])))) == answer[4:]


async def test_min_tokens_holds_back_only_the_requests_own_stop_tokens(engine):
    request = request_with(None, 3, stops=[5], min_tokens=3, logit_bias=((END, 100),))
    assert ids(await collect(engine.generate(request))) == [END] * 3


async def test_a_grammar_that_is_complete_ends_before_min_tokens(engine):
    request = request_with(
        "rank-8", stops=[END], min_tokens=9, grammar=Grammar("regex", "[0-9]{3}")
    )
    *digits, last = ids(await collect(engine.generate(request)))
    assert (len(digits), TOKENIZER.decode(digits).isdigit(), last) == (3, True, END)


async def test_a_prefix_is_found_in_the_cache_only_with_the_same_salt(engine):
    async def cached_tokens(salt):
        request = request_with("rank-8", 3, random_prompt(seed=77, length=200))
        outputs = engine.generate(replace(request, cache_salt=salt))
        return sum([output.cached_tokens async for output in outputs])

    *missed, found = [await cached_tokens(salt) for salt in ("", "a", "b", "a")]
    assert missed == [0, 0, 0]
    assert 128 <= found < 200


async def test_a_prompts_tokens_have_their_ranks(engine):
    (first,) = await collect_outputs(engine, request_with(None, 1, logprobs=5))
    third = first.tokens[0].top[2][0]
    request = request_with(None, 1, [*PROMPT, third], prompt_logprobs=0)
    (scored,) = await collect_outputs(engine, request)
    assert scored.prompt[-1].rank in ((2, 3, 4) if IS_16_BIT else (3,))


async def collect_outputs(engine, request):
    return [output async for output in engine.generate(request)]


async def prompt_logprobs(engine, request):
    first, *rest = [output async for output in engine.generate(request)]
    assert not any(output.prompt for output in rest)
    return first.prompt


def assert_prompt_logprobs(prompt, oracle, request):
    assert ids(prompt) == list(request.prompt)
    assert prompt[0] == Token(request.prompt[0])
    assert all(len(token.top) == request.sampling.prompt_logprobs for token in prompt[1:])
    if prompt[1:]:
        oracle.assert_logprobs(prompt[1:], replace(request, prompt=request.prompt[:1]))


async def test_a_prompts_log_probabilities_are_pefts(engine, oracles):
    long = random_prompt(seed=2, length=400)  # more than a step
    plain = make_request("rank-8", long, 2)
    assert await prompt_logprobs(engine, plain) == ()  # a prefix cache now holds it
    requests = [
        request_with("rank-8", 3, long, prompt_logprobs=5, **ALL_AT_ONCE),
        request_with(None, 3, long[:50], prompt_logprobs=0, logprobs=None),
        request_with("rank-1", 3, long[:1], prompt_logprobs=1),
        replace(request_with("rank-64", 4, prompt_logprobs=20), generated=(7, 8)),
    ]
    *prompts, none = await asyncio.gather(*(prompt_logprobs(engine, r) for r in [*requests, plain]))
    assert none == ()
    for request, prompt in zip(requests, prompts, strict=True):
        assert_prompt_logprobs(prompt, oracles[request.digest], request)
    with pytest.raises(AssertionError):
        assert_prompt_logprobs(prompts[0], oracles[None], requests[0])


async def test_preemption_changes_no_penalty_schema_or_prompt(engine, oracles):
    requests = [
        request_with(
            digest,
            70,
            random_prompt(seed, length=110),
            [END],
            prompt_logprobs=2,
            json_schema=TOOL_CALL if seed % 2 else None,
            **ALL_AT_ONCE,
        )
        for seed, digest in enumerate([*oracles, None, "rank-8"])
    ]

    async def read(request):
        return [output async for output in engine.generate(request)]

    for request, outputs in zip(requests, await asyncio.gather(*map(read, requests)), strict=True):
        oracle, texts = oracles[request.digest], request.sampling.json_schema and TOOL_CALLS
        assert_prompt_logprobs(
            [token for output in outputs for token in output.prompt], oracle, request
        )
        assert_processed([t for o in outputs for t in o.tokens], oracle.model, request, texts)


@pytest.mark.parametrize("stops", [[END], []])
async def test_strict_calls_are_held_wherever_free_text_begins_one(engine, stops):
    schema = json.dumps({"$defs": {"0": {"const": {}}}})
    bias = ((TOKENIZER.convert_tokens_to_ids("~"), 100),)
    calls = CallSyntax("~", heads=("f",), tail="!")
    request = request_with(None, 15, stops=stops, json_schema=schema, calls=calls, logit_bias=bias)
    tokens = [token async for output in engine.generate(request) for token in output.tokens]
    assert TOKENIZER.decode(ids(tokens)) == "~f{}!" * 3


async def test_a_schema_gives_pefts_best_value_and_then_a_stop_token(engine, oracles):
    tilde, at, an = (TOKENIZER.convert_tokens_to_ids(text) for text in ["~", "at", "an"])
    special = ((END, 100), (START, 100), (at, 50), (TOKENIZER.convert_tokens_to_ids("<"), 50))
    requests = [
        request_with(None, 60, stops=[END], json_schema=TOOL_CALL),
        request_with("rank-1", 60, stops=[START], json_schema=TOOL_CALL, logit_bias=special),
        request_with("rank-8", 60, stops=[tilde, an], json_schema=TOOL_CALL, **ALL_AT_ONCE),
    ]
    plain = make_request("rank-8", PROMPT, 40)
    *answers, neighbour = await answer_all(engine, [*requests, plain])

    oracles["rank-8"].assert_greedy(neighbour, plain)
    for request, tokens in zip(requests, answers, strict=True):
        assert tokens[-1].id in request.stop_token_ids
        assert_processed(tokens, oracles[request.digest].model, request, TOOL_CALLS)
        oracles[request.digest].assert_logprobs(tokens, request)
    assert "<|end|>" in TOKENIZER.decode(ids(answers[1]))  # spelled out, in ordinary tokens
    with pytest.raises(AssertionError):
        assert_processed(answers[2], oracles[None].model, requests[2], TOOL_CALLS)


async def test_a_schema_applies_after_reasoning(engine):
    def thinking(reasoning, generated, bias=()):
        settings = {"json_schema": TOOL_CALL, "reasoning": reasoning, "logit_bias": bias}
        return replace(
            request_with("rank-8", 80, stops=[END], **settings), generated=tuple(generated)
        )

    tags, in_one_token = ReasoningTags("<t>", "</t>"), ((START, "</t>"),)
    free, ended, closed, skipped = await answer_all(
        engine,
        [
            thinking(replace(tags, is_open=True), [], ((END, 100),)),
            thinking(tags, TOKENIZER.encode("<t>Well, { no.</t>\n\n\n\n")),
            thinking(
                replace(tags, is_open=True, tokens=in_one_token), [*TOKENIZER.encode("Hm"), START]
            ),
            thinking(tags, TOKENIZER.encode("{")),
        ],
    )
    assert len(free) == 80
    assert not TOKENIZER.decode(ids(free)).startswith("{")
    for start, (*value, stop) in [("", ended), ("", closed), ("{", skipped)]:
        assert stop.id == END
        assert start + TOKENIZER.decode(ids(value)).lstrip() in TOOL_CALLS
    request = thinking(replace(tags, is_open=True, tokens=in_one_token), [], ((START, 100),))
    assert ids(await collect(engine.generate(request)))[0] == START


async def test_random_answers_fit_their_schema_however_they_are_biased(engine):
    class Order(pydantic.BaseModel, extra="forbid", strict=True):
        note: str = pydantic.Field(max_length=6)
        counts: list[pydantic.conint(ge=-5, le=99)] = pydantic.Field(min_length=2, max_length=3)

    padding = [END, START, *TOKENIZER.encode(" \n\t")]
    settings = {
        "json_schema": json.dumps(Order.model_json_schema()),
        "logit_bias": tuple((token_id, 100) for token_id in padding),
        "temperature": 1.5,
    }
    requests = [request_with("rank-8", 100, stops=[END], seed=n, **settings) for n in range(2)]
    requests += [replace(r, sampling=replace(r.sampling, logit_bias=())) for r in requests]
    for *value, stop in await answer_all(engine, requests):
        assert stop.id == END
        assert not {END, START} & set(ids(value))
        Order.model_validate_json(TOKENIZER.decode(ids(value)))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": '{"uniqueItems": true}', "stops": [END]}, "uniqueItems"),
        ({"json_schema": '{"minItems": 1000000000}', "stops": [END]}, "time or memory"),
        ({"json_schema": COSTLY_LATER, "stops": [END]}, "cannot go on"),
        ({"json_schema": TOOL_CALL, "stops": TOKENIZER.encode("{")}, "cannot go on"),
        ({"json_schema": TOOL_CALL, "stops": TOKENIZER.encode("}")}, "cannot go on"),
        ({"json_schema": TOOL_CALL}, "ignore_eos"),
        ({"logit_bias": ((VOCAB_SIZE, 1),)}, "logit_bias"),
        ({"logit_bias": ((5, float("nan")),)}, "logit_bias"),
        ({"logit_bias": ((5, 1),) * 1025}, "1024"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
    ],
)
async def test_a_bad_request_fails_alone(engine, oracles, settings, cause):
    neighbour = asyncio.create_task(assert_serves(engine, oracles))
    with pytest.raises(InvalidRequestError, match=cause):
        await collect(engine.generate(request_with(None, 60, **settings)))
    await neighbour
    await engine.check_health()


RESUMED = {name: {name: value} for name, value in ALL_AT_ONCE.items()} | {
    "presence_penalty": {"presence_penalty": -2},
    "frequency_penalty": {"frequency_penalty": -1},
    "json_schema": {"json_schema": TOOL_CALL},
    "all": {"json_schema": TOOL_CALL, **ALL_AT_ONCE},
}


@pytest.mark.parametrize("name", RESUMED)
async def test_an_answer_with_processed_logits_is_resumed_exactly(engine, oracles, name):
    request = request_with("rank-8", stops=[END], **RESUMED[name])
    whole = await collect(engine.generate(request))
    before = engine.counters()["steps"]
    tokens = whole[:15] + await collect(engine.generate(request.after(ids(whole[:15]))))

    # What it had made is read like a prompt. A step or two may run on after a stop token.
    assert engine.counters()["steps"] - before <= len(tokens) - 15 + 2
    texts = request.sampling.json_schema and TOOL_CALLS
    assert_processed(tokens, oracles["rank-8"].model, request, texts)
    oracles["rank-8"].assert_logprobs(tokens, request)
    assert IS_16_BIT or ids(tokens) == ids(whole)


async def test_a_random_penalised_answer_is_the_same_however_often_it_is_paused(engine):
    request = request_with("rank-8", 40, temperature=1.5, seed=3, **ALL_AT_ONCE)
    whole = ids(await collect(engine.generate(request)))
    made = []
    while len(made) < len(whole):
        async with aclosing(engine.generate(request.after(made))) as stream:
            made += ids((await anext(stream)).tokens)
    assert len(made) == len(whole)
    assert IS_16_BIT or made == whole


async def test_an_answer_that_has_left_its_schema_is_not_resumed(engine, oracles):
    request = request_with(None, stops=[END], json_schema=TOOL_CALL).after(TOKENIZER.encode("}"))
    with pytest.raises(InvalidRequestError, match="cannot go on"):
        await collect(engine.generate(request))
    await assert_serves(engine, oracles)

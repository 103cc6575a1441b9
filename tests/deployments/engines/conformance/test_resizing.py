"""Adapters whose trainers resized the vocabulary, from PEFT's files through intake."""

import asyncio
from dataclasses import replace

import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_store.records import Feature
from tests.deployments.engines.conformance.common import PROMPT, request_with
from tests.deployments.engines.harness import IS_16_BIT, TARGET, collect, ids
from tests.deployments.engines.resizing import KEPT, oracle_of, push
from tests.models import VOCAB_SIZE, make_resized_adapter, make_tokenizer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.asyncio(loop_scope="package"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


async def assert_exact(engine, oracle, request):
    """Checks the answer's log-probabilities, and the prompt's."""
    request = replace(request, sampling=replace(request.sampling, prompt_logprobs=20))
    outputs = [output async for output in engine.generate(request)]
    tokens = [token for output in outputs for token in output.tokens]
    oracle.assert_logprobs(outputs[0].prompt[1:], replace(request, prompt=request.prompt[:1]))
    oracle.assert_logprobs(tokens, request)
    if not request.sampling.logit_bias:
        oracle.assert_greedy(tokens, request)
    return ids(tokens)


async def test_an_unused_pad_token_is_applied_or_left_out(engine, variant, base, tmp_path):
    tokenizer, size = make_tokenizer(), VOCAB_SIZE + 64
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    folder = make_resized_adapter(base, tmp_path / "padded", size, tokenizer, mean_resizing=False)
    assert await push(engine, base, folder) == {Feature.UNUSED_TOKENS}
    whole, narrow = oracle_of(base, folder, size), oracle_of(base, folder, size, VOCAB_SIZE)
    has_rows = Feature.ROWS in ENGINES[variant[0]].features
    right, wrong = (whole, narrow) if has_rows else (narrow, whole)

    request = request_with("padded", 4)
    tokens = await collect(engine.generate(request))
    right.assert_greedy(tokens, request)
    await assert_exact(engine, right, request)
    if not IS_16_BIT:
        with pytest.raises(AssertionError):
            wrong.assert_greedy(tokens, request)

    with_pad = request_with("padded", 4, [*PROMPT, tokenizer.pad_token_id])
    if has_rows:
        await assert_exact(engine, whole, with_pad)
    else:
        with pytest.raises(InvalidRequestError, match="vocabulary"):
            await collect(engine.generate(with_pad))
    await engine.unload("padded")


@pytest.mark.skipif(TARGET["device"] == "hpu", reason="No pool on Gaudi takes such an adapter.")
async def test_tokens_that_were_cut_off_are_gone_for_that_adapter_alone(
    engine, oracles, base, tmp_path
):
    folder = make_resized_adapter(base, tmp_path / "cut", KEPT)
    assert await push(engine, base, folder) == {Feature.CUT_VOCABULARY}
    oracle, prompt = oracle_of(base, folder, KEPT), [token % KEPT for token in PROMPT]
    # The second repeats itself, so that it has drafts.
    favoured = ((KEPT, 100), (VOCAB_SIZE - 1, 100), (5, 50))
    _, repeated, neighbour = await asyncio.gather(
        assert_exact(engine, oracle, request_with("cut", 4, prompt)),
        assert_exact(engine, oracle, request_with("cut", 8, prompt[:7], logit_bias=favoured)),
        assert_exact(engine, oracles[None], request_with(None, 4, logit_bias=favoured[:1])),
    )
    assert (repeated, neighbour) == ([5] * 8, [KEPT] * 4)
    await engine.unload("cut")

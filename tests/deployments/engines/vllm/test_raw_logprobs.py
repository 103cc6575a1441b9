from types import SimpleNamespace

import pytest
import torch

from deployments.engines.contract import Sampling
from deployments.engines.vllm import raw_logprobs
from deployments.engines.vllm.schemas import Schemas
from lorafleet.errors import InvalidRequestError
from tests.deployments.engines.harness import make_request


def test_a_token_is_drawn_under_the_mask_and_the_logits_are_then_put_back():
    masker = SimpleNamespace(apply_grammar_bitmask=lambda logits: logits[1:].fill_(-torch.inf))
    sampler = SimpleNamespace(sample=lambda logits: int(logits.argmax()))
    runner = SimpleNamespace(structured_outputs_worker=masker, sampler=sampler)
    assert raw_logprobs.install(runner)
    installed = sampler.sample
    assert raw_logprobs.install(runner)
    assert sampler.sample is installed

    logits = torch.tensor([1.0, 2.0])
    masker.apply_grammar_bitmask(logits)
    assert sampler.sample(logits) == 0
    assert logits.tolist() == [1, 2]


async def test_another_kind_of_runner_refuses_log_probabilities_under_a_schema():
    async def call_ranks(method):
        return [raw_logprobs.install(object())]

    schemas = Schemas(SimpleNamespace(call_ranks=call_ranks))
    with pytest.raises(InvalidRequestError, match="Drop one"):
        await schemas.prepare(make_request(None, [1], 1, Sampling(logprobs=0, json_schema="{}")))
    await schemas.close()

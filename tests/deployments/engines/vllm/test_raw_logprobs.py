from types import SimpleNamespace

import torch

from lorafleet_deployments.engines.vllm import structured_output


def test_a_token_is_drawn_under_the_mask_and_the_logits_are_then_put_back():
    masker = SimpleNamespace(apply_grammar_bitmask=lambda logits: logits[1:].fill_(-torch.inf))
    sampler = SimpleNamespace(sample=lambda logits: int(logits.argmax()))
    runner = SimpleNamespace(structured_outputs_worker=masker, sampler=sampler)
    structured_output.install_raw_logprobs(runner)
    installed = sampler.sample
    structured_output.install_raw_logprobs(runner)
    assert sampler.sample is installed

    logits = torch.tensor([1.0, 2.0])
    masker.apply_grammar_bitmask(logits)
    assert sampler.sample(logits) == 0
    assert logits.tolist() == [1, 2]

"""JSON schemas in vLLM's processes, without vLLM."""

import threading
from types import SimpleNamespace

import torch

from lorafleet_deployments.engines.vllm import structured_output
from lorafleet_deployments.engines.vllm.structured_output import FairGrammarExecutor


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


def request_of(tenant, is_aborted=False):
    params = SimpleNamespace(extra_args={"tenant": tenant, "weight": 1})
    return SimpleNamespace(sampling_params=params, is_finished=lambda: is_aborted)


def test_one_tenants_grammars_leave_a_thread_for_anothers():
    threads, done = FairGrammarExecutor(), threading.Event()
    try:
        flood = [threads.submit(lambda _: done.wait(), request_of("flood")) for _ in range(8)]
        aborted = threads.submit(lambda _: "compiled", request_of("flood", is_aborted=True))
        assert threads.submit(lambda _, x: x, request_of("quiet"), "compiled").result(30)
    finally:
        done.set()
    assert all(future.result(30) for future in flood)
    assert aborted.result(30) is None
    threads.shutdown()

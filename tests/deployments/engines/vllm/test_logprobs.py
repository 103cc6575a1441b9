"""Which logits a worker reports. The conformance suite runs this in vLLM itself."""

from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.slow


def test_each_row_of_a_step_that_is_sampled_in_parts_has_its_own_mode(monkeypatch):
    from lorafleet_deployments.engines.vllm import logprobs

    monkeypatch.setattr(logprobs.torch_utils, "async_tensor_h2d", lambda x, _: torch.tensor(x))
    masker = SimpleNamespace(apply_grammar_bitmask=lambda logits: logits[:, 1].fill_(-torch.inf))
    sampler = SimpleNamespace(
        add_request=lambda place, params: None,
        sample=lambda logits, *_: (logits.argmax(1), 10 * logits),
    )
    logprobs.LogprobsModes(
        SimpleNamespace(structured_outputs_worker=masker, sampler=sampler, max_num_reqs=3)
    )
    for place, is_processed in [(2, True), (0, False), (1, True), (2, False)]:
        sampler.add_request(place, SimpleNamespace(extra_args={"reports_processed": is_processed}))

    def sample(logits, places):
        drawn, reported = sampler.sample(logits, places, places.unique(), places.unique().numpy())
        return drawn.tolist(), reported.tolist()

    masker.apply_grammar_bitmask(logits := torch.tensor([[1.0, 5], [2, 6], [3, 7], [4, 8]]))
    first = [[10, -torch.inf], [20, -torch.inf], [3, 7]]
    assert sample(logits[:3], torch.tensor([1, 1, 0])) == ([0, 0, 0], first)
    assert sample(logits[3:], torch.tensor([2])) == ([0], [[4, 8]])
    assert sample(torch.tensor([[0.0, 1]]), torch.tensor([2])) == ([1], [[0, 1]])

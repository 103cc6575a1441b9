"""Every kind of layer and update on a pretended GPU, which finds tensors on the wrong device."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from lorafleet_deployments.engines.builtin import replay
from lorafleet_deployments.engines.builtin.core import EngineCore
from lorafleet_deployments.engines.builtin.kernels.cuda import (
    attention,
    backend,
    device,
    lora,
    norm,
)
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.engines.builtin.replay import lower_torch_op
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.kernels.cuda.pretended import GPU, PretendedGpu, is_on_gpu
from tests.deployments.engines.builtin.tuning import make_featured_base, tune
from tests.deployments.engines.harness import engine_settings, make_request, teacher_forced
from tests.models import FAMILY_TARGETS, PROJECTIONS, VOCAB_SIZE, random_prompt

pytestmark = pytest.mark.slow

ENDS = ["embed_tokens", "lm_head"]
CHANGES = {
    "gemma3_text": {
        "target_modules": [*PROJECTIONS, *ENDS],
        "use_dora": True,
        "retrained": [
            "model.layers.0.self_attn.q_norm.weight",
            "model.layers.0.mlp.up_proj.weight",
        ],
        "num_added": 2,
    },
    "phi": {"retrained": ["lm_head.bias", "model.final_layernorm.bias"], "num_added": 2},
    "gpt2": {"retrained": ["transformer.wte.weight", "lm_head.weight"]},
    "mixtral": {},
    "qwen3_moe": {},
}


class Launcher:
    """Stands in for a kernel, and lets it have only the GPU's tensors."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        def launch(*arguments):
            assert all(is_on_gpu(x) for x in arguments if isinstance(x, torch.Tensor))
            with torch._C.DisableTorchFunction():
                self._kernel[grid](*arguments)

        return launch


def lower_while_pretending(operation, arguments, options, y):
    """The recorder is called beneath the pretence, before that has marked the result."""
    if isinstance(y, torch.Tensor):
        inputs = (x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor))
        y.untyped_storage().is_pretended = any(map(is_on_gpu, inputs))
    with torch._C._EnableTorchFunction(), PretendedGpu():
        return lower_torch_op(operation, arguments, options, y)


@pytest.fixture
def kernels(monkeypatch):
    kernels = backend.CudaKernels(torch.float16)
    for module in (backend, device, lora):
        monkeypatch.setattr(module, "DEVICE", GPU)
    monkeypatch.setattr(kernels, "device", GPU)
    launched = [(lora, "_shrink"), (lora, "_expand"), (attention, "_attend"), (norm, "_normalise")]
    for module, name in launched:
        monkeypatch.setattr(module, name, Launcher(getattr(module, name)))
    monkeypatch.setattr(replay, "lower_torch_op", lower_while_pretending)
    return kernels


def test_the_pretence_finds_a_tensor_that_was_left_behind():
    with PretendedGpu():
        x = torch.ones(2).to(GPU) + 1
        assert (x.device, x.cpu().numpy().tolist()) == (GPU, [2, 2])
        for mistake in (x.numpy, lambda: x + torch.ones(2), lambda: torch.ones(9)[x.long()]):
            with pytest.raises(AssertionError):
                mistake()


@pytest.mark.parametrize("family", CHANGES)
def test_nothing_is_left_on_the_host(kernels, tmp_path, family):
    one_layer = {"layer_types": ["sliding_attention"]} if "gemma" in family else {}
    base = make_featured_base(tmp_path, family, num_hidden_layers=1, **one_layer)
    tuned = tune(base, **FAMILY_TARGETS.get(family, {}) | CHANGES[family])
    num_added = CHANGES[family].get("num_added", 0)
    prompt = [*random_prompt(0, 3), VOCAB_SIZE + num_added - 1]
    request, tokens = (
        make_request("a", prompt, 3, SamplingParams(logprobs=0, prompt_logprobs=0)),
        [],
    )
    with PretendedGpu():
        model = ModelRunner(engine_settings(base), kernels)
        runner, adapter = EngineCore(model), model.pack(tuned.updates().items())
        runner.scheduler.add(Sequence(request, adapter))
        while runner.scheduler.has_work:
            tokens += (token for result in runner.step() for token in result.outcome.tokens)
    assert model._replayer
    expected = teacher_forced(tuned.model, tokens, request)[range(3), [t.id for t in tokens]]
    assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=0.03)

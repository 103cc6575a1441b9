"""Every kind of layer and update on a pretended GPU.

That finds tensors on the wrong device, waits for the device, and kernels that compile too late.
"""

import inspect
from dataclasses import astuple

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks.gpu import computations
from lorafleet_deployments.engines.builtin import cuda_sampler, tracing
from lorafleet_deployments.engines.builtin.core import EngineCore
from lorafleet_deployments.engines.builtin.kernels.cuda import backend, device, lora, quantized
from lorafleet_deployments.engines.builtin.layers.base import Quantization
from lorafleet_deployments.engines.builtin.loader import read_model
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.kernels.cuda.pretended import GPU, PretendedGpu, is_on_gpu
from tests.deployments.engines.builtin.kernels.quantized_cases import FORMATS, random_weight
from tests.deployments.engines.builtin.tuning import make_featured_base, tune
from tests.deployments.engines.harness import engine_settings, make_request, teacher_forced
from tests.models import FAMILY_TARGETS, PROJECTIONS, VOCAB_SIZE, random_prompt
from tests.quantized_bases import quantize_tensors
from tests.recent_families import all_linear, make_recent_base

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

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
    "qwen3_moe": {"retrained": ["model.layers.0.mlp.experts.down_proj"]},
}
RECENT = ["qwen3_5_moe", "gemma4", "gemma4_moe", "gpt_oss", "nemotron_h", "deepseek_v3", "mistral3"]
FUSED = {"gemma3_text": {"_rotate", "_gate"}, "gpt2": set()}  # the others rotate, with no gate


def observe_while_pretending(
    tracer, function, arguments, options, y, observe=tracing.Tracer._observe
):
    """The tracer is called beneath the pretence, before that has marked the result."""
    inputs = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    for output in tree_leaves(y):
        if isinstance(output, torch.Tensor) and any(map(is_on_gpu, inputs)):
            output.untyped_storage().is_pretended = True
    with torch._C._EnableTorchFunction(), PretendedGpu():
        return observe(tracer, function, arguments, options, y)


def variant(kernel, arguments):
    """What Triton compiles a kernel anew for, other than its options."""
    fixed = kernel.kwargs.get("do_not_specialize") or ()
    key = [kernel.fn.__name__]
    for parameter, x in zip(
        inspect.signature(kernel.fn).parameters.values(), arguments, strict=True
    ):
        if "constexpr" in str(parameter.annotation) or x is None:
            key.append(x)
        elif isinstance(x, torch.Tensor):
            key.append((x.dtype, x.data_ptr() % 16 == 0))
        elif isinstance(x, int) and parameter.name not in fixed:
            key.append((x == 1, x % 16 == 0))
    return tuple(key)


@pytest.fixture
def variants(monkeypatch):
    """Pretends, lets kernels have only the GPU's tensors, and gives the variants that they need."""
    variants, run = set(), type(cuda_sampler._sample).run

    def launch(kernel, *arguments, **options):
        assert all(is_on_gpu(x) for x in arguments if isinstance(x, torch.Tensor))
        with torch._C.DisableTorchFunction():
            variants.add(variant(kernel, arguments))
            run(kernel, *arguments, **options)

    monkeypatch.setattr(type(cuda_sampler._sample), "run", launch)
    monkeypatch.setattr(device, "DEVICE", GPU)
    monkeypatch.setattr(device.GraphPool, "capture", lambda _, launch: launch() or launch)
    monkeypatch.setattr(backend.CudaKernels, "graph_sizes", (1, 8))
    monkeypatch.setattr(tracing.Tracer, "_observe", observe_while_pretending)
    lora._lay_out.cache_clear()
    yield variants
    lora._lay_out.cache_clear()


@pytest.fixture
def _without_running_kernels(variants, monkeypatch):
    def launch(kernel, *arguments, **_):
        assert all(is_on_gpu(x) for x in arguments if isinstance(x, torch.Tensor))
        with torch._C.DisableTorchFunction():
            variants.add(variant(kernel, arguments))
            if kernel is cuda_sampler._sample:
                arguments[-1].fill_(1)

    monkeypatch.setattr(type(cuda_sampler._sample), "run", launch)


def test_the_pretence_finds_waits():
    with PretendedGpu() as gpu:
        x = torch.ones(2).to(GPU, non_blocking=True)
        x[x.long()], x.to(torch.device("cpu"), non_blocking=True), x[:1].copy_(x[1:])
        assert gpu.waits == []
        x.tolist(), x[[0]], x[x > 0], x.cpu(), torch.ones(2).to(GPU), torch.tensor([1], device=GPU)
        assert len(gpu.waits) == 6


def test_the_pretence_finds_a_tensor_that_was_left_behind():
    with PretendedGpu():
        x = torch.ones(2).to(GPU) + 1
        assert (x.device, x.cpu().numpy().tolist()) == (GPU, [2, 2])
        for mistake in (x.numpy, lambda: x + torch.ones(2), lambda: torch.ones(9)[x.long()]):
            with pytest.raises(AssertionError):
                mistake()


@pytest.mark.parametrize(
    ("family", "is_quantized"),
    [*((family, False) for family in CHANGES), ("gemma3_text", True), ("qwen3_moe", True)],
)
def test_a_step_stays_on_the_device_and_waits_for_nothing(variants, tmp_path, family, is_quantized):
    one_layer = {"layer_types": ["sliding_attention"]} if "gemma" in family else {}
    base = plain = make_featured_base(tmp_path / "base", family, num_hidden_layers=1, **one_layer)
    if is_quantized:
        base, plain = astuple(quantize_tensors(base, tmp_path, r"(proj|tokens|head)\.weight"))
    tuned = tune(plain, **FAMILY_TARGETS.get(family, {}) | CHANGES[family])
    num_added = CHANGES[family].get("num_added", 0)
    prompt = [*random_prompt(0, 3), VOCAB_SIZE + num_added - 1]
    request = make_request("a", prompt, 3, SamplingParams(logprobs=0))
    busy = SamplingParams(1.0, top_p=0.5, frequency_penalty=1, logit_bias=((1, 1),), logprobs=2)
    with PretendedGpu() as gpu:
        settings = engine_settings(base, device="cuda")
        model = ModelRunner(
            read_model(base), settings, kernels := backend.CudaKernels(torch.float16)
        )
        model.warm_up()
        core, compiled = EngineCore(model), set(variants)
        adapter = model.pack(tuned.updates().items())
        assert not is_on_gpu(adapter.lora.storage)
        adapter = adapter.to_device(kernels)
        core.scheduler.add(sequence := Sequence(request, adapter.vocab_size, adapter))
        core.scheduler.add(Sequence(make_request(None, [1, 2], 2, busy), VOCAB_SIZE))
        gpu.waits.clear()
        results = [result for _ in range(4) for result in core.step()]
        assert (gpu.waits, variants - compiled) == ([], set())

        scored = make_request("a", prompt, 1, SamplingParams(prompt_logprobs=0))
        core.scheduler.add(Sequence(scored, adapter.vocab_size, adapter))
        [(_, scores)] = core.step() + core.step()
    assert model.replayer.graphs
    assert ({"_quantized_product", "_look_up"} <= {name for name, *_ in variants}) == is_quantized
    assert {name for name, *_ in variants} & {"_rotate", "_gate"} == FUSED.get(family, {"_rotate"})
    tokens = [outcome.tokens[0] for each, outcome in results if each is sequence]
    expected = teacher_forced(tuned.model, tokens, request)[range(3), [t.id for t in tokens]]
    assert [token.logprob for token in tokens] == pytest.approx(expected.tolist(), abs=0.03)
    expected = teacher_forced(tuned.model, scores.prompt[1:], make_request("a", prompt[:1], 3))
    expected = expected[range(3), prompt[1:]].tolist()
    assert [token.logprob for token in scores.prompt[1:]] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("case", RECENT)
@pytest.mark.usefixtures("_without_running_kernels")
def test_recent_families_steps_do_likewise(variants, tmp_path, case):
    """Their kernels are left out here, and are held to PEFT elsewhere."""

    base = make_recent_base(tmp_path, case)
    updates = tune(base, **all_linear(base)).updates()
    with PretendedGpu() as gpu:
        kernels = backend.CudaKernels(torch.bfloat16)
        model = ModelRunner(read_model(base), engine_settings(base, device="cuda"), kernels)
        model.warm_up()
        core, compiled = EngineCore(model), set(variants)
        adapter = model.pack(updates.items()).to_device(kernels)
        core.scheduler.add(Sequence(make_request("a", [1, 2, 3], 2), model.vocab_size, adapter))
        gpu.waits.clear()
        assert len([result for _ in range(3) for result in core.step()]) == 2
        assert (gpu.waits, variants - compiled) == ([], set())


@pytest.mark.usefixtures("_without_running_kernels")
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe"])
def test_steps_with_weights_quantized_at_load_do_likewise(variants, tmp_path, family):
    base = make_featured_base(tmp_path, family, hidden_size=72)  # so that rows are not aligned
    updates = tune(base, **FAMILY_TARGETS.get(family, {}) | CHANGES[family]).updates()
    with PretendedGpu() as gpu:
        kernels, settings = (
            backend.CudaKernels(torch.bfloat16),
            engine_settings(base, device="cuda"),
        )
        model = ModelRunner(read_model(base), settings, kernels, Quantization(4))
        model.warm_up()
        core, compiled = EngineCore(model), set(variants)
        adapter = model.pack(updates.items()).to_device(kernels)
        core.scheduler.add(Sequence(make_request(None, [1, 2], 2), model.vocab_size))
        core.scheduler.add(Sequence(make_request("a", [1, 2, 3], 2), adapter.vocab_size, adapter))
        gpu.waits.clear()
        assert len([result for _ in range(3) for result in core.step()]) == 4
        assert (gpu.waits, variants - compiled) == ([], set())
    assert "_rotate_groups" in {name for name, *_ in variants}


def pretend(computation):
    with PretendedGpu():
        computation(backend.CudaKernels(torch.float16), lambda x: x.to(GPU, torch.float16))


@pytest.mark.usefixtures("_without_running_kernels")
@pytest.mark.parametrize("vocab_size", [128, 131])
def test_a_quantized_heads_first_row_compiles_it_for_any_number(variants, vocab_size):
    pretend(computations.tied_head(FORMATS["Q6_K"], vocab_size, 512, rows=1))
    compiled = set(variants)
    with PretendedGpu():
        kernels = backend.CudaKernels(torch.float16)
        weight = kernels.to_device(kernels.pack_weight(random_weight("Q6_K", vocab_size, 512)))
        for rows in (2, 16, 17, 64, 65, 256, 257, 2048):
            x = kernels.embed(kernels.upload([0] * rows), weight)
            quantized.multiply(x, weight, x.new_empty(rows, vocab_size))
    assert variants == compiled


@pytest.mark.usefixtures("_without_running_kernels")
def test_quantized_experts_compile_for_an_adapters_replacement_too(variants):
    pretend(computations.experts((2, 32, 64), 1, [None], FORMATS["MXFP4"]))
    compiled = set(variants)
    for rows in (1, 100):
        pretend(computations.experts((2, 32, 64), 1, [None] * rows))
    assert variants == compiled

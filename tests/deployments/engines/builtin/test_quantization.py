"""Pools that quantize their base as they load it, held near to PEFT on the unquantized one."""

from dataclasses import replace

import pytest
import torch

from lorafleet_deployments.engines.builtin import calibration, model_runner
from lorafleet_deployments.engines.builtin.kernels.reference import ReferenceKernels
from lorafleet_deployments.engines.builtin.layers.linear import Linear
from lorafleet_deployments.engines.builtin.layers.swap import trace_model
from lorafleet_deployments.engines.builtin.loader import read_model
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.tuning import tune
from tests.deployments.engines.harness import answer_all, make_request, teacher_forced
from tests.models import VOCAB_SIZE, load_base, make_family_base, random_prompt
from tests.recent_families import RECENT_FAMILIES, all_linear, make_recent_base

pytestmark = pytest.mark.slow

EVERY_TOKEN = SamplingParams(logprobs=2 * VOCAB_SIZE)
CASES = [*RECENT_FAMILIES, "gpt2"]


def error(tokens, model, request):
    """Return the median step's error as a share of its log-probabilities' spread.

    Not the largest, since rounding can change a near tie between two experts.
    """
    expected = teacher_forced(model, tokens, request)
    found = torch.tensor([[logprob for _, logprob in sorted(token.top)] for token in tokens])
    return float(((found - expected).std(1) / expected.std(1)).median())


def make_any_base(folder, case):
    return (make_recent_base if case in RECENT_FAMILIES else make_family_base)(
        folder / "base", case
    )


# Not gemma4_moe, where even transformers turns noise of 1% on the weights into an error of 25%.
@pytest.mark.parametrize("case", [case for case in CASES if case != "gemma4_moe"])
async def test_answers_stay_near_pefts_and_ignore_their_batch(start, tmp_path, case):
    """These random models magnify any error, so the yardstick is what the adapter changes."""
    base = make_any_base(tmp_path, case)
    adapter = tune(base, r=4, lora_alpha=8, **all_linear(base))
    requests = [make_request(d, random_prompt(1, 40), 9, EVERY_TOKEN) for d in ("a", None)]
    errors = {}
    for quantization in ("int8", "int4"):
        engine = start(base, quantization=quantization)
        await adapter.load(engine, "a", tmp_path)
        tokens, _ = await answer_all(engine, requests)
        assert await answer_all(engine, [replace(requests[0], tenant="alone")]) == [tokens]
        errors[quantization] = error(tokens, adapter.model, requests[0])
    change = error(tokens, load_base(base), requests[0])
    assert 0.001 < errors["int8"] < change / 3
    assert errors["int8"] < errors["int4"] < change


@pytest.mark.parametrize("case", CASES)
def test_each_layers_scales_follow_its_inputs_in_transformers(tmp_path, case):
    base = make_any_base(tmp_path, case)
    model, sizes = load_base(base), {}
    for path, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, inputs, p=path: sizes.update({p: inputs}))
    with torch.no_grad():
        model(
            calibration.random_tokens(model.config.get_text_config().vocab_size)[None],
            use_cache=False,
        )
    scales = calibration.find_input_scales(read_model(base), context_length=512)
    layers = trace_model(read_model(base), ReferenceKernels()).layers
    linears = {path: layer for path, layer in layers.items() if type(layer) is Linear}
    assert linears
    for path, layer in linears.items():
        size = sizes[path][0].flatten(0, -2).norm(dim=0)
        expected = (size / size.median()).clamp(min=calibration.FLOOR).sqrt()
        torch.testing.assert_close(scales[layer._index], expected, atol=0, rtol=0.01)


async def test_what_an_adapter_replaces_is_not_quantized(start, tmp_path, base, monkeypatch):
    """With every matrix replaced, nothing is left of the pool's rounding but the KV cache's."""
    monkeypatch.setattr(model_runner, "cache_dtype", lambda settings: None)
    model = load_base(base)
    matrices = [
        name for name, each in model.named_parameters(remove_duplicate=False) if each.ndim == 2
    ]
    engine, adapter = start(base, quantization="int4"), tune(base, retrained=matrices)
    await adapter.load(engine, "a", tmp_path)
    request = make_request("a", random_prompt(0, 20), 3, EVERY_TOKEN)
    (tokens,) = await answer_all(engine, [request])
    assert error(tokens, adapter.model, request) < 1e-4


async def test_the_kv_cache_holds_twice_the_tokens(start, base):
    plain, quantized = (start(base, quantization=q, kv_cache_bytes=2**22) for q in (None, "int8"))
    assert quantized.counters()["kv_pages"] == 2 * plain.counters()["kv_pages"]


async def test_int4_finds_the_inputs_that_are_far_larger_than_the_rest(
    start, tmp_path, base, monkeypatch
):
    model = load_base(base)
    for layer in model.model.layers:  # the same function, with outliers as real models have
        layer.post_attention_layernorm.weight.data[::32] *= 100
        for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
            projection.weight.data[:, ::32] /= 100
    model.save_pretrained(tmp_path)
    for file in base.glob("token*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())

    async def measure():
        request = make_request(None, random_prompt(0, 20), 9, EVERY_TOKEN)
        (tokens,) = await answer_all(start(tmp_path, quantization="int4"), [request])
        return error(tokens, model, request)

    calibrated = await measure()
    monkeypatch.setattr(calibration, "POWER", 0)
    assert calibrated < await measure() / 2

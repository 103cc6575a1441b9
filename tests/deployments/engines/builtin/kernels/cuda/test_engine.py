"""PEFT's answers through the Triton kernels: interpreted, unless a GPU is asked for."""

from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_deployments.config import Pool
from lorafleet_deployments.engines.builtin import model_runner, support
from lorafleet_deployments.engines.builtin.kernels.cuda import device, panels
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.tuning import WINDOW, largest_error, make_featured_base, tune
from tests.deployments.engines.harness import (
    LARGEST_RATIO,
    answer_all,
    assert_matches_peft,
    error_ratio,
    load,
    make_request,
    read_updates,
    write_canonical,
)
from tests.models import VOCAB_SIZE, load_peft, make_adapter, random_prompt
from tests.quantized_bases import QLORA, make_bitsandbytes_base, make_mxfp4_base
from tests.recent_families import all_linear

pytestmark = pytest.mark.slow

PAGE_BYTES = 32 * 512
ONE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1}  # the interpreter is slow


@pytest.fixture
def _in_float32(monkeypatch):
    """No pool may ask for it, but only there must tokens equal PEFT's."""
    monkeypatch.setitem(support.DTYPES, "cuda", ("float32",))


@pytest.mark.usefixtures("_in_float32")
async def test_gives_pefts_tokens_as_adapters_change_under_one_graph(start, tmp_path, monkeypatch):
    base = make_featured_base(tmp_path / "base", "gemma2", num_key_value_heads=1)
    engine, oracles = start(base, device="cuda"), {None: load_peft(base)}
    for digest, rank in [("small", 3), ("other", 9), ("large", 17)]:
        adapter = tune(base, seed=rank, r=rank)
        await adapter.load(engine, digest, tmp_path)
        oracles[digest] = adapter.model
    monkeypatch.delattr(device.GraphPool, "capture")  # none is captured while serving
    launched = []
    for key, graph in (graphs := engine._model_runner.replayer.graphs).items():
        graphs[key] = lambda *step, key=key, graph=graph: launched.append(key) or graph(*step)
    for digests in (
        ["small", "small"],
        ["other", "small"],
        [None, "small"],
        [None, "large"],
        [None],
    ):
        requests = [
            make_request(digest, random_prompt(len(digest or "") + n, WINDOW + n), 4)
            for n, digest in enumerate(digests)
        ]
        for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
            assert_matches_peft(tokens, oracles[request.digest], request)
    assert {(8, True), (1, False)} < set(launched)
    assert sum(rows > 8 for rows, _ in launched) >= 5  # prompts too


def make_nf4_base(folder):
    plain = make_featured_base(folder / "plain", "llama", **ONE_LAYER)
    return make_bitsandbytes_base(plain, folder, llm_int8_skip_modules=[], **QLORA)


@pytest.mark.usefixtures("_in_float32")
@pytest.mark.parametrize(("make_base", "num_quantized"), [(make_nf4_base, 8), (make_mxfp4_base, 6)])
async def test_gives_pefts_tokens_on_a_quantized_checkpoint(
    start, tmp_path, monkeypatch, make_base, num_quantized
):
    base = make_base(tmp_path)
    monkeypatch.setattr(panels, "pack", pack := Mock(wraps=panels.pack))
    engine = start(base.folder, device="cuda")
    assert pack.call_count == num_quantized

    targets = all_linear(base.dequantized)
    adapter = tune(base.dequantized, use_dora=not targets["target_parameters"], **targets)
    await adapter.load(engine, "a", tmp_path)
    oracles = {"a": adapter.model, None: load_peft(base.dequantized)}
    requests = [make_request(digest, random_prompt(n, 3), 2) for n, digest in enumerate(oracles)]
    for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
        assert_matches_peft(tokens, oracles[request.digest], request)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
async def test_quantizing_at_load_costs_about_what_it_does_on_a_cpu(start, tmp_path, quantization):
    base = make_featured_base(tmp_path / "base", "llama", **ONE_LAYER)
    adapter, errors = tune(base), {}
    request = make_request("a", random_prompt(0, 5), 1, SamplingParams(logprobs=VOCAB_SIZE))
    for hardware, dtype in [("cpu", "float32"), ("cuda", "float16")]:
        engine = start(base, device=hardware, dtype=dtype, quantization=quantization)
        await adapter.load(engine, "a", tmp_path)
        [tokens] = await answer_all(engine, [request])
        errors[hardware] = largest_error(tokens, adapter.model, request)
    assert 0.25 < errors["cuda"] / errors["cpu"] < 1.25


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_a_cuda_pool_is_exact_in_16_bits(tmp_path, dtype):
    from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels

    base = make_featured_base(tmp_path / "base", "llama", **ONE_LAYER)
    folder = make_adapter(base, tmp_path / "adapter", seed=1)
    pool = Pool(name="gpu", hardware="cuda", engine="builtin", dtype=dtype, kv_cache="1MiB")
    engine = ENGINES[pool.engine].start(pool.engine_settings(base, context_length=64))
    try:
        assert isinstance(engine._kernels, CudaKernels)
        assert engine._model_runner.replayer.graphs
        await load(engine, "adapter", write_canonical(read_updates(folder), folder))
        requests = [
            make_request(digest, random_prompt(0, 30), 6, SamplingParams(logprobs=20))
            for digest in ("adapter", None)
        ]
        adapted, plain = await answer_all(engine, requests)
    finally:
        await engine.close()

    def ratio(tokens, adapter):
        models = (load_peft(base, adapter, kind) for kind in (torch.float32, getattr(torch, dtype)))
        return error_ratio(tokens, requests[0], *models)

    assert max(ratio(adapted, folder), ratio(plain, None)) <= LARGEST_RATIO
    assert min(ratio(adapted, None), ratio(plain, folder)) > LARGEST_RATIO


@pytest.mark.parametrize(
    ("free", "settings", "expected"),
    [
        (100, {}, (100, 0)),
        (100, {"adapter_bytes": 60 * PAGE_BYTES}, (70, 0)),
        (100, {"adapter_bytes": 600 * PAGE_BYTES}, (50, 10)),
        (100, {"adapter_bytes": 600 * PAGE_BYTES, "kv_cache_bytes": 20 * PAGE_BYTES}, (20, 16)),
        (21, {"adapter_bytes": 600 * PAGE_BYTES}, (16, 1)),  # a context takes 16
        (100, {"kv_cache_bytes": 101 * PAGE_BYTES}, None),
        (16, {"adapter_bytes": 10 * PAGE_BYTES}, None),
    ],
)
async def test_the_cache_and_the_slots_share_the_device(
    start, monkeypatch, base, free, settings, expected
):
    monkeypatch.setattr(device, "memory", lambda: (1000 * PAGE_BYTES, (900 - free) * PAGE_BYTES))
    monkeypatch.setattr(model_runner.ModelRunner, "warm_up", lambda _: None)
    settings = settings | {"device": "cuda", "dtype": "float16", "slots": 10}
    if expected:
        limits = start(base, **settings).limits
        assert (limits.kv_tokens / 32, limits.slot_bytes / PAGE_BYTES) == expected
    else:
        with pytest.raises(ConfigurationError, match="Lower context_length"):
            start(base, **settings)


async def test_a_load_that_finds_no_room_leaves_the_engine_well(start, tmp_path, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    base = make_featured_base(tmp_path / "base", "llama", **ONE_LAYER)
    engine = start(base, device="cuda", dtype="float16")
    monkeypatch.setattr(device.CopyStream, "copy", run_out)
    with pytest.raises(UnavailableError, match="no room"):
        await tune(base).load(engine, "a", tmp_path)
    assert engine.counters()["loaded_adapters"] == 0
    assert await answer_all(engine, [make_request(None, [1], 1)])


async def test_refuses_a_family_that_overflows_float16(start, tmp_path):
    AutoConfig.for_model("gemma3").save_pretrained(tmp_path)
    with pytest.raises(ConfigurationError, match="Use bfloat16"):
        start(tmp_path, device="cuda", dtype="float16")

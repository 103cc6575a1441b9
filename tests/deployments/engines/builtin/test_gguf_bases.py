"""A GGUF model with every type of block, against PEFT over what the gguf package dequantizes."""

from unittest import mock

import pytest
import torch

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.loader import read_model
from lorafleet_deployments.models.files import locate_model
from lorafleet_deployments.models.quantized import QuantizedWeight
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines.builtin.tuning import assert_exact, largest_error, tune
from tests.deployments.engines.harness import TOLERANCE, answer_all, make_request
from tests.gguf_bases import make_llama, write_gguf
from tests.models import VOCAB_SIZE, load_base, random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("gguf_folders")]

EVERY_TOKEN = SamplingParams(logprobs=VOCAB_SIZE)


def locate(folder, settings, tensors):
    return locate_model(str(write_gguf(folder / "tiny.gguf", settings, tensors)))[0]


@pytest.mark.parametrize("is_tied", [False, True])
async def test_gives_pefts_answers_over_the_dequantized_weights(start, tmp_path, is_tied):
    twin = tmp_path / "twin"
    engine = start(locate(tmp_path, *make_llama(twin, tie_word_embeddings=is_tied)))
    oracles = {None: load_base(twin)}
    for seed, digest in enumerate(["lora", "dora"]):
        adapter = tune(twin, seed, lora_alpha=2, use_dora=digest == "dora")
        await adapter.load(engine, digest, tmp_path)
        oracles[digest] = adapter.model
    requests = [
        make_request(d, random_prompt(n, 30 + n), 3, EVERY_TOKEN) for n, d in enumerate(oracles)
    ]
    for request, tokens in zip(requests, await answer_all(engine, requests), strict=True):
        assert_exact(tokens, oracles[request.digest], request)


async def test_a_file_with_two_rows_swapped_answers_otherwise(start, tmp_path):
    settings, tensors = make_llama(tmp_path / "twin")
    rows, _ = tensors["blk.0.attn_k.weight"]
    rows[[0, 1]] = rows[[1, 0]]
    request = make_request(None, random_prompt(0, 30), 3, EVERY_TOKEN)
    [tokens] = await answer_all(start(locate(tmp_path, settings, tensors)), [request])
    assert largest_error(tokens, load_base(tmp_path / "twin"), request) > 10 * TOLERANCE


def test_no_weight_is_widened_as_it_loads(tmp_path):
    folder = locate(tmp_path, *make_llama(tmp_path / "twin", tie_word_embeddings=True))
    with mock.patch.object(QuantizedWeight, "dequantize", side_effect=AssertionError):
        assert isinstance(read_model(folder).lm_head.weight.weight, QuantizedWeight)


@pytest.mark.parametrize(("kind", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
async def test_a_16_bit_file_is_not_widened_for_its_norms(start, tmp_path, kind, dtype):
    twin = tmp_path / "twin"
    settings, tensors = make_llama(twin, dict.fromkeys(("proj", "tokens", "head"), kind))
    oracle = load_base(twin)
    norm = oracle.model.norm.weight.data.mul_(1.003)  # which 16 bits do not hold
    tensors["output_norm.weight"][0][:] = norm.view(torch.uint8).numpy()
    model = read_model(folder := locate(tmp_path, settings, tensors))
    assert model.lm_head.weight.dtype == dtype
    assert torch.equal(model.model.norm.weight, norm)
    request = make_request(None, random_prompt(0, 30), 3, EVERY_TOKEN)
    assert_exact(*await answer_all(start(folder), [request]), oracle, request)


def test_tensors_that_do_not_fit_the_settings_are_named(tmp_path):
    settings, tensors = make_llama(tmp_path / "twin")
    with pytest.raises(ConfigurationError, match=r"mlp\.down_proj.*shape"):
        read_model(locate(tmp_path, settings | {"llama.feed_forward_length": 96}, tensors))

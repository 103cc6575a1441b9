"""The files that a push makes from a state dict, read back by safetensors itself."""

import json
import random
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load

import lorafleet
from lorafleet._safetensors import SafetensorsStream

CONFIG = {"r": 4, "target_modules": {"v_proj", "q_proj"}}
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
DTYPES += [torch.int64, torch.uint8, torch.bool]


def read_back(tensors, chunk_bytes=1 << 20):
    stream = SafetensorsStream(tensors)
    chunks = list(stream.chunks(chunk_bytes))
    assert sum(map(len, chunks)) == stream.size_bytes
    assert all(len(chunk) == chunk_bytes for chunk in chunks[:-1])
    assert 0 < len(chunks[-1]) <= chunk_bytes
    return load(b"".join(chunks))


def random_tensor(rng):
    shape = [rng.choice([0, 1, 1, 2, 5, 9]) for _ in range(rng.randrange(4))]
    tensor = (4 * torch.rand(shape)).to(rng.choice(DTYPES))
    if shape and rng.random() < 0.6:
        views = [tensor.transpose(0, -1), tensor[..., 1::2], tensor[1:], tensor.expand(3, *shape)]
        tensor = rng.choice(views)
    return tensor.requires_grad_() if tensor.is_floating_point() and rng.random() < 0.5 else tensor


@pytest.mark.parametrize("seed", range(40))
def test_any_tensors_arrive_as_they_are(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tensors = {f'é"{number}': random_tensor(rng) for number in range(rng.randrange(12))}
    found = read_back(tensors, chunk_bytes=rng.choice([1, 8, 61, 4096]))
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name].double(), tensor.double())


@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f2", ml_dtypes.bfloat16])
def test_arrays_in_any_order_of_bytes_and_axes(dtype):
    array = np.arange(24).reshape(4, 6).astype(dtype)
    arrays = {"c": array, "f": array.T, "gaps": array[::-1, ::2], "scalar": array[1, 1]}
    found = read_back(arrays)
    assert {name: each.tolist() for name, each in found.items()} == {
        name: each.astype(float).tolist() for name, each in arrays.items()
    }
    assert found["c"].element_size() == array.itemsize


def test_tensors_made_in_inference_mode():
    with torch.inference_mode():
        tensor = torch.ones(2, 3, dtype=torch.bfloat16)
    assert torch.equal(read_back({"a": tensor})["a"], tensor)


async def test_both_clients_send_the_two_files_with_the_flag(scripted, ask):
    weights = {"a": torch.randn(600, 600)}
    await ask(lambda c: c.model("a").push(weights, config=CONFIG, labels={"step": 7}, keep=3))
    [header] = scripted.requests
    assert (header.from_memory, header.labels) == (True, {"step": "7"})
    assert [value for _, value in header.retention.ListFields()] == [3]
    config, *rest = scripted.chunks
    assert json.loads(config) == {"r": 4, "target_modules": ["q_proj", "v_proj"]}
    assert [file.size_bytes for file in header.files] == [len(config), sum(map(len, rest))]
    assert torch.equal(load(b"".join(rest))["a"], weights["a"])


def test_a_step_of_the_optimizer_during_the_upload_fails_it(scripted, client):
    weight = torch.nn.Parameter(torch.zeros(600, 600))
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight])
    with pytest.raises(lorafleet.InvalidRequestError, match="changed while it was being uploaded"):
        client.model("a").push({"a": weight}, config={}, on_progress=lambda *_: optimizer.step())
    assert sum(map(len, scripted.chunks)) < weight.nbytes


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ({"a": torch.ones(2)}, {}, "needs its config"),
        ({"a": torch.ones(2)}, {"config": "adapter_config.json"}, "needs its config"),
        ({"a": torch.ones(2)}, {"config": {"r": object()}}, "Cannot send the config"),
        ({"a": torch.ones(2)}, {"config": {}, "adapter_name": "b"}, "Leave adapter_name out"),
        ({"a": torch.ones(2, device="meta")}, {"config": {}}, "a is on the meta device"),
        ({"a": torch.ones(2).to_sparse()}, {"config": {}}, "a is sparse"),
        ({"a": SimpleNamespace(is_meta=False, ds_id=0)}, {"config": {}}, "a is sharded"),
        ({"a": torch.ones(2, dtype=torch.complex64)}, {"config": {}}, "of type complex64"),
        ({"a": np.array(["text"])}, {"config": {}}, "a is of type str"),
        ({"a": [1.0]}, {"config": {}}, "a is a list"),
        ({1: torch.ones(2)}, {"config": {}}, "keys are tensors' names"),
        (torch.nn.Linear(2, 2), {}, "Cannot push this Linear"),
        (None, {}, "Cannot push this NoneType"),
        ("hf://a/b", {"config": {}}, "only for a push from memory"),
        ("hf://a/b", {"tokenizer": object()}, "only for a push from memory"),
        ({"a": torch.ones(2)}, {"config": {}, "tokenizer": "a/b"}, "tokenizer must be one of"),
        ("hf://a/b", {"labels": {"a": None}}, "labels must be a dict of strings"),
        ("hf://a/b", {"keep": True}, "keep must be a number of versions"),
        ("hf://a/b", {"keep": lorafleet.Retention(keep_for=60)}, "keep_for must be a timedelta"),
    ],
)
def test_what_cannot_be_sent_is_refused_before_any_call(scripted, client, source, options, cause):
    with pytest.raises(lorafleet.InvalidRequestError, match=cause):
        client.model("a").push(source, **options)
    assert not scripted.requests


def test_arrays_are_pushed_without_loading_torch(scripted):
    program = """
import sys, lorafleet
model = lorafleet.Client().model("a")
assert "numpy" not in sys.modules
import numpy
model.push({"a": numpy.ones(3)}, config={})
assert not {"torch", "peft", "safetensors"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert load(scripted.chunks[1])["a"].tolist() == [1, 1, 1]

"""Canonical files made from PEFT's, and an engine's answers compared with PEFT's."""

import itertools
import json
import os
import tempfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from adapter_store.formats import canonical
from deployments.engines.contract import EngineSettings, Request, Sampling
from tests.models import CONTEXT_LENGTH, greedy

# What the conformance suite runs on. `make conformance` sets these.
TARGET = {
    "device": os.environ.get("CONFORMANCE_DEVICE", "cpu"),
    "dtype": os.environ.get("CONFORMANCE_DTYPE", "float32"),
    "tensor_parallel": int(os.environ.get("CONFORMANCE_TP", "1")),
}
TOLERANCE = 1e-3
HEADER = canonical.Header(tenant="tenant", base_fingerprint="fingerprint")
GREEDY = Sampling(logprobs=0)
_request_ids = itertools.count()


def engine_settings(base, **overrides):
    settings = {
        "device": "cpu",
        "dtype": "float32",
        "slots": 16,
        "max_rank": 64,
        "context_length": CONTEXT_LENGTH,
        "threads": 2,
    }
    return EngineSettings(model=base, **settings | overrides)


def read_updates(peft_folder):
    """PEFT's factors by module path, with each module's scale folded into B."""
    alpha = json.loads((peft_folder / "adapter_config.json").read_text())["lora_alpha"]
    tensors = load_file(peft_folder / "adapter_model.safetensors")
    updates = {}
    for name, a in tensors.items():
        if name.endswith(".lora_A.weight"):
            module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            b = tensors[name.replace("lora_A", "lora_B")]
            updates[module] = canonical.Update(a=a, b=b * (alpha / len(a)))
    return updates


def write_canonical(updates, parent, header=HEADER):
    file = Path(tempfile.mkdtemp(dir=parent)) / "adapter_model.safetensors"
    canonical.write(canonical.Adapter(header, updates), file)
    return file


async def load(engine, digest, file):
    await engine.load(digest, await engine.prepare(digest, file))


def make_request(digest, prompt, max_tokens, sampling=GREEDY, **fields):
    name = f"request-{next(_request_ids)}"
    return Request(name, HEADER.tenant, digest, tuple(prompt), max_tokens, sampling, **fields)


async def collect(stream):
    return [token async for output in stream for token in output.tokens]


def ids(tokens):
    return [token.id for token in tokens]


def assert_matches_peft(tokens, model, request):
    expected = greedy(model, request.prompt, request.max_tokens)
    assert ids(tokens) == expected.token_ids
    assert [token.logprob for token in tokens] == pytest.approx(expected.logprobs, abs=TOLERANCE)

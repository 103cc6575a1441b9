"""Canonical files made from PEFT's, and an engine's answers compared with PEFT's."""

import asyncio
import itertools
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.numpy import load_file

from lorafleet_cluster.environment import NO_TELEMETRY
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.protocol import EngineRequest, EngineSettings, SamplingParams
from lorafleet_store.tensors import canonical
from lorafleet_store.tensors.module_update import ModuleUpdate
from tests.models import CONTEXT_LENGTH, load_peft

# What the conformance suite runs on. `make conformance` sets these.
_device = os.environ.get("CONFORMANCE_DEVICE") or "cpu"
TARGET = {
    "device": _device,
    "dtype": os.environ.get("CONFORMANCE_DTYPE") or HARDWARE[_device].dtypes[0],
    "tensor_parallel": int(os.environ.get("CONFORMANCE_TP") or 1),
}
IS_16_BIT = TARGET["dtype"] != "float32"
TOLERANCE = 1e-3
LARGEST_RATIO = 2  # in 16 bits, of the engine's error to PEFT's own
error_ratios = []  # each one measured, for the run's summary
HEADER = canonical.CanonicalHeader(tenant="tenant", base_fingerprint="fingerprint")
# In 16 bits two errors are compared, and the alternatives steady them in a short answer.
GREEDY = SamplingParams(logprobs=20 if IS_16_BIT else 0)
_checks = tempfile.TemporaryDirectory(prefix="lorafleet-checks-")
_request_ids = itertools.count()


def engine_settings(base, **overrides):
    settings = {
        "device": "cpu",
        "dtype": "float32",
        "slots": 16,
        "max_rank": 64,
        "context_length": CONTEXT_LENGTH,
        "threads": 2,
        "checks_dir": Path(_checks.name),
    }
    return EngineSettings(model=base, **settings | overrides)


def vllm_variables():
    """A context. An engine sets variables for vLLM, which later tests must not inherit."""
    plugin = {"LORAFLEET_VLLM_CPU": "1"} if TARGET["device"] == "cpu" else {}
    return mock.patch.dict(os.environ, NO_TELEMETRY | plugin)


class SharedEngine:
    """vLLM is slow to start and takes a whole device, so many tests share one engine.

    A test that ends it goes last, or the next test pays for another.
    """

    def __init__(self, start, settings, adapters):
        self._start, self._settings, self._adapters = start, settings, adapters
        self._engine = None

    async def get(self):
        if not self._engine:
            self._engine = await asyncio.to_thread(self._start, self._settings)
            for digest, folder in self._adapters.items():
                await load(self._engine, digest, write_canonical(read_updates(folder), folder))
        return self._engine

    async def close(self):
        engine, self._engine = self._engine, None
        if engine:
            await engine.close()


def read_updates(peft_folder):
    """PEFT's factors by module path, with each module's scale folded into B."""
    alpha = json.loads((peft_folder / "adapter_config.json").read_text())["lora_alpha"]
    tensors = load_file(peft_folder / "adapter_model.safetensors")
    updates = {}
    for name, a in tensors.items():
        if name.endswith(".lora_A.weight"):
            module = name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            b = tensors[name.replace("lora_A", "lora_B")]
            updates[module] = ModuleUpdate(a=a, b=b * (alpha / len(a)))
    return updates


def write_canonical(updates, parent, header=HEADER):
    file = Path(tempfile.mkdtemp(dir=parent)) / "adapter_model.safetensors"
    canonical.write_canonical(header, updates.items(), file)
    return file


async def load(engine, digest, file):
    await engine.load(digest, await engine.prepare(digest, file))


def make_request(digest, prompt, max_tokens, sampling=GREEDY, **fields):
    name = f"request-{next(_request_ids)}"
    return EngineRequest(name, HEADER.tenant, digest, tuple(prompt), max_tokens, sampling, **fields)


async def collect(stream):
    return [token async for output in stream for token in output.tokens]


async def answer_all(engine, requests):
    return await asyncio.gather(*(collect(engine.generate(request)) for request in requests))


def ids(tokens):
    return [token.id for token in tokens]


def assert_matches_peft(tokens, model, request):
    """It is PEFT's greedy answer if each token is PEFT's likeliest, given those before it."""
    assert len(tokens) == request.max_tokens
    logprobs, token_ids = teacher_forced(model, tokens, request).max(-1)
    assert ids(tokens) == token_ids.tolist()
    assert [token.logprob for token in tokens] == pytest.approx(logprobs.tolist(), abs=TOLERANCE)


@torch.inference_mode()
def teacher_forced(model, tokens, request):
    """The model's log-probabilities at each place in the answer, given the tokens before it."""
    logits = model(torch.tensor([[*request.prompt, *ids(tokens)[:-1]]])).logits[0]
    return logits[-len(tokens) :].float().log_softmax(-1)


class Oracle:
    """What exact means at the target's precision."""

    def __init__(self, base, adapter=None, load_model=load_peft):
        self.model = load_model(base, adapter)
        if IS_16_BIT:
            self._rounded = load_model(base, adapter, getattr(torch, TARGET["dtype"]))

    def assert_greedy(self, tokens, request):
        if not IS_16_BIT:
            assert_matches_peft(tokens, self.model, request)
            return
        # Rounding may swap two near-equal tokens, so follow the engine's own choice.
        assert len(tokens) == request.max_tokens
        assert all(token.logprob == token.top[0][1] for token in tokens)
        self.assert_logprobs(tokens, request)

    def assert_logprobs(self, tokens, request):
        if IS_16_BIT:
            error_ratios.append(ratio := error_ratio(tokens, request, self.model, self._rounded))
            assert ratio <= LARGEST_RATIO, f"The error is {ratio:.2f} times PEFT's own."
        else:
            logprobs, expected = _paired(tokens, request, self.model)
            assert logprobs.tolist() == pytest.approx(expected.tolist(), abs=TOLERANCE)


def error_ratio(tokens, request, model, rounded):
    """The answer's error against a float32 model, over that of the same model in 16 bits."""
    logprobs, expected = _paired(tokens, request, model)
    _, pefts = _paired(tokens, request, rounded)
    return float((logprobs - expected).norm() / (pefts - expected).norm())


def _paired(tokens, request, model):
    """Each log-probability that the answer reports, and the model's."""
    entries = [(n, *pair) for n, t in enumerate(tokens) for pair in [(t.id, t.logprob), *t.top]]
    places, token_ids, logprobs = map(torch.tensor, zip(*entries, strict=True))
    return logprobs, teacher_forced(model, tokens, request)[places, token_ids]

import functools
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.adapter_store.formats.other_formats import producers
from tests.models import make_family_base

GEMMA = {"head_dim": 32, "pad_token_id": None, "query_pre_attn_scalar": 32}
# Other programs take some settings for granted, so these are as in the published models.
SHAPES = {
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gpt2": {"n_inner": None},
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "qwen3_moe": {"head_dim": 32, "norm_topk_prob": True},
}


@pytest.fixture(scope="session")
def produce():
    """Calls a function of `producers`."""
    if not ((producers.INSTALLED / "pins.txt").exists() or os.getenv("CI")):
        pytest.skip("needs `scripts/setup.sh producers`")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, producers.prepare) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="session")
def llama_debug():
    if not (shutil.which("llama-debug") or os.getenv("CI")):
        pytest.skip("needs `scripts/setup.sh llama.cpp`")
    return "llama-debug"


@pytest.fixture(scope="session")
def reader_of(make_reader, tmp_path_factory):
    """A reader for a float32 base of a family, so that other programs compute in float32 too."""

    @functools.cache
    def make(family, **overrides):
        folder = tmp_path_factory.mktemp(family) / "tiny"
        make_family_base(folder, family, dtype=torch.float32, **SHAPES.get(family, {}) | overrides)
        return make_reader("acme/tiny", folder)

    return make

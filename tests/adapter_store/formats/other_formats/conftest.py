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
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
# Other programs take some settings for granted, so those are as in the published models.
SHAPES = {
    "cohere": {"logit_scale": 1.0},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},  # every sixth attends globally
    "glm4": {"head_dim": 32, "pad_token_id": None},
    "gpt2": {"n_inner": None},
    "ministral3": {"pad_token_id": None},
    "olmoe": EXPERTS,
    "qwen2_moe": EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "qwen3_moe": {"head_dim": 32, "norm_topk_prob": True},
    "smollm3": {"pad_token_id": None},
}


def missing(thing):
    stop = pytest.fail if os.getenv("CI") == "true" else pytest.skip
    stop(f"needs `scripts/setup.sh {thing}`")


@pytest.fixture(scope="session")
def produce():
    """Calls a function of `producers`."""
    if not (producers.INSTALLED / "pins.txt").exists():
        missing("producers")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, producers.prepare) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="session")
def llama_debug():
    if not shutil.which("llama-debug"):
        missing("llama.cpp")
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

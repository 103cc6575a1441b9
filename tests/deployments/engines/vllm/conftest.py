import os
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.deployments.engines.harness import vllm_variables
from tests.models import make_adapter, make_base


@pytest.fixture(scope="module")
def vllm_environment():
    with vllm_variables():
        yield


@pytest.fixture(scope="module")
def forked_ranks(vllm_environment):
    """Starts two ranks without importing vLLM for each. `test_lifecycle.py` does not."""
    with mock.patch.dict(os.environ, LORAFLEET_VLLM_CPU_FORK_RANKS="1"):
        yield


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Like Mistral's own, the folder also has files in a second format, which must be ignored."""
    folder = make_base(tmp_path_factory.mktemp("base"))
    save_file(
        {"tok_embeddings.weight": np.zeros((2, 2), np.float32)}, folder / "consolidated.safetensors"
    )
    (folder / "params.json").write_text("{}")
    (folder / "tokenizer.model.v3").touch()
    return folder


@pytest.fixture(scope="session")
def folders(base, tmp_path_factory):
    names = ["bystander", "first", "second"]
    return {
        name: make_adapter(base, tmp_path_factory.mktemp(name), seed)
        for seed, name in enumerate(names)
    }

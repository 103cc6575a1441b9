"""The commands that read a base, given a GGUF file."""

import json

import pytest
import yaml

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.commands.inspect import report
from lorafleet_cluster.commands.reference import LogprobSample, ReferenceModel
from lorafleet_cluster.config import validate_config
from lorafleet_deployments.models.files import locate_model
from tests.gguf_bases import make_llama, write_gguf
from tests.models import greedy, load_peft, make_adapter

pytestmark = pytest.mark.slow


@pytest.fixture
def file(tmp_path, gguf_folders):
    model = make_llama(tmp_path / "twin", tie_word_embeddings=True)
    return write_gguf(tmp_path / "tiny.gguf", *model)


@pytest.fixture
def adapter(file, tmp_path):
    return make_adapter(tmp_path / "twin", tmp_path / "adapter", seed=1, use_dora=True)


def test_plan_counts_the_weights_at_their_size(file, cli, tmp_path):
    config = tmp_path / "fleet.yaml"
    config.write_text(yaml.safe_dump({"bases": [{"id": "a", "model": "acme/tiny:Q4_K_M"}]}))
    [pool] = json.loads(cli("plan", "--config", config, "--base", f"a={file}", "--json"))["pools"]
    assert pool["memory"]["weights"] == file.stat().st_size


async def test_inspect_names_the_engine_that_serves_it(file, adapter):
    *_, builtin, vllm = await report(str(adapter), str(file), None, ["other-base"])
    assert builtin.endswith("builtin can serve it")
    assert "does not serve GGUF files" in vllm


def test_verify_s_reference_is_peft_over_the_dequantized_weights(file, adapter, tmp_path):
    expected = greedy(load_peft(tmp_path / "twin", adapter), [5, 6], 1)
    sample = LogprobSample([5, 6], expected.token_ids, [dict.fromkeys(expected.token_ids)])
    found = ReferenceModel(locate_model(str(file))[0], adapter, "").logprobs([sample])
    assert found == pytest.approx(expected.logprobs, abs=1e-4)


@pytest.mark.parametrize("model", ["acme/tiny:Q8_0", "/models/tiny.gguf"])
def test_a_vllm_pool_is_refused(model):
    with pytest.raises(ConfigurationError, match="does not serve GGUF files"):
        validate_config({"bases": [{"model": model, "pools": [{"hardware": "cuda"}]}]})

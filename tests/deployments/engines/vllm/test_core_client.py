"""Which weights vLLM sees."""

import json

import pytest

from lorafleet_deployments.engines.vllm.core_client import hide_stray_weights
from lorafleet_deployments.models.files import WEIGHTS, WEIGHTS_INDEX


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))


def write(folder, names):
    for name in ["config.json", *names]:
        (folder / name).write_text(json.dumps({"weight_map": {"tensor": "shard.safetensors"}}))


@pytest.mark.parametrize(
    "strays", [["consolidated.safetensors"], [WEIGHTS_INDEX], [WEIGHTS_INDEX, "shard.safetensors"]]
)
def test_a_single_file_is_shown_alone(tmp_path, strays):
    write(tmp_path, [WEIGHTS, *strays])
    assert {file.resolve() for file in hide_stray_weights(tmp_path).iterdir()} == {
        tmp_path / "config.json",
        tmp_path / WEIGHTS,
    }


def test_at_the_same_path_until_the_folder_has_other_files(tmp_path):
    write(tmp_path, [WEIGHTS, "consolidated.safetensors", "generation_config.json"])
    first = hide_stray_weights(tmp_path)
    assert hide_stray_weights(tmp_path) == first
    (tmp_path / "generation_config.json").unlink()
    assert len(list(hide_stray_weights(tmp_path).iterdir())) == 2


@pytest.mark.parametrize(
    "names", [[WEIGHTS], [WEIGHTS_INDEX, "shard.safetensors", "consolidated.safetensors"]]
)
def test_a_folder_that_vllm_reads_rightly_keeps_its_path(tmp_path, names):
    write(tmp_path, names)
    assert hide_stray_weights(tmp_path) == tmp_path

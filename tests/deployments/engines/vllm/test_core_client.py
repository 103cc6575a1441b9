"""Which weights vLLM sees."""

import json

import pytest

from lorafleet_deployments.engines.vllm.core_client import hide_stray_weights
from lorafleet_deployments.models.files import WEIGHTS, WEIGHTS_INDEX


def write(folder, names):
    for name in ["config.json", *names]:
        (folder / name).write_text(json.dumps({"weight_map": {"tensor": "shard.safetensors"}}))


@pytest.mark.parametrize(
    "strays", [["consolidated.safetensors"], [WEIGHTS_INDEX], [WEIGHTS_INDEX, "shard.safetensors"]]
)
def test_a_single_file_is_shown_alone(tmp_path, strays):
    write(tmp_path, [WEIGHTS, *strays])
    with hide_stray_weights(tmp_path) as shown:
        assert {file.resolve() for file in shown.iterdir()} == {
            tmp_path / "config.json",
            tmp_path / WEIGHTS,
        }
    assert not shown.exists()
    assert (tmp_path / WEIGHTS).exists()


@pytest.mark.parametrize(
    "names", [[WEIGHTS], [WEIGHTS_INDEX, "shard.safetensors", "consolidated.safetensors"]]
)
def test_a_folder_that_vllm_reads_rightly_keeps_its_path(tmp_path, names):
    write(tmp_path, names)
    with hide_stray_weights(tmp_path) as shown:
        assert shown == tmp_path

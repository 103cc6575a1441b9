"""How many slots a pool gets."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from transformers import LlamaConfig

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.vllm.sizing import affordable_slots
from lorafleet_deployments.models.files import WEIGHTS_INDEX
from tests.deployments.engines.harness import engine_settings


@pytest.mark.parametrize(
    ("settings", "slots"),
    [
        ({"max_rank": 64}, 66),  # 40% of 56 GB, at 335 MB each
        ({"max_rank": 33}, 66),
        ({"max_rank": 8}, 128),
        ({"max_rank": 8, "max_requests": 20}, 20),
        ({"max_rank": 64, "kv_cache_bytes": 50 * 10**9}, 17),
        ({"max_rank": 64, "options": {"gpu_memory_utilization": 0.1}}, None),
        ({"max_rank": 32, "device": "hpu"}, 8),
    ],
)
def test_slots_for_an_8b_model_on_80_gb(tmp_path, monkeypatch, settings, slots):
    """A GPU's memory is declared here, since the tests have none."""
    LlamaConfig(intermediate_size=14336, num_key_value_heads=8).save_pretrained(tmp_path)
    (tmp_path / WEIGHTS_INDEX).write_text('{"weight_map": {"tensor": "layers.safetensors"}}')
    for name in ("layers", "consolidated"):  # the second is a copy in Mistral's format
        with (tmp_path / f"{name}.safetensors").open("wb") as weights:
            weights.truncate(16 * 10**9)  # sparse
    device = SimpleNamespace(total_memory=80 * 10**9)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: device)
    pool = {"device": "cuda", "dtype": "bfloat16", "slots": None} | settings
    with nullcontext() if slots else pytest.raises(ConfigurationError, match="set `slots`"):
        assert affordable_slots(engine_settings(tmp_path, **pool)) == slots

"""The built-in engine's estimate, held to a running engine."""

from dataclasses import replace

import pytest
from safetensors.torch import load_file

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.registry import ENGINES
from lorafleet_deployments.models.shape import ModelShape
from tests.deployments.engines.harness import engine_settings
from tests.models import make_base


@pytest.mark.slow
async def test_the_estimate_of_one_context_is_the_least_cache_that_starts(tmp_path):
    builtin, settings = ENGINES["builtin"], engine_settings(make_base(tmp_path), context_length=70)
    estimate = builtin.estimate_memory(settings, ModelShape.read(tmp_path), None)
    stored = load_file(tmp_path / "model.safetensors").values()
    assert estimate.checkpoint == sum(tensor.nbytes for tensor in stored)

    with pytest.raises(ConfigurationError, match="one context"):
        builtin.start(replace(settings, kv_cache_bytes=estimate.context - 1))
    engine = builtin.start(replace(settings, kv_cache_bytes=estimate.context))
    await engine.close()
    assert engine.limits.kv_tokens >= 70

import asyncio

import pytest

from lorafleet_deployments.engines.vllm.engine import VllmEngine
from tests.deployments.engines import harness
from tests.models import FAMILY_TARGETS, load_peft, make_adapter, make_family_base, random_prompt

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["gpt2", "phi3"])
async def test_lora_on_fused_layers_gives_pefts_answers(family, vllm_environment, tmp_path):
    # GPT-2's usual activation is C++ that the CPU plugin does not have.
    base = make_family_base(tmp_path / "base", family, activation_function="relu")
    adapter = make_adapter(base, tmp_path / "adapter", 1, **FAMILY_TARGETS[family])
    file = harness.write_canonical(harness.read_updates(adapter), tmp_path)
    engine = await asyncio.to_thread(VllmEngine, harness.engine_settings(base, slots=1, threads=1))
    try:
        await harness.load(engine, "fused", file)
        requests = [harness.make_request(each, random_prompt(0, 9), 4) for each in ("fused", None)]
        answers = await harness.answer_all(engine, requests)
    finally:
        await engine.close()
    for request, tokens in zip(requests, answers, strict=True):
        harness.assert_matches_peft(tokens, load_peft(base, request.digest and adapter), request)

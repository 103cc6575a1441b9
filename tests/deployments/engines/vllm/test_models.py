"""The models that the engine registers with vLLM, on one rank."""

import asyncio
from dataclasses import replace

import pytest
import pytest_asyncio

from lorafleet.errors import UnavailableError
from lorafleet_deployments.engines.vllm.engine import VllmEngine
from lorafleet_deployments.protocol import SamplingParams
from tests.deployments.engines import harness
from tests.deployments.engines.builtin.tuning import tune
from tests.deployments.engines.vllm.processes import vllm_processes
from tests.models import FAMILY_TARGETS, load_peft, make_adapter, make_family_base, random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

# GPT-2's head is tied to its embedding.
LORA_ON = {"gpt2": {"embedding": "wte", "head": "lm_head"}, "phi3": {"embedding": "embed_tokens"}}


@pytest.fixture(scope="module", params=["gpt2", "phi3"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    # GPT-2's usual activation is C++ that the CPU plugin does not have.
    return make_family_base(tmp_path_factory.mktemp(family), family, activation_function="relu")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(base, family, vllm_environment):
    settings = harness.engine_settings(base, slots=3, threads=1, lora_on=frozenset(LORA_ON[family]))
    engine = await asyncio.to_thread(VllmEngine, settings)
    yield engine
    await engine.close()


async def test_lora_on_fused_layers_gives_pefts_answers(engine, base, family, tmp_path):
    adapter = make_adapter(base, tmp_path / "adapter", 1, **FAMILY_TARGETS[family])
    file = harness.write_canonical(harness.read_updates(adapter), tmp_path)
    await harness.load(engine, "fused", file)
    requests = [harness.make_request(each, random_prompt(0, 9), 4) for each in ("fused", None)]
    for request, tokens in zip(requests, await harness.answer_all(engine, requests), strict=True):
        harness.assert_matches_peft(tokens, load_peft(base, request.digest and adapter), request)


async def test_lora_on_the_embedding_gives_pefts_answers_in_a_batch(engine, base, family, tmp_path):
    """Phi-3 runs from transformers' own definition, as Llama does."""
    targets = [*LORA_ON[family].values()]
    tunes = {f"ends-{seed}": tune(base, seed, target_modules=targets) for seed in range(2)}
    for name, tuned in tunes.items():
        await tuned.load(engine, name, tmp_path)
    requests = [harness.make_request(name, random_prompt(0, 9), 8) for name in tunes]
    for request, tokens in zip(requests, await harness.answer_all(engine, requests), strict=True):
        harness.assert_matches_peft(tokens, tunes[request.digest].model, request)

    if "head" not in LORA_ON[family]:  # a prompt's log-probabilities are still given
        request = harness.make_request("ends-1", [7, 8], 1, SamplingParams(prompt_logprobs=0))
        [output] = [output async for output in engine.generate(request)]
        [logprobs] = harness.teacher_forced(
            tunes["ends-1"].model, output.prompt[1:], replace(request, prompt=(7,))
        )
        assert output.prompt[1].logprob == pytest.approx(float(logprobs[8]), abs=harness.TOLERANCE)


async def test_an_idle_engine_that_dies_fails_its_health_check(engine):
    """It goes last, and is in this file so that it needs no engine of its own."""
    await engine.check_health()
    vllm_processes()["EngineCore"].kill()
    await asyncio.wait_for(engine._core.wait_until_down(), 60)
    with pytest.raises(UnavailableError, match="has died"):
        await engine.check_health()

"""What is added to Gaudi's worker, on two real CPU workers that lack the same calls.

Its engine has a mixture of experts and no `lora_on`, so it also shows what a default pool reserves.
"""

import asyncio
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import pytest_asyncio

from lorafleet.errors import AdapterRefusedError, UnavailableError
from lorafleet_deployments.engines.vllm.engine import VllmEngine
from lorafleet_deployments.engines.vllm.translation import NonFiniteError
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_store.tensors.module_update import ModuleUpdate
from tests.deployments.engines.harness import (
    SharedEngine,
    assert_matches_peft,
    collect,
    engine_settings,
    ids,
    load,
    make_request,
    read_updates,
    write_canonical,
)
from tests.deployments.engines.vllm.processes import alive, vllm_processes
from tests.models import (
    PROJECTIONS,
    greedy,
    load_peft,
    make_adapter,
    make_family_base,
    random_prompt,
)

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

WORKER = "tests.deployments.engines.vllm.gaudi_like.GaudiLikeWorker"
STEP_TOKENS = 64


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_family_base(tmp_path_factory.mktemp("base"), "qwen3_moe")


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    attention = {"target_modules": PROJECTIONS[:4]}
    return {
        name: make_adapter(base, tmp_path_factory.mktemp(name), seed, **attention)
        for seed, name in enumerate(["first", "second", "third"])
    }


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(base, forked_ranks):
    options = {"max_num_batched_tokens": STEP_TOKENS}
    settings = engine_settings(base, slots=1, tensor_parallel=2, max_requests=8, options=options)
    shared = SharedEngine(VllmEngine, settings, {})
    with (
        mock.patch.dict(os.environ, LORAFLEET_VLLM_CPU_WORKER=WORKER),
        mock.patch.dict(HARDWARE, cpu=replace(HARDWARE["cpu"], spreads_nan=True)),
    ):
        yield await shared.get()
        await shared.close()


async def test_the_ranks_meet_at_our_file(engine):
    first, second = await engine._core.collective_rpc("meeting_place")
    assert first == second
    assert first.startswith("file://")
    assert "lorafleet-ranks-" in first


async def test_the_additions_load_and_unload(engine, base, folders, tmp_path):
    with pytest.raises(AdapterRefusedError):
        await engine.load("missing", tmp_path / "missing")
    for name, folder in folders.items():
        file = write_canonical(read_updates(folder), tmp_path)
        await load(engine, name, file)
        shutil.rmtree(file.parent)  # so it cannot have been left for the step to load
        request = make_request(name, random_prompt(seed=0, length=20), 8)
        tokens = await collect(engine.generate(request))
        assert_matches_peft(tokens, load_peft(base, folder), request)

        assert len(await engine._core.llm.list_loras()) == 1
        assert await engine._core.collective_rpc("num_host_copies") == [0, 0]
        await engine.unload(name)
        assert len(await engine._core.llm.list_loras()) == 0


async def test_only_linear_layers_take_slots(engine):
    """Slots for experts can take hundreds of gigabytes, and one for the head can crash a Gaudi."""
    layers, _ = await engine._core.collective_rpc("layers_with_slots")
    assert {name.rpartition(".")[2] for name in layers} == {"qkv_proj", "o_proj"}


async def test_one_long_prompt_is_not_taken_for_a_hang(engine):
    """The watchdog takes each step for progress, though only the last makes a token."""
    before = engine.counters()["steps"]
    await collect(engine.generate(make_request(None, random_prompt(1, 5 * STEP_TOKENS), 1)))
    assert engine.counters()["steps"] - before == 5


@pytest.mark.parametrize("place", [0, 3], ids=["in the prompt", "in the answer"])
async def test_only_the_request_that_overflows_fails_for_good(place, engine, base, tmp_path):
    """The others fail as after a replica's death, and a gateway's second attempt then succeeds."""
    model, prompt = load_peft(base), random_prompt(seed=2, length=4)
    sequence = prompt + greedy(model, prompt, place).token_ids
    assert sequence[-1] not in sequence[:-1]
    await load(engine, "huge", write_canonical(overflowing_at(sequence[-1], model), tmp_path))
    neighbours = [make_request(None, random_prompt(seed, 9), 480) for seed in range(3)]
    streams = [engine.generate(request) for request in neighbours]
    answers = [list((await anext(stream)).tokens) for stream in streams]

    async def read(stream, tokens):
        async for output in stream:
            tokens += output.tokens

    async def fail_over(request, stream, tokens):
        with pytest.raises(UnavailableError, match="Another request overflowed"):
            await read(stream, tokens)
        rest = replace(request.after(ids(tokens)), max_tokens=len(tokens) + 20)
        assert_matches_peft(tokens + await collect(engine.generate(rest)), model, rest)

    async def overflow():
        with pytest.raises(NonFiniteError):
            await collect(engine.generate(make_request("huge", prompt, 50)))

    await asyncio.gather(overflow(), *map(fail_over, neighbours, streams, answers))
    await engine.unload("huge")


def overflowing_at(token_id, model):
    """An adapter that changes nothing, except that this one token's values are NaN."""
    decoder = model.model
    x = decoder.layers[0].input_layernorm(decoder.embed_tokens.weight[token_id]).detach().numpy()
    a = 1.5 * x / (x @ x) * np.finfo("f4").max
    return {"model.layers.0.self_attn.v_proj": ModuleUpdate(a[None], np.zeros((64, 1), "f4"))}


async def test_a_resumed_request_samples_only_after_all_of_its_output(vllm_environment):
    """Each has a prompt of 10 tokens, and the first two have made 30."""
    from lorafleet_deployments.engines.vllm.worker import count_output_as_prompt

    lengths = {"resumed with a cache hit": 40, "decoding": 40, "new": 10}
    batch = SimpleNamespace(
        req_id_to_index={name: row for row, name in enumerate(lengths)},
        num_computed_tokens_cpu=[16, 39, 0],
        num_prompt_tokens=[10, 10, 10],
    )
    count_output_as_prompt(batch, {k: SimpleNamespace(num_tokens=n) for k, n in lengths.items()})
    assert batch.num_prompt_tokens == [40, 10, 10]


async def test_closing_leaves_no_process(engine):
    processes = vllm_processes()
    assert set(processes) == {"EngineCore", "Worker_TP0", "Worker_TP1"}
    await engine.close()
    assert alive(processes.values()) == []

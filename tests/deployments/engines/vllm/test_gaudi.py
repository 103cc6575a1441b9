"""What is added to Gaudi's worker, on two real CPU workers that lack the same calls."""

import os
import shutil
from unittest import mock

import pytest
import pytest_asyncio

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.engines.vllm.engine import VllmEngine
from tests.deployments.engines.harness import (
    SharedEngine,
    assert_matches_peft,
    collect,
    engine_settings,
    load,
    make_request,
    read_updates,
    write_canonical,
)
from tests.deployments.engines.vllm.processes import alive, vllm_processes
from tests.models import load_peft, random_prompt

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

WORKER = "tests.deployments.engines.vllm.gaudi_like.GaudiLikeWorker"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(base, forked_ranks):
    shared = SharedEngine(VllmEngine, engine_settings(base, slots=1, tensor_parallel=2), {})
    with mock.patch.dict(os.environ, LORAFLEET_VLLM_CPU_WORKER=WORKER):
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
        await engine.unload(name)
        assert len(await engine._core.llm.list_loras()) == 0


async def test_closing_leaves_no_process(engine):
    processes = vllm_processes()
    assert set(processes) == {"EngineCore", "Worker_TP0", "Worker_TP1"}
    await engine.close()
    assert alive(processes.values()) == []

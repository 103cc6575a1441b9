import asyncio
import hashlib
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from lorafleet.errors import AdapterRefusedError, LorafleetError
from lorafleet_deployments.intake import jobs
from lorafleet_deployments.intake.jobs import run_job
from lorafleet_store.tensors import canonical

pytestmark = pytest.mark.slow

FILES = ["adapter_config.json", "adapter_model.safetensors"]
RUNAWAY = {"(.*)*(.*)*!": 2}


@pytest.fixture(params=["new", "forked"])
def run_either(request):
    """`run_job` with each kind of worker. A server starts late, so it has a test's limits."""

    async def run_forked(job):
        with closing(jobs.start_fork_server()) as server:
            return await run_job(job, fork_server=server)

    return run_job if request.param == "new" else run_forked


async def test_an_upload_becomes_a_canonical_file(job, save_adapter):
    save_adapter(job.folder / "checkpoint-7")
    (job.folder / "training_args.bin").write_bytes(b"\x80")
    result = await run_job(job)
    assert (result.content.rank, result.content.features) == (2, frozenset())
    assert result.content.digest == hashlib.sha256(job.adapter.read_bytes()).hexdigest()
    assert result.warnings == ("The adapter was taken from the subfolder 'checkpoint-7'.",)
    assert [file.removeprefix("checkpoint-7/") for file in result.files] == FILES
    adapter = canonical.CanonicalAdapter(job.adapter)
    assert adapter.header == canonical.CanonicalHeader(
        tenant="acme", base_fingerprint=job.base.fingerprint
    )
    (update,) = adapter.values()
    np.testing.assert_array_equal(update.b @ update.a, np.full((6, 4), 6))


async def test_no_worker_imports_from_the_working_directory(job, save_adapter, monkeypatch):
    save_adapter(job.folder)
    (job.folder / "chat_template.jinja").write_text("Hi")  # for which it starts a sandbox too
    for name in ("lorafleet_deployments", "json"):
        (job.folder / f"{name}.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(job.folder)
    assert (await run_job(job)).content.text.chat_template == "Hi"


async def test_a_refusal_carries_its_reason_and_writes_nothing(job, save_adapter):
    save_adapter(job.folder, init_lora_weights="loftq")
    with pytest.raises(AdapterRefusedError, match="LoftQ"):
        await run_job(job)
    assert not job.adapter.exists()


async def test_a_runaway_pattern_is_refused_in_seconds(job, save_adapter):
    save_adapter(job.folder, rank_pattern=RUNAWAY)
    with pytest.raises(AdapterRefusedError, match="rank_pattern"):
        await asyncio.wait_for(run_job(job), 30)


async def test_the_time_limit(job, save_adapter, monkeypatch):
    monkeypatch.setattr(jobs, "TIME_LIMIT_S", 1)
    save_adapter(job.folder, rank_pattern=RUNAWAY)
    with pytest.raises(AdapterRefusedError, match="limit of 1 s"):
        await run_job(job)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
async def test_the_memory_limit(job, save_adapter, monkeypatch, run_either):
    monkeypatch.setattr(jobs, "MEMORY_LIMIT_BYTES", 128 * 2**20)
    await run_either(job.model_copy(update={"folder": save_adapter(job.folder / "small")}))
    save_adapter(job.folder, lora_dropout=[[]] * 4_000_000)
    with pytest.raises(AdapterRefusedError, match="over 128 MiB of memory"):
        await run_either(job)


async def test_cancelling_kills_the_worker(job, save_adapter):
    save_adapter(job.folder, rank_pattern=RUNAWAY)
    before = set(psutil.Process().children())
    conversion = asyncio.create_task(run_job(job))
    await asyncio.sleep(0.2)
    (worker,) = set(psutil.Process().children()) - before
    cancelled_at = time.monotonic()
    conversion.cancel()
    with pytest.raises(asyncio.CancelledError):
        await conversion
    assert not worker.is_running()
    assert time.monotonic() - cancelled_at < 2  # it did not just run to its own end


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
async def test_the_fork_server_has_no_thread_for_a_fork_to_lose(job, save_adapter):
    save_adapter(job.folder)
    with closing(jobs.start_fork_server()) as server:
        await run_job(job, fork_server=server)
        assert psutil.Process(server.pid).num_threads() == 1


async def test_the_servers_own_fault_is_logged_and_not_shown(job, save_adapter, caplog, tmp_path):
    save_adapter(job.folder)
    with pytest.raises(LorafleetError, match="failed unexpectedly") as failed:
        await run_job(job.model_copy(update={"adapter": tmp_path / "missing" / "output"}))
    assert str(tmp_path) not in str(failed.value)
    assert "No such file" in caplog.text


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("worker", {"numpy", "torch", "huggingface_hub", "obstore", "redis"}),  # with `jobs`
        ("convert", {"torch", "huggingface_hub", "obstore", "redis", "jinja2", "psutil", "yaml"}),
    ],
    ids=["every job", "a conversion"],
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, lorafleet_deployments.intake.{module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert heavy.isdisjoint(imported)

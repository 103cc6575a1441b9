import asyncio
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from adapter_store.formats import canonical
from deployments.intake import job as job_module
from deployments.intake.job import Result, convert
from lorafleet.errors import AdapterRefusedError, LorafleetError

RUNAWAY = {"(.*)*(.*)*!": 2}


async def test_an_upload_becomes_a_canonical_file(job, save_adapter):
    save_adapter(job.folder / "checkpoint-7")
    (job.folder / "training_args.bin").write_bytes(b"\x80")
    assert await convert(job) == Result(
        rank=2,
        features=frozenset(),
        warnings=("The adapter was taken from the subfolder 'checkpoint-7'.",),
        files=("checkpoint-7/adapter_config.json", "checkpoint-7/adapter_model.safetensors"),
        uri=None,
    )
    adapter = canonical.Adapter(job.output)
    assert adapter.header == canonical.Header(tenant="acme", base_fingerprint=job.base.fingerprint)
    (update,) = adapter.values()
    np.testing.assert_array_equal(update.b @ update.a, np.full((6, 4), 6))


async def test_a_refusal_carries_its_reason_and_writes_nothing(job, save_adapter):
    save_adapter(job.folder, use_dora=True)
    with pytest.raises(AdapterRefusedError, match="DoRA"):
        await convert(job)
    assert not job.output.exists()


@pytest.mark.slow
async def test_a_runaway_pattern_is_refused_in_seconds(job, save_adapter):
    save_adapter(job.folder, rank_pattern=RUNAWAY)
    with pytest.raises(AdapterRefusedError, match="rank_pattern"):
        await asyncio.wait_for(convert(job), 30)


@pytest.mark.slow
async def test_the_time_limit(job, save_adapter, monkeypatch):
    monkeypatch.setattr(job_module, "TIME_LIMIT_S", 1)
    save_adapter(job.folder, rank_pattern=RUNAWAY)
    with pytest.raises(AdapterRefusedError, match="limit of 1 s"):
        await convert(job)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
async def test_the_memory_limit(job, save_adapter, monkeypatch):
    monkeypatch.setattr(job_module, "MEMORY_LIMIT_BYTES", 128 * 2**20)
    await convert(job.model_copy(update={"folder": save_adapter(job.folder / "small")}))
    save_adapter(job.folder, rank=4_000_000)
    with pytest.raises(AdapterRefusedError, match="over 128 MiB of memory"):
        await convert(job)


async def test_cancelling_kills_the_worker(job, save_adapter):
    save_adapter(job.folder, rank_pattern=RUNAWAY)
    before = set(psutil.Process().children())
    conversion = asyncio.create_task(convert(job))
    await asyncio.sleep(0.2)
    (worker,) = set(psutil.Process().children()) - before
    cancelled_at = time.monotonic()
    conversion.cancel()
    with pytest.raises(asyncio.CancelledError):
        await conversion
    assert not worker.is_running()
    assert time.monotonic() - cancelled_at < 2  # it did not just run to its own end


async def test_the_servers_own_fault_is_logged_and_not_shown(job, save_adapter, caplog, tmp_path):
    save_adapter(job.folder)
    with pytest.raises(LorafleetError, match="failed unexpectedly") as failed:
        await convert(job.model_copy(update={"output": tmp_path / "missing" / "output"}))
    assert str(tmp_path) not in str(failed.value)
    assert "No such file" in caplog.text


@pytest.mark.parametrize(
    ("module", "heavy"), [("job", "numpy"), ("worker", "torch"), ("worker", "huggingface_hub")]
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, deployments.intake.{module}; assert {heavy!r} not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

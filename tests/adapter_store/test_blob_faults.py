"""A blob store that is silent, down or full, and what a killed process leaves on a disk."""

import asyncio
import os
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from adapter_store import transfers
from adapter_store.blobs import Blobs
from adapter_store.scratch import scratch_folder
from lorafleet.errors import UnavailableError
from tests import s3
from tests.disk import full_disk
from tests.fleet import free_ports

pytestmark = pytest.mark.slow

LARGE = random.Random(0).randbytes(2 * transfers.PART_BYTES + 1)
SMALL = b"small"


class Proxy:
    """Falls silent on any connection that carries more than `limit` bytes one way."""

    def __init__(self, port):
        self.port, self.limit = port, None
        self.has_stalled, self.is_mended = asyncio.Event(), asyncio.Event()

    def mend(self):
        self.limit = None
        self.is_mended.set()

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        carried = 0
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                carried += len(data) * (self.limit is not None)
                if self.limit is not None and carried > self.limit:
                    self.has_stalled.set()
                    await self.is_mended.wait()
                writer.write(data)
                await writer.drain()
        writer.close()


@pytest.fixture
async def proxied(s3_options, tmp_path):
    proxy = Proxy(int(s3_options["endpoint"].rpartition(":")[2]))
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
    endpoint = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    yield proxy, Blobs(f"s3://{s3.BUCKET}/{tmp_path.name}", s3_options | {"endpoint": endpoint})
    server.close()


@pytest.fixture
def files(tmp_path):
    for name, data in [("large", LARGE), ("small", SMALL)]:
        (tmp_path / name).write_bytes(data)
    return tmp_path / "large", tmp_path / "small", tmp_path / "copy"


@pytest.mark.parametrize("limit", [0, 2 << 20], ids=["at once", "midway"])
async def test_a_silent_store_fails_each_call_until_it_is_back(proxied, files, monkeypatch, limit):
    (proxy, blobs), (large, small, copy) = proxied, files
    digest, proxy.limit = await blobs.put("area", large), limit
    calls = [blobs.put("area", large), blobs.fetch("area", digest, copy)]
    if not limit:
        calls += [blobs.put("area", small), blobs.sizes("area"), blobs.delete("area", ["other"])]
    with monkeypatch.context() as patch:
        patch.setattr(transfers, "SILENCE_S", 0.5)
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, UnavailableError)
            assert "it stopped answering" in str(error)
    proxy.mend()
    await blobs.fetch("area", await blobs.put("area", large), copy)
    assert copy.read_bytes() == LARGE


async def test_slow_fetches_hold_up_no_other(proxied, files, tmp_path):
    (proxy, blobs), (large, small, copy) = proxied, files
    slow, quick, proxy.limit = await blobs.put("a", large), await blobs.put("a", small), 1 << 16
    held = [asyncio.create_task(blobs.fetch("a", slow, tmp_path / str(n))) for n in range(8)]
    await proxy.has_stalled.wait()
    await blobs.fetch("a", quick, copy)
    assert (copy.read_bytes(), [task for task in held if task.done()]) == (SMALL, [])
    proxy.mend()
    await asyncio.gather(*held)


async def test_a_store_that_is_down_is_not_taken_for_lost_data(files):
    endpoint = f"http://127.0.0.1:{free_ports(1)[0]}"
    blobs = Blobs("s3://bucket", {"endpoint": endpoint, "skip_signature": "true"})
    with pytest.raises(UnavailableError, match="could not fetch a file: Connection refused"):
        await blobs.fetch("area", "0" * 64, files[2])


async def test_a_full_folder_spoils_no_good_copy(files, tmp_path):
    blobs, (large, small, copy) = Blobs(str(tmp_path / "blobs")), files
    digest = await blobs.put("area", large)
    with full_disk():
        with pytest.raises(UnavailableError, match="could not store a file: File too large"):
            await blobs.put("area", large)
        await blobs.put("area", small)
    await blobs.fetch("area", digest, copy)
    await blobs.put("area", large)


@pytest.mark.parametrize("which", [0, 1], ids=["while writing", "on closing"])
async def test_a_full_disk_is_not_blamed_on_the_store(files, tmp_path, which):
    blobs = Blobs(str(tmp_path / "blobs"))
    with pytest.raises(UnavailableError, match=r"no room on disk .* No space left on device"):
        await blobs.fetch("area", await blobs.put("area", files[which]), Path("/dev/full"))


async def test_a_half_written_blob_goes_once_its_writer_must_be_dead(tmp_path):
    (partial := tmp_path / "partial").mkdir()
    for name in ("old#1", "new#1"):
        (partial / name).write_bytes(SMALL)
    os.utime(partial / "old#1", (0, 0))
    await Blobs(str(tmp_path)).clear_partial()
    assert [file.name for file in partial.iterdir()] == ["new#1"]


def test_a_killed_processs_scratch_folder_goes_and_no_other(tmp_path):
    code = """if True:
        import os, pathlib, sys
        from adapter_store.scratch import scratch_folder
        with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
            (folder / "half-written").touch()
            os.kill(os.getpid(), 9)
    """
    (strangers := tmp_path / "lf-a-strangers").mkdir()
    with scratch_folder(tmp_path) as in_use:
        assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == -9
        assert len(list(tmp_path.glob("*/half-written"))) == 1
        with scratch_folder(tmp_path) as new:
            assert set(tmp_path.iterdir()) == {strangers, in_use, new}
    assert list(tmp_path.iterdir()) == [strangers]

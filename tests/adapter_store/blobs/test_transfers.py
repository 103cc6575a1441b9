"""A blob store that is silent, slow, down or full."""

import asyncio
import random
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import obstore
import pytest

from lorafleet.errors import UnavailableError
from lorafleet_store.blobs import store as blob_store
from lorafleet_store.blobs.store import BlobStore
from tests import s3
from tests.disk import full_disk
from tests.fleet import free_ports

pytestmark = pytest.mark.slow

LARGE = random.Random(0).randbytes(2 * blob_store.PART_BYTES + 1)
SMALL = b"small"


@pytest.fixture
async def proxied(s3_options, tmp_path):
    async with s3.proxied(s3_options) as (proxy, options):
        yield proxy, BlobStore(f"s3://{s3.BUCKET}/{tmp_path.name}", options)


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
        patch.setattr(blob_store, "STALL_TIMEOUT_S", 0.5)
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
    blobs = BlobStore("s3://bucket", {"endpoint": endpoint, "skip_signature": "true"})
    with pytest.raises(UnavailableError, match="could not fetch a file: Connection refused"):
        await blobs.fetch("area", "0" * 64, files[2])


async def test_a_full_folder_spoils_no_good_copy(files, tmp_path):
    blobs, (large, small, copy) = BlobStore(str(tmp_path / "blobs")), files
    digest = await blobs.put("area", large)
    with full_disk():
        with pytest.raises(UnavailableError, match="could not store a file: File too large"):
            await blobs.put("area", large)
        await blobs.put("area", small)
    await blobs.fetch("area", digest, copy)
    await blobs.put("area", large)


@pytest.mark.parametrize("which", [0, 1], ids=["while writing", "on closing"])
async def test_a_full_disk_is_not_blamed_on_the_store(files, tmp_path, which):
    blobs = BlobStore(str(tmp_path / "blobs"))
    with pytest.raises(UnavailableError, match=r"no room on disk .* No space left on device"):
        await blobs.fetch("area", await blobs.put("area", files[which]), Path("/dev/full"))


@contextmanager
def answering_writes(status):
    """Gives a store that answers with `status()` alone, as the tests' S3 cannot be made to."""

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status())
            self.send_header("ETag", "1")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            endpoint = f"http://127.0.0.1:{server.server_port}"
            yield BlobStore("s3://bucket", {"endpoint": endpoint, "skip_signature": "true"})
        finally:
            server.shutdown()


async def test_a_bucket_in_another_region():
    with answering_writes(lambda: 301) as blobs, pytest.raises(UnavailableError, match="region"):
        await blobs.write("file", SMALL)


async def test_a_limit_of_one_write_a_second_is_waited_out():
    def status():
        times.append(time.monotonic())
        return 429 if times[-1] - times[0] < 1 else 200

    times = []
    with answering_writes(status) as blobs:
        await blobs.write("file", SMALL)
    assert len(times) > 1


async def test_a_large_file_has_longer_for_its_parts_to_be_joined(files, tmp_path, monkeypatch):
    async def join_slowly(store, path, parts, **_):
        taken.extend([part async for part in parts])
        monkeypatch.setattr(loop, "time", lambda: time.monotonic() + 2 * blob_store.STALL_TIMEOUT_S)
        await asyncio.sleep(0.01)  # in which the loop acts on overdue limits

    loop, taken = asyncio.get_running_loop(), []
    monkeypatch.setattr(obstore, "put_async", join_slowly)
    monkeypatch.setattr(blob_store, "JOINED_BYTES_PER_S", len(LARGE) // 100)
    await blob_store.upload_object(None, "file", files[0])
    assert b"".join(taken) == LARGE

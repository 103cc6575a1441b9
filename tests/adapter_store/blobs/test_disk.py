"""File locks, the floor of free space, and scratch folders."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from lorafleet.errors import UnavailableError
from lorafleet_store.blobs.disk import (
    FreeSpaceError,
    reserve_space,
    scratch_folder,
    spare_bytes,
    try_lock,
)
from lorafleet_store.blobs.store import BASES, BlobStore
from tests.disk import SmallDisk

MB, GIB = 10**6, 1 << 30


def test_a_lock_has_one_holder_until_its_file_is_closed(tmp_path):
    path = tmp_path / "lock"
    with path.open("w") as second:
        with path.open("w") as first:
            assert try_lock(first)
            assert not try_lock(second)
        assert try_lock(second)


@pytest.mark.parametrize(
    ("size", "free", "spare"), [(300 * MB, 300 * MB, 240 * MB), (10**14, 3 * GIB, 2 * GIB)]
)
def test_the_floor_suits_small_disks_and_huge_ones(monkeypatch, tmp_path, size, free, spare):
    disk = SimpleNamespace(f_frsize=1, f_blocks=size, f_bavail=free)
    monkeypatch.setattr("os.statvfs", lambda _: disk)
    assert spare_bytes(tmp_path) == spare


def test_room_that_one_writer_has_claimed_is_not_anothers(tmp_path):
    with SmallDisk(tmp_path, 1000).mounted():
        with (
            reserve_space(tmp_path, 500),
            pytest.raises(FreeSpaceError),
            reserve_space(tmp_path, 500),
        ):
            pass
        with reserve_space(tmp_path, 800):
            pass


async def test_only_the_fleets_own_records_go_below_the_floor(tmp_path):
    blobs, file, copy = BlobStore(str(tmp_path / "blobs")), tmp_path / "file", tmp_path / "copy"
    file.write_bytes(bytes(450))
    digest = await blobs.put("area", file)
    with SmallDisk(tmp_path, 1000).mounted():
        calls = (
            blobs.check_free_space(1),
            blobs.put("other", file),
            blobs.fetch("area", digest, copy),
        )
        for call in calls:
            with pytest.raises(UnavailableError, match="last free space is kept"):
                await call
        await blobs.write("record", b"revoked")
        await blobs.fetch(BASES, await blobs.put(BASES, file), copy)
    assert (await blobs.read("record"), await blobs.sizes("other")) == (b"revoked", {})


@pytest.mark.slow
def test_a_killed_processs_scratch_folder_goes_and_no_other(tmp_path):
    code = """if True:
        import os, pathlib, sys
        from lorafleet_store.blobs.disk import scratch_folder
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

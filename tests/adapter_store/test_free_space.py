from types import SimpleNamespace

import pytest

from lorafleet.errors import UnavailableError
from lorafleet_store.blobs import BASES, Blobs
from lorafleet_store.free_space import FloorError, claiming, spare_bytes
from tests.disk import SmallDisk

MB, GIB = 10**6, 1 << 30


@pytest.mark.parametrize(
    ("size", "free", "spare"), [(300 * MB, 300 * MB, 240 * MB), (10**14, 3 * GIB, 2 * GIB)]
)
def test_the_floor_suits_small_disks_and_huge_ones(monkeypatch, tmp_path, size, free, spare):
    disk = SimpleNamespace(f_frsize=1, f_blocks=size, f_bavail=free)
    monkeypatch.setattr("os.statvfs", lambda _: disk)
    assert spare_bytes(tmp_path) == spare


def test_room_that_one_writer_has_claimed_is_not_anothers(tmp_path):
    with SmallDisk(tmp_path, 1000).mounted():
        with claiming(tmp_path, 500), pytest.raises(FloorError), claiming(tmp_path, 500):
            pass
        with claiming(tmp_path, 800):
            pass


async def test_only_the_fleets_own_records_go_below_the_floor(tmp_path):
    blobs, file, copy = Blobs(str(tmp_path / "blobs")), tmp_path / "file", tmp_path / "copy"
    file.write_bytes(bytes(450))
    digest = await blobs.put("area", file)
    with SmallDisk(tmp_path, 1000).mounted():
        calls = (blobs.check_room(1), blobs.put("other", file), blobs.fetch("area", digest, copy))
        for call in calls:
            with pytest.raises(UnavailableError, match="last free space is kept"):
                await call
        await blobs.write("record", b"revoked")
        await blobs.fetch(BASES, await blobs.put(BASES, file), copy)
    assert (await blobs.read("record"), await blobs.sizes("other")) == (b"revoked", {})

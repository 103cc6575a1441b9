import subprocess
import sys

import pytest

from lorafleet_deployments.intake.worker import DISK_FULL_STATUS, DISK_MARGIN_BYTES

SIZE = 10 * DISK_MARGIN_BYTES
WRITER = f"""
import sys
from pathlib import Path
from lorafleet_deployments.intake.worker import exit_if_disk_fills
from tests.disk import SmallDisk

folder, chunk = Path(sys.argv[1]), bytes(int(sys.argv[2]))
with SmallDisk(folder, {SIZE}).mounted(), exit_if_disk_fills(folder):
    for number in range({SIZE} // len(chunk)):
        (folder / str(number)).write_bytes(chunk)
"""


@pytest.mark.parametrize(
    "chunk_bytes", [DISK_MARGIN_BYTES // 8, SIZE], ids=["many files", "one write"]
)
def test_a_worker_ends_before_it_has_filled_its_disk(tmp_path, chunk_bytes):
    ended = subprocess.run([sys.executable, "-c", WRITER, tmp_path, str(chunk_bytes)], check=False)
    written = sum(file.stat().st_size for file in tmp_path.iterdir())
    for file in tmp_path.iterdir():
        file.unlink()
    assert ended.returncode == DISK_FULL_STATUS
    assert 0.5 * SIZE < written < SIZE

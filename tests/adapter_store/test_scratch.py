import subprocess
import sys

import pytest

from lorafleet_store.scratch import scratch_folder


@pytest.mark.slow
def test_a_killed_processs_scratch_folder_goes_and_no_other(tmp_path):
    code = """if True:
        import os, pathlib, sys
        from lorafleet_store.scratch import scratch_folder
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

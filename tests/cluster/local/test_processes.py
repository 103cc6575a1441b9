import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from lorafleet.errors import UnavailableError
from lorafleet_cluster.local import processes
from tests.processes import is_dead

pytestmark = pytest.mark.slow


def test_a_raylets_death_ends_the_watch_and_its_orphans_are_still_ended(tmp_path, monkeypatch):
    (program := tmp_path / "raylet").write_text("#!/bin/sh\nsleep 60 & echo $!; wait\n")
    program.chmod(0o755)
    started = processes.ProcessTree()
    with subprocess.Popen([program], stdout=subprocess.PIPE) as raylet:
        worker = psutil.Process(int(raylet.stdout.readline()))
        started.find_critical()
        monkeypatch.setattr(processes, "time", SimpleNamespace(sleep=lambda _: raylet.kill()))
        with pytest.raises(UnavailableError, match="its raylet process ended"):
            started.watch()
    assert worker.is_running()
    with started.killing_all():
        pass
    assert is_dead(worker)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_a_process_whose_parent_dies_as_soon_as_it_has_started_is_ended_too():
    with processes.ProcessTree().killing_all():
        orphaning = ["sh", "-c", "sleep 20 >/dev/null & echo $!"]
        orphan = psutil.Process(int(subprocess.check_output(orphaning)))
    assert is_dead(orphan)

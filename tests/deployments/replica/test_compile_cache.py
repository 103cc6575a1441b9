"""Each `pod` has an empty disk of its own, at the same path, and all share one volume."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from lorafleet_deployments.config import Pool
from lorafleet_deployments.replica.compile_cache import VARIABLES, CompileCache

KERNEL = """
import numba

@numba.njit(cache=True)
def double(x):
    return 2 * x

print(double(21), len(double.stats.cache_hits))
"""
WHERE = """
import flashinfer.jit.env, torch._inductor.runtime.cache_dir_utils as inductor, triton, vllm.envs
print(flashinfer.jit.env.FLASHINFER_CACHE_DIR, inductor.cache_dir(), triton.knobs.cache.dir)
print(vllm.envs.VLLM_CACHE_ROOT)
"""


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def pod(tmp_path, shared):
    @contextmanager
    def pod(variables=(), **settings):
        shutil.rmtree(folder := tmp_path / "own", ignore_errors=True)
        inherited = {name: value for name, value in os.environ.items() if name not in VARIABLES}
        with mock.patch.dict(os.environ, inherited | dict(variables), clear=True):
            cache = CompileCache(shared, folder, "base", Pool(name="p", **settings))
            cache.restore()
            yield folder
            cache.save()

    return pod


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True).split()


@pytest.mark.slow
def test_a_second_pod_does_not_compile_or_save_again(pod, shared, tmp_path):
    (script := tmp_path / "kernel.py").write_text(KERNEL)
    with pod():
        assert python(script) == ["42", "0"]
    (archive,) = shared.iterdir()
    first = archive.stat().st_ino
    with pod(max_replicas=9):
        assert python(script) == ["42", "1"]
    assert [file.stat().st_ino for file in shared.iterdir()] == [first]


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("flashinfer") or os.getenv("CI")), reason="needs vLLM")
def test_the_compilers_for_a_gpu_take_the_variables(pod):
    with pod() as folder:
        places = python("-c", WHERE)[-4:]
    assert [Path(place).is_relative_to(folder) for place in places] == [True] * 4


def test_a_variable_that_the_operator_has_set_stands(pod):
    with pod({"TRITON_CACHE_DIR": "/mine"}):
        assert os.environ["TRITON_CACHE_DIR"] == "/mine"


def test_other_settings_start_afresh_and_what_is_unused_goes(pod, shared):
    with pod() as folder:
        (folder / "graph").touch()
    (old,) = shared.iterdir()
    os.utime(old, (0, 0))
    with pod(max_rank=8) as folder:
        assert list(folder.iterdir()) == []
        (folder / "graph").touch()
    (new,) = shared.iterdir()
    assert new != old


def test_nothing_is_taken_from_an_archive_that_is_cut_short(pod, shared):
    with pod() as folder:
        (folder / "a").write_bytes(bytes(10_000))
        (folder / "b").write_bytes(bytes(10_000))
    os.truncate(*shared.iterdir(), 15_000)
    with pod() as folder:
        assert list(folder.iterdir()) == []


def test_a_volume_that_cannot_be_written_costs_only_a_warning(pod, shared, caplog):
    shared.touch()
    with pod() as folder:
        (folder / "graph").touch()
    assert "will compile again" in caplog.text

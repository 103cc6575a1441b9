"""The distribution, installed away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fleet import Fleet

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not (shutil.which("uv") or os.getenv("CI")), reason="needs uv"),
]

ROOT = Path(__file__).parents[2]


def uv(*arguments):
    subprocess.run(["uv", "--quiet", *map(str, arguments)], cwd=ROOT, check=True)


@pytest.fixture
def install(tmp_path):
    """Installs what the package itself declares, at the locked versions."""

    def install(requirement):
        venv, locked = tmp_path / "venv", tmp_path / "locked.txt"
        uv("export", "--frozen", "--no-hashes", "--no-dev", "--no-emit-project", "-o", locked)
        uv("venv", "--python", sys.executable, venv)
        flags = ["--python", venv, "--constraints", locked, "--no-compile-bytecode"]
        uv("pip", "install", *flags, requirement)
        return venv / "bin"

    yield install
    shutil.rmtree(tmp_path / "venv", ignore_errors=True)


def build(project, folder):
    uv("build", "--wheel", "--out-dir", folder, project)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_serve_and_push(install, source, base, adapter, tmp_path):
    programs = install(build(ROOT, tmp_path) if source == "wheel" else f"git+file://{ROOT}")
    env = {"PYTHONDONTWRITEBYTECODE": ""}
    fleet = Fleet(tmp_path / "fleet", env=env, program=[programs / "lorafleet"])
    with fleet.serving("--model", base):
        assert fleet.cli("push", "mine", adapter).returncode == 0
        assert fleet.cli("chat", "mine", "Hello", "--max-tokens", 4).returncode == 0
        assert fleet.interrupt_another_thread() == 0


def test_the_sdk_alone(install, fleet, tmp_path):
    programs = install(build(ROOT / "sdk", tmp_path))
    code = (
        "import importlib.util as modules, lorafleet\n"
        "assert not modules.find_spec('ray') and not modules.find_spec('torch')\n"
        "print(lorafleet.Client().model('support').complete('Hi', max_tokens=1).model)"
    )
    output = subprocess.check_output([programs / "python", "-c", code], env=fleet.env, cwd=tmp_path)
    assert output == b"support@1\n"

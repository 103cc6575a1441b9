"""What the wheel installs, and the names by which the images and the chart find it."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import pytest

from lorafleet_cluster.serve.app import replica_options
from lorafleet_deployments.config import Pool
from tests.fleet import LORAFLEET
from tests.import_traps import plant_traps, sprung_traps

ROOT = Path(__file__).parents[2]
PACKAGES = {"lorafleet", "lorafleet_cluster", "lorafleet_deployments", "lorafleet_store"}


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("uv") or os.getenv("CI")), reason="needs uv")
def test_the_wheel_installs_only_our_own_names(tmp_path):
    subprocess.run(["uv", "--quiet", "build", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    with ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        files = set(wheel.namelist())
    names = {file.partition("/")[0] for file in files}
    assert {name for name in names if not name.endswith(".dist-info")} == PACKAGES
    assert {f"{package}/py.typed" for package in PACKAGES} <= files


def test_the_images_are_given_every_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    included = (ROOT / ".dockerignore").read_text().splitlines()
    assert {f"!{Path(package).parent}" for package in packages} <= set(included)


def test_the_modules_that_the_chart_names_exist():
    templates = "".join(f.read_text() for f in (ROOT / "helm/lorafleet/templates").iterdir())
    modules = re.findall(r"(?:import_path: |-m, )([\w.]+)", templates)
    assert len(modules) == 2
    assert all(map(find_spec, modules))


@pytest.mark.slow
def test_a_command_imports_nothing_from_the_working_directory(tmp_path):
    plant_traps(tmp_path)
    (tmp_path / "trace.csv").write_text("prompt_tokens,output_tokens\n5,5\n")
    flags = ["--rate", "1", "--minutes", "0.1", "--adapters", "1", "--trace", "trace.csv"]
    subprocess.run([LORAFLEET, "simulate", *flags], cwd=tmp_path, check=True, capture_output=True)
    assert sprung_traps(tmp_path) == []


def test_nor_does_a_python_that_a_replica_starts(tmp_path):
    plant_traps(tmp_path)
    command = [sys.executable, "-c", "import json"]
    variables = replica_options(Pool(name="p"))["runtime_env"]["env_vars"]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    assert sprung_traps(tmp_path) == []
    subprocess.run(command, cwd=tmp_path, env={}, check=True)
    assert sprung_traps(tmp_path)

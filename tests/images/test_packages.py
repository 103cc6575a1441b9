"""Each image's packages can be installed together, by the uv and for the Python that it names."""

import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement

from tests.helm.chart import needs
from tests.images.dockerfile import Dockerfile, copy_context

pytestmark = [pytest.mark.slow, needs("uv")]

INTELS_TORCH = "2.11.0a0+git009b5f6"  # as users of Gaudi's release 1.24.1 report it
# vllm-gaudi is not on PyPI. These are the limits that each release puts on what we share with it.
PLUGINS_LIMITS = {"v0.26.0": ["fastapi<0.137", "numba>=0.58", "numpy>=1.26", "pandas>=2.2.3"]}
# vLLM's wheel is for CUDA. Its build for no device asks for the same packages, less these.
ONLY_FOR_CUDA = ["torch", "torchaudio", "torchvision", "torchcodec", "numba", "flashinfer-python"]


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    return copy_context(tmp_path_factory.mktemp("context"))


def uv(dockerfile, context, *arguments, stdin=""):
    command = ["uv", "tool", "run", "--quiet", f"uv@{dockerfile.uv}", *map(str, arguments)]
    env = os.environ | {"UV_PYTHON_DOWNLOADS": "never"}  # it resolves for any Python with this one
    done = subprocess.run(
        command, cwd=context, env=env, input=stdin, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def export_lock(dockerfile, context):
    return uv(dockerfile, context, *shlex.split(dockerfile.find(r"uv (export .*?) (?:-o|\|) ")))


def resolve(dockerfile, context, requirements, *flags):
    """Returns each package's version."""
    flags += ("--python-version", dockerfile.python, "--python-platform", "x86_64-manylinux_2_39")
    pins = uv(dockerfile, context, "pip", "compile", "-", *flags, stdin="\n".join(requirements))
    return dict(re.findall(r"(?m)^([\w-]+)==(\S+)", pins))


@pytest.mark.parametrize("hardware", ["cpu", "cuda"])
def test_an_image_gets_only_what_is_locked(hardware, context, tmp_path):
    dockerfile = Dockerfile(hardware)
    # `--quiet` would hide what the Dockerfile has uv write to a file.
    dockerfile.text = dockerfile.text.replace("--quiet ", "")
    (locked := tmp_path / "locked.txt").write_text(export_lock(dockerfile, context))
    project = shlex.split(dockerfile.find(r"--constraints (.*?) &&"))[-1]
    versions = resolve(dockerfile, context, [project], "--constraints", locked)
    assert {"ray", "torch"} <= set(versions)
    assert ("vllm" in versions) == (hardware == "cuda")
    assert [n for n, v in versions.items() if f"\n{n}=={v}" not in locked.read_text()] == []


@pytest.mark.skipif(not (find_spec("flashinfer") or os.getenv("CI")), reason="needs vLLM")
def test_flashinfer_knows_the_command_that_fetches_its_kernels():
    """Even its dry run asks FlashInfer's index. With --help it only parses the command."""
    dockerfile = Dockerfile("cuda")
    assert "/opt/venv pip" in dockerfile.text  # which `--sm` runs, and uv's environments lack
    default = dockerfile.find(r"ARG (ARCHITECTURES=\S+)")
    step = dockerfile.find(r"flashinfer download-kernels .*")
    script = f"{default}; {shlex.quote(sys.executable)} -m {step} --help"
    done = subprocess.run(["sh", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_gaudi_image_keeps_intels_torch_and_the_locked_pydantic(context, tmp_path):
    dockerfile = Dockerfile("hpu")
    with ZipFile(tmp_path / f"torch-{INTELS_TORCH}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {INTELS_TORCH}\n"
        wheel.writestr(f"torch-{INTELS_TORCH}.dist-info/METADATA", metadata)
    pattern, release = dockerfile.find(r"\| grep '(.*?)'"), dockerfile.find(r"ARG VLLM=(\S+)")
    kept = [
        f"torch=={INTELS_TORCH}",
        *re.findall(f"(?m){pattern}.*", export_lock(dockerfile, context)),
    ]
    (config := tmp_path / "uv.toml").write_text(
        f'exclude-dependencies = [{{package = {{name = "vllm"}}, dependencies = {ONLY_FOR_CUDA}}}]'
    )
    wanted = [".", f"vllm=={release[1:]}", *PLUGINS_LIMITS[release], *kept]
    versions = resolve(
        dockerfile, context, wanted, "--find-links", tmp_path, "--config-file", config
    )
    assert [Requirement(each).name for each in kept] == ["torch", "pydantic"]
    assert versions["torch"] == INTELS_TORCH
    assert f"Ray {versions['ray']}" in (context / "docker/finish.sh").read_text()

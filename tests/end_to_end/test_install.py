"""The distribution, installed away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.fleet import Fleet, is_loopback

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not (shutil.which("uv") or os.getenv("CI")), reason="needs uv"),
]

ROOT = Path(__file__).parents[2]
AS_INSTALLED = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}


def uv(*arguments):
    subprocess.run(["uv", "--quiet", *map(str, arguments)], cwd=ROOT, check=True)


def lend_bytecode(venv):
    """Spares it compiling torch and Ray again. Python ignores any that is out of date."""
    ours = Path(sysconfig.get_path("purelib"))
    theirs = venv / ours.relative_to(sys.prefix)
    for folder, _, _ in os.walk(theirs):
        compiled = ours / Path(folder).relative_to(theirs) / "__pycache__"
        if compiled.is_dir():
            with suppress(FileExistsError):  # a wheel's own
                Path(folder, "__pycache__").symlink_to(compiled)


@contextmanager
def installed(requirement, folder):
    """Installs what the package itself declares, at the locked versions."""
    venv, locked = folder / "venv", folder / "locked.txt"
    try:
        uv("export", "--frozen", "--no-hashes", "--no-dev", "--no-emit-project", "-o", locked)
        uv("venv", "--python", sys.executable, venv)
        flags = ["--python", venv, "--constraints", locked, "--no-compile-bytecode"]
        uv("pip", "install", *flags, requirement)
        lend_bytecode(venv)
        yield venv / "bin"
    finally:
        shutil.rmtree(venv, ignore_errors=True)


def build(project, folder):
    uv("build", "--wheel", "--out-dir", folder, project)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build(ROOT, tmp_path_factory.mktemp("wheel"))


def push_and_chat(fleet, adapter):
    for command in (["push", "mine", adapter], ["chat", "mine", "Hello", "--max-tokens", 4]):
        done = fleet.cli(*command)
        assert done.returncode == 0, done.stderr


def test_the_sdk_alone(fleet, tmp_path):
    code = (
        "import importlib.util as modules, lorafleet.proxy.server\n"
        "assert not modules.find_spec('ray') and not modules.find_spec('torch')\n"
        "print(lorafleet.Client().model('support').complete('Hi', max_tokens=1).model)"
    )
    with installed(build(ROOT / "sdk", tmp_path), tmp_path) as programs:
        command = [programs / "python", "-c", code]
        output = subprocess.check_output(command, env=fleet.env | AS_INSTALLED, cwd=tmp_path)
    assert output == b"support@1\n"


@pytest.mark.skipif(not (shutil.which("strace") or os.getenv("CI")), reason="needs strace")
def test_from_a_wheel_it_serves_and_contacts_nothing(wheel, base, adapter, tmp_path):
    trace = tmp_path / "trace"
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-I", "never", "-s0", "-e", calls, "-o", trace]
    env = AS_INSTALLED | {"http_proxy": "http://127.0.0.1:9", "no_proxy": ""}
    with installed(wheel, tmp_path) as programs:
        program = programs / "lorafleet"
        fleet = Fleet(tmp_path / "fleet", env=env, program=[*strace, program], cli_program=program)
        with fleet.serving("--model", base):
            push_and_chat(fleet, adapter)
            assert fleet.press_ctrl_c() == 0
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text())
    assert len(addresses) > 50
    assert "htons(9)" not in trace.read_text()
    assert {address for address in addresses if not is_loopback(address)} == set()


def test_from_git_it_installs_the_wheel_that_serves(wheel, tmp_path):
    """The repository holds what `git add --all` would commit."""
    repository = tmp_path / "repository.git"
    git = ["git", "--git-dir", repository, "--work-tree", ROOT]
    git += ["-c", "user.name=Tester", "-c", "user.email=tester@example.test"]
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    for command in (["add", "--all"], ["commit", "--quiet", "--no-gpg-sign", "--message", "All"]):
        subprocess.run([*git, *command], cwd=ROOT, check=True)

    target = tmp_path / "installed"
    flags = ["--python", sys.executable, "--target", target, "--no-deps", "--no-compile-bytecode"]
    uv("pip", "install", *flags, f"git+file://{repository}")
    with ZipFile(wheel) as archive:
        # With the metadata, and so the dependencies and commands. An installer rewrites RECORD.
        names = [name for name in archive.namelist() if not name.endswith("/RECORD")]
        assert [name for name in names if (target / name).read_bytes() != archive.read(name)] == []
    assert {str(file.relative_to(target)) for file in target.rglob("*.py")} < set(names)

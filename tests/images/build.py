"""Runs a Dockerfile's steps in a folder, with no Docker engine. It needs root and micromamba.

The base image is Debian from debootstrap, with the images' Python from conda-forge in place of its
own. uv comes from PyPI.
"""

import argparse
import json
import os
import re
import shlex
import ssl
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from string import Template

from tests.images.dockerfile import Dockerfile, copy_context

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # Docker's default
CERTIFICATES = "/run/certificates.crt"  # the host's, which a mirror or a proxy may need
FROM_THE_HOST = ("*_proxy", "*_PROXY", "UV_*INDEX*", "PIP_*INDEX_URL")
SETTINGS = "image.json"  # in the root, what Docker would keep beside it


def sandbox(root, *, read_only):
    """The start of a command that runs in `root`, as the first process of a container."""
    command = ["bwrap", "--die-with-parent", "--unshare-pid", "--as-pid-1"]
    command += ["--ro-bind" if read_only else "--bind", root, "/", "--proc", "/proc"]
    command += ["--dev", "/dev", "--ro-bind", "/sys", "/sys"]
    for file in ("/etc/hosts", "/etc/resolv.conf"):
        command += ["--ro-bind", file, file]
    return command


class Build:
    def __init__(self, dockerfile, root, scratch):
        self.dockerfile, self.root, self.scratch = dockerfile, root, scratch
        self.settings = {"ENV": {"PATH": PATH}, "USER": "0", "WORKDIR": "/"}
        self.arguments = {}

    def run(self):
        for keyword, text in self.dockerfile.instructions:
            print(f"==> {keyword} {' '.join(text.split())}", flush=True)
            match keyword:
                case "FROM":
                    self.make_base()
                case "RUN":
                    self.run_step(text)
                case "ARG":
                    self.arguments |= self._variables(text)
                case "ENV":
                    self.settings["ENV"] |= self._variables(text)
                case "USER" | "WORKDIR":
                    self.settings[keyword] = text
                case _:
                    raise NotImplementedError(keyword)
        (self.root / SETTINGS).write_text(json.dumps(self.settings))

    def make_base(self):
        call("debootstrap", "--variant=minbase", "bookworm", self.root)
        place = ["--prefix", self.root / "opt/python", "--relocate-prefix", "/opt/python"]
        python = ["--override-channels", "-c", "conda-forge", f"python={self.dockerfile.python}"]
        call("micromamba", "create", "--yes", "--quiet", "--always-copy", *place, *python)
        target = ["--python", sys.executable, "--target", self.scratch / "uv"]
        call("uv", "pip", "install", *target, f"uv=={self.dockerfile.uv}")
        copy_context(self.scratch / "context")

    def run_step(self, text):
        command = sandbox(self.root, read_only=False)
        command += ["--ro-bind", ssl.get_default_verify_paths().cafile, CERTIFICATES]
        mount_points = [CERTIFICATES]
        while mount := re.match(r"--mount=(\S+)\s+", text):
            options = dict(option.split("=") for option in mount[1].split(","))
            source = self.scratch / ("uv/bin/uv" if "from" in options else "context")
            command += ["--ro-bind", source, options["target"]]
            mount_points.append(options["target"])
            text = text[mount.end() :]
        env = {k: v for k, v in os.environ.items() if any(fnmatch(k, p) for p in FROM_THE_HOST)}
        env |= dict.fromkeys(["SSL_CERT_FILE", "PIP_CERT", "GIT_SSL_CAINFO"], CERTIFICATES)
        env |= {"HOME": "/root"} | self.arguments | self.settings["ENV"]
        call(*command, "--chdir", self.settings["WORKDIR"], "/bin/sh", "-c", text, env=env)

        for left in (self.root / target.lstrip("/") for target in mount_points):
            left.rmdir() if left.is_dir() else left.unlink()
        (python := self.root / "usr/bin/python3").unlink(missing_ok=True)
        python.symlink_to("/opt/python/bin/python3")

    def _variables(self, text):
        pairs = (word.split("=", 1) for word in shlex.split(text))
        return {name: Template(value).substitute(self.settings["ENV"]) for name, value in pairs}


def call(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a folder that does not exist yet")
    parser.add_argument(
        "--torch-from-pypi", action="store_true", help="where PyTorch's own index is out of reach"
    )
    flags = parser.parse_args()
    dockerfile = Dockerfile("cpu")
    if flags.torch_from_pypi:  # that build brings Triton, which the image must do without
        for instruction in dockerfile.instructions:
            instruction[1] = instruction[1].replace(
                "--torch-backend cpu .", ". && uv pip uninstall --python /opt/venv triton"
            )
    flags.root.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        Build(dockerfile, flags.root.resolve(), Path(scratch)).run()


if __name__ == "__main__":
    main()

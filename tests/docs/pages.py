"""Reads the manual's pages, and runs the commands in them as they are written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]

# A test runs every other command.
NOT_RUN = {
    "starts a fleet, which `make run` has done": r"make run|.*lorafleet serve",
    "trains, as the proxy's tests do in small": r".*(lorafleet proxy|examples/reinforce)",
    "is these tests": r"make (test|quick|conformance)",
    "measures, for minutes": r"\S*python -m ",
    "needs a program that the tests do not install": r"docker|guidellm",
    "needs KubeRay's operator": r"helm (install kuberay|test)|kubectl wait",
    "needs a pod": r"kubectl (port-forward|exec|cp)|\w+=\$\(kubectl get pod",
}


class Page:
    def __init__(self, file):
        self.file, self.name = file, file.name
        self.tokens = MarkdownIt().enable("table").parse(file.read_text())

    def __repr__(self):
        return self.name

    def blocks(self, *languages):
        return [t for t in self.tokens if t.type == "fence" and t.info in languages]

    def inline(self, *kinds):
        return [c for t in self.tokens for c in t.children or () if c.type in kinds]

    @property
    def commands(self):
        return [command for block in self.blocks("sh", "console") for command in _commands(block)]

    @property
    def script(self):
        """All that can run, in the page's order, as one script for bash."""
        steps = []
        for block in self.blocks("sh", "console", "python"):
            if block.info == "python":
                steps.append(f"python -c {shlex.quote(block.content)}")
            else:
                steps += filter(_can_run, _commands(block))
        return "\n".join(step for step in steps if not re.fullmatch(r'#.*|\w+="[^"]*"', step))


def _commands(block):
    lines = block.content.replace("\\\n", "").splitlines()
    if block.info == "console":
        return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return lines


def _can_run(command):
    return not any(re.match(pattern, command) for pattern in NOT_RUN.values())


def run(script, folder, env=os.environ):
    """Stops at the first command that fails, and returns what was printed."""
    path = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    command = ["bash", "-euo", "pipefail", "-c", f"trap 'echo \"$BASH_COMMAND\" >&2' ERR\n{script}"]
    done = subprocess.run(
        command,
        cwd=folder,
        env={**env, "PATH": path},
        input="y\n",  # to a command that asks first
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


PAGES = {file.name: Page(file) for file in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}

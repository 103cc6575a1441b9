"""Reads a Dockerfile, and makes the context that Docker would give it."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Dockerfile:
    def __init__(self, hardware):
        text = (ROOT / f"docker/{hardware}.Dockerfile").read_text()
        self.text = re.sub(r"(?m)^#.*\n|\\\n", "", text)
        self.instructions = [line.split(maxsplit=1) for line in self.text.splitlines() if line]
        self.uv = self.find(r"astral-sh/uv:([\d.]+)")
        self.python = re.search(r"Python ([\d.]+),", (ROOT / "docker/finish.sh").read_text())[1]

    def find(self, pattern):
        """The pattern's group, wherever it occurs, which must be the same in each place."""
        (found,) = set(re.findall(pattern, self.text))
        return found


def copy_context(folder):
    everything, *rules = (ROOT / ".dockerignore").read_text().split()
    assert everything == "*"
    left_out = [rule.removeprefix("**/") for rule in rules if not rule.startswith("!")]
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns(*left_out))
        else:
            shutil.copy(ROOT / name, folder / name)
    return folder

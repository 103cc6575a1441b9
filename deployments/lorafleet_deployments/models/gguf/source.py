"""Tells which GGUF files a base's `model` means. It imports nothing slow."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from lorafleet.errors import ConfigurationError

MAGIC = b"GGUF"
SUFFIX = re.compile(r"(?:-(\d{5})-of-(\d{5}))?\.gguf$", re.IGNORECASE)  # with a split file's part
ON_HUB = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(:(?P<type>[\w.-]+)|/(?P<file>.+\.(?i:gguf)))")
NO_MODEL = re.compile(r"mmproj|imatrix", re.IGNORECASE)  # published beside the models
LINK_PREFIX = "lorafleet-part-"  # of the links to a model's files, in the folder that stands for it


@dataclass(frozen=True)
class HubGguf:
    """A model in a hub repository: `owner/repo:Q4_K_M`, or `owner/repo/file.gguf`."""

    repo: str
    type: str | None
    file: str | None

    @classmethod
    def parse(cls, model: str) -> Self | None:
        match = ON_HUB.fullmatch(model)
        return cls(match["repo"], match["type"], match["file"]) if match else None

    def choose(self, files: Iterable[str]) -> list[str]:
        """Returns the names of the model's parts, given those of the repository's files."""
        models = sorted({part_names(name)[0] for name in files if SUFFIX.search(name)})
        found = [name for name in models if self._means(name)]
        if len(found) == 1:
            return part_names(found[0])
        if not models:
            raise ConfigurationError(f"The repository {self.repo} has no GGUF file.")
        raise ConfigurationError(
            f"{'Several files' if found else 'No file'} of {self.repo} "
            f"{'match' if found else 'matches'} {self.type or self.file}. Name one of these, as "
            f"{self.repo}/FILE: {', '.join(found or models)}."
        )

    def _means(self, name: str) -> bool:
        if self.file:
            return name == part_names(self.file)[0]
        ending = rf"(^|[-._]){re.escape(self.type or '')}$"
        return bool(re.search(ending, stem(name), re.IGNORECASE)) and not NO_MODEL.search(name)


def names_gguf(model: str) -> bool:
    """Returns whether a base's `model` means GGUF files, and not a folder or a whole repository."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises for ~nobody)
    if SUFFIX.search(model) or ON_HUB.fullmatch(model):
        return not path.is_dir()
    try:  # Ollama keeps its files under their hashes
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, ValueError):
        return False


def stem(file: str) -> str:
    """Returns a model's name, which is that of its file without the ending."""
    return SUFFIX.sub("", PurePosixPath(file).name)


def part_names(file: str) -> list[str]:
    """Returns the names of all the parts of a model, given that of any."""
    match = SUFFIX.search(file)
    if not match or not match[1] or not int(match[2]):
        return [file]
    start, end = file[: match.start(1)], file[match.end(1) :]
    return [f"{start}{number + 1:05}{end}" for number in range(int(match[2]))]


def linked_files(folder: Path) -> list[Path]:
    """Returns the GGUF files that a folder stands for, which are none for any other folder."""
    return sorted(folder.glob(f"{LINK_PREFIX}*.gguf"))

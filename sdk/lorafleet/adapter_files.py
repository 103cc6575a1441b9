"""Which files of a trainer's output folder can matter to serving its adapter."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

WEIGHTS = (
    "adapter_model*",
    # Other formats' adapters go along so that the fleet can say which format it was given.
    "*.gguf",
    "*.tflite",
    "adapters.safetensors",
    "adapters.npz",
)
DESCRIPTIONS = (
    "adapter_config.json",
    "*.safetensors.index.json",
    "tokenizer*.json",
    "tokenizer.model",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "generation_config.json",
)


def wanted(paths: Iterable[str]) -> list[str]:
    """Chooses among relative POSIX paths, and returns the chosen ones sorted."""
    files = [
        file
        for file in map(PurePosixPath, paths)
        if _matches(file, WEIGHTS + DESCRIPTIONS) and not any(map(is_hidden, file.parts))
    ]
    at_root = [file for file in files if len(file.parts) == 1]
    # Beside finished weights, subfolders hold earlier checkpoints of the same run.
    if any(_matches(file, WEIGHTS) for file in at_root):
        files = at_root
    return sorted(map(str, files))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _matches(file: PurePosixPath, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(file.name, pattern) for pattern in patterns)

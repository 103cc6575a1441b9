"""Finds the adapter among a trainer's files, and the files that matter to serving it.

It goes by names alone, so that nothing else need be uploaded, downloaded or unpacked.
"""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from lorafleet.errors import AdapterRefusedError

ADAPTER_CONFIG = "adapter_config.json"
SHARDS = "adapter_model-*-of-*"
INDEXES = ("adapter_model.*.index.json", "model.safetensors.index.json")
# In order of preference. torchtune's own file comes before the PEFT copy that it writes beside
# it, because that copy has rows out of order for Qwen2 and for DoRA.
WEIGHTS = (
    "adapter_model.pt",
    "adapter_[0-9]*.pt",
    "adapter_model.safetensors",
    SHARDS,
    "adapter_model.bin",
    "adapters.safetensors",
    "[0-9]*_adapters.safetensors",
    "adapters.npz",
    "[0-9]*_adapters.npz",
)
# These have no fixed name and may be whole models, so they count only where there is no other.
CONVERTED = ("*.gguf", "*.tflite")
ARCHIVES = ("*.zip", "*.tar", "*.tar.*", "*.tgz")
TEXT_FILES = (
    "tokenizer*.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "generation_config.json",
)
MORE_TEMPLATES = "additional_chat_templates"  # transformers' folder for all but the default one
MODEL_CONFIG = "config.json"  # of the base, as the trainer had it
SWIFT_ARGUMENTS = "args.json"
LLAMA_FACTORY_ARGUMENTS = "training_args.yaml"
TRAINER_ARGUMENTS = (SWIFT_ARGUMENTS, LLAMA_FACTORY_ARGUMENTS)
MODELFILE = "Modelfile"  # Ollama's
DEFAULTS_FILE = "lorafleet_defaults.json"  # a pull writes it, as transformers has no file for them
RUN_FILES = (MODEL_CONFIG, *TRAINER_ARGUMENTS, MODELFILE, DEFAULTS_FILE)
# verl's two folders, side by side: one for the adapter, and one for the tokenizer and configs.
VERL_ADAPTER, VERL_TEXT = "lora_adapter", "huggingface"
# LLaMA-Factory's copies of a PiSSA adapter. Only the folder's name tells which is converted.
PISSA_CONVERTED = "pissa_converted"
PISSA_UNCONVERTED = ("pissa_init", "pissa_backup")
BY_PRODUCTS = ("ref", *PISSA_UNCONVERTED)  # `ref` is the frozen reference of DPO or GRPO
# The number in checkpoint-500/, epoch_2/, adapter_2.pt or 0000500_adapters.safetensors.
STEP = re.compile(
    r"(?:(?<=\bcheckpoint-)|(?<=\bepoch_))[0-9]{1,18}(?=/)"
    r"|(?<=\badapter_)[0-9]{1,18}(?=\.pt$)|\b[0-9]{1,18}(?=_adapters\.)"
)


def select_files(paths: Iterable[str]) -> list[str]:
    """Chooses among relative POSIX paths, and returns the chosen ones sorted: none, if no adapter.

    Raises AdapterRefusedError if there are several adapters and none is plainly the one meant.
    """
    files = [file for file in map(PurePosixPath, paths) if not any(map(is_hidden, file.parts))]
    weights = find_weights(files)
    return sorted(map(str, with_companions(weights, files))) if weights else []


def find_weights(files: list[PurePosixPath]) -> PurePosixPath | None:
    """Returns the outermost adapter, or a run's last checkpoint. Raises as `select_files` does."""
    found = _best(files, WEIGHTS) or _best(files, CONVERTED) or _best(files, ARCHIVES)
    found = [file for file in found if file.parent.name not in BY_PRODUCTS] or found
    converted = {file.parent.parent for file in found if file.parent.name == PISSA_CONVERTED}
    found = [
        file
        for file in found
        if file.parent.name == PISSA_CONVERTED or converted.isdisjoint(file.parents)
    ]
    # Beside finished weights, subfolders hold earlier checkpoints of the same run.
    folders = {file.parent for file in found}
    found = [file for file in found if folders.isdisjoint(file.parent.parents)]

    if len({STEP.sub("", str(file)) for file in found}) > 1:
        by_folder = len({file.parent for file in found}) == len(found)
        names = sorted(str(file.parent if by_folder else file) for file in found)
        raise AdapterRefusedError(
            f"There are {len(names)} adapters, in {names!r:.300}. "
            f"Push the {'subfolder' if by_folder else 'file'} of the one you mean."
        )
    return max(found, key=lambda file: list(map(int, STEP.findall(str(file)))), default=None)


def with_companions(weights: PurePosixPath, files: Iterable[PurePosixPath]) -> set[PurePosixPath]:
    """Returns a weights file, and whichever of the files are read along with it."""
    if _matches(weights, ARCHIVES):
        return {weights}
    beside: tuple[str, ...] = () if _matches(weights, CONVERTED) else (ADAPTER_CONFIG,)
    if _matches(weights, (SHARDS,)):
        beside += (SHARDS, *INDEXES)
    folders = run_folders(weights.parent)
    return {weights} | {
        file
        for file in files
        if (file.parent == weights.parent and _matches(file, beside))
        or (file.parent in folders and _matches(file, TEXT_FILES + RUN_FILES))
        or (file.parent.parent in folders and _is_named_template(file))
    }


def run_folders(folder: PurePosixPath) -> list[PurePosixPath]:
    """Returns where a trainer may have left files about this folder's adapter, nearest first."""
    beside = [folder.with_name(VERL_TEXT)] if folder.name == VERL_ADAPTER else []
    return [folder, *beside, *folder.parents]


def select_parent_files(chosen: Collection[str], above: Iterable[str]) -> list[str]:
    """Returns the files of the parent folder that the chosen ones lack.

    PEFT puts a named adapter in a subfolder, below the tokenizer that it was trained with.
    """
    if ADAPTER_CONFIG not in chosen:
        return []
    lacking = tuple(name for name in RUN_FILES if name not in chosen)
    if not any(_matches(PurePosixPath(name), TEXT_FILES) for name in chosen):
        lacking += TEXT_FILES
    return sorted(name for name in above if _matches(PurePosixPath(name), lacking))


def is_metadata_file(file: PurePosixPath) -> bool:
    """Returns whether a file is a config, an index, a tokenizer or a template."""
    return _matches(
        file, (ADAPTER_CONFIG, *INDEXES, *TEXT_FILES, *RUN_FILES)
    ) or _is_named_template(file)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _best(files: list[PurePosixPath], patterns: tuple[str, ...]) -> list[PurePosixPath]:
    """Returns each folder's matches for the first pattern that has any. Of shards, the first."""
    best: dict[PurePosixPath, list[PurePosixPath]] = {}
    for pattern in reversed(patterns):
        matching: dict[PurePosixPath, list[PurePosixPath]] = {}
        for file in files:
            if fnmatchcase(file.name, pattern):
                matching.setdefault(file.parent, []).append(file)
        for folder, found in matching.items():
            best[folder] = [min(found)] if pattern == SHARDS else found
    return [file for found in best.values() for file in found]


def _is_named_template(file: PurePosixPath) -> bool:
    return file.parent.name == MORE_TEMPLATES and file.suffix == ".jinja"


def _matches(file: PurePosixPath, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(file.name, pattern) for pattern in patterns)

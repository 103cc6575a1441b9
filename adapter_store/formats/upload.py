"""A tenant's files, with a note of which were read and of what the tenant should be told."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from adapter_store.formats.messages import SAVE_WITH_PEFT, quoted
from lorafleet.adapter_files import is_hidden
from lorafleet.errors import AdapterRefusedError

MAX_TEXT_BYTES = 64 * 2**20  # the largest tokenizers are about half of this
LFS_POINTER = b"version https://git-lfs"
# In order of preference. Only these are opened: a trainer's other files are pickles.
WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model-*.safetensors",
    "adapter_model.bin",
    "adapter_model.pt",
    "adapters.safetensors",
    "adapters.npz",
    "*.gguf",
    "*.tflite",
)
ARCHIVES = ("*.zip", "*.tar", "*.tar.*", "*.tgz")


class Upload:
    """Files go by their relative names, so that no message shows where the server keeps them."""

    def __init__(self, root: Path) -> None:
        self._root = root
        found = (
            PurePosixPath(path.relative_to(root)) for path in root.rglob("*") if path.is_file()
        )
        self.files = sorted(file for file in found if not any(map(is_hidden, file.parts)))
        self.used: set[PurePosixPath] = set()
        self.warnings: list[str] = []

    def use(self, file: PurePosixPath) -> Path:
        """The path of a file that is about to be read, once it is known to hold something."""
        path = self._root / file
        with path.open("rb") as stream:
            start = stream.read(len(LFS_POINTER))
        if not start:
            raise AdapterRefusedError(f"{quoted(str(file))} is empty. Save or copy it again.")
        if start == LFS_POINTER:
            raise AdapterRefusedError(
                f"{quoted(str(file))} is a Git LFS pointer, not the file itself. "
                "Run `git lfs pull` and push again."
            )
        self.used.add(file)
        return path

    def read_text(self, file: PurePosixPath) -> str:
        path = self.use(file)
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise AdapterRefusedError(
                f"{quoted(str(file))} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a "
                f"text file. {SAVE_WITH_PEFT}"
            )
        data = path.read_bytes()
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:
            # Windows editors save in a code page. Whatever decides an answer is either ASCII or
            # compared with the base's, so a wrong guess cannot be served.
            return data.decode("cp1252", errors="replace")

    def read_json(self, file: PurePosixPath) -> dict[str, Any]:
        try:
            value = json.loads(self.read_text(file))
        except (ValueError, RecursionError) as error:
            raise AdapterRefusedError(
                f"{quoted(str(file))} is not valid JSON ({error}). Mend it or save it again."
            ) from error
        if not isinstance(value, dict):
            raise AdapterRefusedError(f"{quoted(str(file))} is not a JSON object. {SAVE_WITH_PEFT}")
        return value

    def find_weights(self) -> PurePosixPath:
        """The root's weights, or else those of the one subfolder or of the last checkpoint."""
        found = self._best_of_each_folder(WEIGHTS) or self._best_of_each_folder(ARCHIVES)
        # An adapter's subfolders hold its checkpoints, or the reference adapter of a DPO run.
        folders = [folder for folder in found if found.keys().isdisjoint(folder.parents)]
        if not folders:
            raise AdapterRefusedError(
                "No adapter was found: there is no adapter_model.safetensors. A merged model or "
                f"an archive is not an adapter. {SAVE_WITH_PEFT}"
            )
        folder = folders[0] if len(folders) == 1 else _last_checkpoint(folders)
        if folder.parts:
            self.warnings.append(f"The adapter was taken from the subfolder {quoted(str(folder))}.")
        return found[folder]

    def _best_of_each_folder(self, patterns: tuple[str, ...]) -> dict[PurePosixPath, PurePosixPath]:
        best: dict[PurePosixPath, PurePosixPath] = {}
        for pattern in patterns:
            for file in self.files:
                if fnmatchcase(file.name, pattern):
                    best.setdefault(file.parent, file)
        return best


def _last_checkpoint(folders: list[PurePosixPath]) -> PurePosixPath:
    of_one_run = len({folder.parent for folder in folders}) == 1
    if of_one_run and all(re.fullmatch(r"checkpoint-[0-9]+", folder.name) for folder in folders):
        return max(folders, key=lambda folder: int(folder.name.removeprefix("checkpoint-")))
    raise AdapterRefusedError(
        f"There are {len(folders)} adapters, in {quoted(sorted(map(str, folders)))}. "
        "Push the subfolder of the one you mean."
    )

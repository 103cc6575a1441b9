"""A tenant's files, with a note of which were read and of what the tenant should be told."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from lorafleet.adapter_files import (
    ADAPTER_CONFIG,
    MODEL_CONFIG,
    STEP,
    TRAINER_ARGUMENTS,
    find_weights,
    is_hidden,
    is_metadata_file,
)
from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.refusals import SAVE_WITH_PEFT
from lorafleet_store.names import quoted

MAX_TEXT_BYTES = 64 * 2**20  # the largest tokenizers are about half of this
WHOLE_MODEL = {MODEL_CONFIG, "model.safetensors"}
NOT_STORED = {MODEL_CONFIG, *TRAINER_ARGUMENTS}  # a trainer's, or its script's, may hold keys
LFS_POINTER = b"version https://git-lfs"


class UploadedFiles:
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
        if file.name not in NOT_STORED:
            self.used.add(file)
        return path

    def read_bytes(self, file: PurePosixPath) -> bytes:
        path = self.use(file)
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise AdapterRefusedError(
                f"{quoted(str(file))} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a "
                f"text file. {SAVE_WITH_PEFT}"
            )
        return path.read_bytes()

    def read_text(self, file: PurePosixPath) -> str:
        data = self.read_bytes(file)
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:
            raise AdapterRefusedError(
                f"{quoted(str(file))} is not UTF-8 or UTF-16. Save it as UTF-8."
            ) from None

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
        """By the names that trainers give them. A file pushed by itself may have any name."""
        weights = find_weights(self.files)
        if weights is None:
            others = [file for file in self.files if not is_metadata_file(file)]
            names = {file.name for file in self.files}
            if len(others) != 1 or (names >= WHOLE_MODEL and ADAPTER_CONFIG not in names):
                raise AdapterRefusedError(
                    "No adapter was found: there is no adapter_model.safetensors, nor the weights "
                    f"of another known format. A merged model is not an adapter. {SAVE_WITH_PEFT}"
                )
            [weights] = others
        if weights.parent.parts:
            folder = quoted(str(weights.parent))
            self.warnings.append(f"The adapter was taken from the subfolder {folder}.")
        if STEP.search(weights.name):
            self.warnings.append(f"The adapter was taken from the snapshot {quoted(weights.name)}.")
        return weights

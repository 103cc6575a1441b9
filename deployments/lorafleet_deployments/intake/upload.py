"""The files of a push: finds the weights among them, and reads them within limits."""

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
NOT_STORED = {MODEL_CONFIG, *TRAINER_ARGUMENTS}  # they may hold a trainer's or script's secrets
LFS_POINTER = b"version https://git-lfs"


class UploadedFiles:
    """A tenant's folder, with the files that were read and the warnings that arose.

    Files go by their relative names, so that no message shows where the server keeps them.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        found = (
            PurePosixPath(path.relative_to(root)) for path in root.rglob("*") if path.is_file()
        )
        self.files = sorted(file for file in found if not any(map(is_hidden, file.parts)))
        self.used: set[PurePosixPath] = set()  # to be stored as the version's originals
        self.warnings: list[str] = []  # for the tenant

    def use(self, file: PurePosixPath) -> Path:
        """Marks a file as read and returns its path. Refuses one that is empty or in Git LFS."""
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
        """Returns a file's content, which must be within the limit for text."""
        path = self.use(file)
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise AdapterRefusedError(
                f"{quoted(str(file))} is over the limit of {MAX_TEXT_BYTES // 2**20} MiB for a "
                f"text file. {SAVE_WITH_PEFT}"
            )
        return path.read_bytes()

    def read_text(self, file: PurePosixPath) -> str:
        """Returns a file's text. It takes the same encodings as `json.loads`."""
        data = self.read_bytes(file)
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError:
            raise AdapterRefusedError(
                f"{quoted(str(file))} is not UTF-8 or UTF-16. Save it as UTF-8."
            ) from None

    def read_json(self, file: PurePosixPath) -> dict[str, Any]:
        """Returns the JSON object in a file."""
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
        """Returns the weights file, found by the names that trainers give it.

        A file that is pushed by itself may have any name.
        """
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

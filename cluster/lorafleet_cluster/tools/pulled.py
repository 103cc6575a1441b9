"""A version's files on this machine: as they were pushed, and as the fleet exports them."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from lorafleet import Model
from lorafleet.adapter_files import find_weights, run_folders
from lorafleet.errors import InvalidRequestError


class Pulled:
    def __init__(self, model: Model, scratch: Path) -> None:
        self._model = model
        self._scratch = scratch
        root, files = scratch / "original", []
        with suppress(InvalidRequestError):  # a merge has no original
            files = [PurePosixPath(file.relative_to(root)) for file in model.pull(root, "original")]
        weights = find_weights(files)
        # The weights' own folder, and then those where a trainer leaves the rest.
        self.original = [root / each for each in run_folders(weights.parent)] if weights else []

    @cached_property
    def export(self) -> Path:
        self._model.pull(self._scratch / "export", "peft")
        return self._scratch / "export"

"""Shows vLLM only the weights by which the base is pinned."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lorafleet_store.base_files import WEIGHTS, WEIGHTS_INDEX, weight_files


@contextmanager
def without_strays(folder: Path) -> Iterator[Path]:
    """vLLM prefers an index to a single file, and with no index it loads every file in sight."""
    strays = {*folder.glob("*.safetensors"), *folder.glob(WEIGHTS_INDEX)} - {folder / WEIGHTS}
    if not strays or weight_files(folder) != [WEIGHTS]:
        yield folder  # a path that stays the same keeps vLLM's compiled code
        return
    with tempfile.TemporaryDirectory(prefix="lorafleet-base-") as links:
        for file in set(folder.iterdir()) - strays:
            Path(links, file.name).symlink_to(file.resolve())
        yield Path(links)

"""A base's weights, for the few adapters that cannot be understood without them."""

from pathlib import Path

from adapter_store.records import Base


class WeightsNeededError(Exception):
    """Not a failure: the caller fetches the base's files, and starts again with them."""


class BaseWeights:
    def __init__(self, base: Base, folder: Path | None) -> None:
        self._base = base
        self._folder = folder

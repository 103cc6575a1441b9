"""The bases' files on intake's own node, fetched when an adapter first needs them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lorafleet.adapter_files import MODEL_CONFIG
from lorafleet.errors import LorafleetError
from lorafleet_deployments.pinning import open_base
from lorafleet_deployments.settings import BaseSource
from lorafleet_store.base_files import locate
from lorafleet_store.blobs import Blobs
from lorafleet_store.catalog import Catalog
from lorafleet_store.records import Base

logger = logging.getLogger(__name__)


class BaseFolders:
    def __init__(
        self, sources: Sequence[tuple[BaseSource, str | None]], catalog: Catalog, blobs: Blobs
    ) -> None:
        """Each source comes with the operator's token for it."""
        self._sources = {source.id: (source, token) for source, token in sources}
        self._catalog = catalog
        self._blobs = blobs
        self._folders: dict[str, Path] = {}
        self._configs: dict[str, Path] = {}
        self._opening: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def at_hand(self, base_id: str) -> Path | None:
        return self._folders.get(base_id)

    async def folder(self, base_id: str) -> Path:
        async with self._opening[base_id]:
            if base_id not in self._folders:
                self._folders[base_id] = await self._open(base_id)
            return self._folders[base_id]

    def config_at_hand(self, base_id: str) -> Path | None:
        return self._configs.get(base_id)

    async def config(self, base: Base) -> Path:
        """Its config.json at the pinned commit, with no download of weights."""
        source, token = self._sources[base.id]
        with _hiding_the_cause(base.id, MODEL_CONFIG):
            folder, _ = await asyncio.to_thread(
                locate, source.model, base.commit, token, with_weights=False
            )
        return self._configs.setdefault(base.id, folder / MODEL_CONFIG)

    async def _open(self, base_id: str) -> Path:
        with _hiding_the_cause(base_id, "weights"):
            _, folder = await open_base(*self._sources[base_id], self._catalog, self._blobs)
        return folder


@contextmanager
def _hiding_the_cause(base_id: str, wanted: str) -> Iterator[None]:
    try:
        yield
    except LorafleetError as error:
        logger.error("Intake could not open %s: %s", base_id, error)  # it names our paths
        raise type(error)(
            f"This adapter has to be set against the {wanted} of {base_id}, which intake could "
            "not get. The fleet's log tells its operator why."
        ) from None

"""The bases' files on intake's own node: tokenizers, and for a few adapters the weights."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lorafleet.adapter_files import MODEL_CONFIG
from lorafleet.errors import LorafleetError
from lorafleet_deployments.config import BaseSource
from lorafleet_deployments.models.files import locate_model
from lorafleet_deployments.pinning import open_base
from lorafleet_store.blobs.store import BASES, BlobStore
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.records import Base

logger = logging.getLogger(__name__)


class BaseFileCache:
    """Fetches each file when an adapter first needs it, and keeps it."""

    def __init__(
        self,
        sources: Sequence[tuple[BaseSource, str | None]],
        catalog: Catalog,
        blobs: BlobStore,
        hashes: Path,
    ) -> None:
        """Each source comes with the operator's token for it."""
        self._sources = {source.id: (source, token) for source, token in sources}
        self._catalog = catalog
        self._blobs = blobs
        self._hashes = hashes
        self._folders: dict[str, Path] = {}
        self._configs: dict[str, Path] = {}
        self._tokenizers: dict[str, bytes] = {}  # by digest
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def write_tokenizer(self, base: Base, file: Path) -> None:
        """Gives a job a copy of the base's tokenizer.json, which it may overwrite."""
        digest = base.text.tokenizer
        if digest in self._tokenizers:
            await asyncio.to_thread(file.write_bytes, self._tokenizers[digest])
        else:
            await self._blobs.fetch(BASES, digest, file)
            self._tokenizers[digest] = await asyncio.to_thread(file.read_bytes)

    def cached_folder(self, base_id: str) -> Path | None:
        return self._folders.get(base_id)

    async def folder(self, base_id: str) -> Path:
        """Returns the folder with the base's weights, downloaded and checked against its pin."""
        async with self._locks[base_id]:
            if base_id not in self._folders:
                self._folders[base_id] = await self._open(base_id)
            return self._folders[base_id]

    def cached_config(self, base_id: str) -> Path | None:
        return self._configs.get(base_id)

    async def config(self, base: Base) -> Path:
        """Returns the base's config.json at the pinned commit, without downloading weights."""
        source, token = self._sources[base.id]
        with _redact_errors(base.id, MODEL_CONFIG):
            folder, _ = await asyncio.to_thread(
                locate_model, source.model, base.commit, token, with_weights=False
            )
        return self._configs.setdefault(base.id, folder / MODEL_CONFIG)

    async def _open(self, base_id: str) -> Path:
        with _redact_errors(base_id, "weights"):
            _, folder = await open_base(
                *self._sources[base_id], self._catalog, self._blobs, self._hashes
            )
        return folder


@contextmanager
def _redact_errors(base_id: str, wanted: str) -> Iterator[None]:
    """Logs a failure to fetch a base, and gives the tenant a message without its cause."""
    try:
        yield
    except LorafleetError as error:
        logger.error("Intake could not open %s: %s", base_id, error)  # it names our paths
        raise type(error)(
            f"This adapter has to be set against the {wanted} of {base_id}, which intake could "
            "not get. The fleet's log tells its operator why."
        ) from None

"""Keeps usage in the blob store while Redis does not take it, so that it outlives its gateway."""

import logging
from collections.abc import Mapping

from pydantic import TypeAdapter, ValidationError

from lorafleet_store import custody
from lorafleet_store.blobs import Blobs
from lorafleet_store.database import Database
from lorafleet_store.usage import Account, Counts, Ledger

logger = logging.getLogger(__name__)

SPOOL = "spool"
BATCH = TypeAdapter(tuple[str, int, list[tuple[Account, Counts]]])  # a sender, a number and rows


class UsageSpool:
    def __init__(self, database: Database, store: Blobs) -> None:
        self._database = database
        self._store = store

    async def put(self, sender: str, number: int, batch: Mapping[Account, Counts]) -> None:
        """It must be its sender's last batch, or the ledger would take it for a repeat."""
        content = BATCH.dump_json((sender, number, list(batch.items())))
        await self._store.write(f"{SPOOL}/{sender}-{number}.json", content)

    async def deliver(self) -> None:
        """Records every gateway's batches. The ledger counts each once, whoever else sends it."""
        names = await self._store.sizes(SPOOL)
        if not names or not await custody.is_own(self._database, self._store):
            return
        ledger = Ledger(self._database)
        for name in names:
            if (content := await self._store.read(f"{SPOOL}/{name}")) is None:
                continue  # another gateway was quicker
            try:
                sender, number, rows = BATCH.validate_json(content)
            except ValidationError:
                logger.error("%s/%s in the blob store is damaged, and is not billed.", SPOOL, name)
                continue
            await ledger.record(sender, number, dict(rows))
            await self._store.delete(SPOOL, [name])

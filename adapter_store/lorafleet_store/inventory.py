"""Compares what the catalog names with what the blob store lists. It reads no blob."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from lorafleet_store.archive.files import missing_files
from lorafleet_store.blobs.store import BASES, TENANTS, BlobStore
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import Database, iter_pages
from lorafleet_store.names import NAME, FullName
from lorafleet_store.records import Version
from lorafleet_store.tenants.tenants import Tenants

BLOB = re.compile(NAME + "/[0-9a-f]{64}")  # anything else in the store is not ours


@dataclass(frozen=True)
class Inventory:
    num_versions: int
    broken: list[FullName]  # one of whose blobs is missing, or has the wrong size
    bases_without_tokenizer: list[str]
    unnamed: dict[str, int]  # TENANT/DIGEST -> bytes
    missing_from_archive: list[str]  # paths


async def take_inventory(database: Database, store: BlobStore) -> Inventory:
    catalog = Catalog(database)
    versions = [version async for version in all_versions(database)]
    stored, tokenizers = await store.sizes(TENANTS), await store.sizes(BASES)
    named = {blob for version in versions for blob in _sizes(version)}
    return Inventory(
        len(versions),
        [
            version.full_name
            for version in versions
            # On a running fleet, it may have been deleted since it was read.
            if not _sizes(version).items() <= stored.items()
            and await catalog.find(version.full_name)
        ],
        [base.id for base in await catalog.bases() if base.text.tokenizer not in tokenizers],
        {blob: size for blob, size in stored.items() if BLOB.fullmatch(blob) and blob not in named},
        await missing_files(database, store),
    )


async def all_versions(database: Database) -> AsyncIterator[Version]:
    catalog = Catalog(database)
    async for tenant in iter_pages(Tenants(database).page):
        async for summary in catalog.adapters(tenant.name):
            if adapter := await catalog.adapter(tenant.name, summary.name):
                for version in adapter.versions.values():
                    yield version


def _sizes(version: Version) -> dict[str, int]:
    return {f"{version.content.tenant}/{digest}": size for digest, size in version.blobs.items()}

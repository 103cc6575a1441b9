"""Checks the catalog against the blob store's listing, for `lorafleet blobs`. It reads no blob."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from lorafleet_store.archive.files import missing_files
from lorafleet_store.batches.files import Files
from lorafleet_store.batches.jobs import Batches
from lorafleet_store.blobs.store import BASES, TENANTS, BlobStore
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import Database, iter_pages
from lorafleet_store.names import NAME, FullName
from lorafleet_store.records import Version
from lorafleet_store.tenants.tenants import Tenants

TENANT_BLOB = re.compile(NAME + "/[0-9a-f]{64}")  # anything else in the store is not ours


@dataclass(frozen=True)
class Inventory:
    """Where the catalog and the blob store disagree."""

    num_versions: int
    broken: list[FullName]  # versions with a blob that is missing, or has the wrong size
    bases_without_tokenizer: list[str]
    unreferenced: dict[str, int]  # blobs that nothing refers to: TENANT/DIGEST -> bytes
    missing_from_archive: list[str]  # paths


async def take_inventory(database: Database, store: BlobStore) -> Inventory:
    """Finds the blobs and archive files that are missing, and the blobs that are unreferenced."""
    catalog = Catalog(database)
    versions = [version async for version in all_versions(database)]
    stored, tokenizers = await store.sizes(TENANTS), await store.sizes(BASES)
    referenced = {blob for version in versions for blob in _blob_sizes(version)}
    async for tenant in iter_pages(Tenants(database).page):
        for records in (Batches(database), Files(database)):
            referenced |= {f"{tenant.name}/{digest}" for digest in await records.blobs(tenant.name)}
    return Inventory(
        num_versions=len(versions),
        broken=[
            version.full_name
            for version in versions
            # On a running fleet, it may have been deleted since it was read.
            if not _blob_sizes(version).items() <= stored.items()
            and await catalog.find(version.full_name)
        ],
        bases_without_tokenizer=[
            base.id for base in await catalog.bases() if base.text.tokenizer not in tokenizers
        ],
        unreferenced={
            blob: size
            for blob, size in stored.items()
            if TENANT_BLOB.fullmatch(blob) and blob not in referenced
        },
        missing_from_archive=await missing_files(database, store),
    )


async def all_versions(database: Database) -> AsyncIterator[Version]:
    """Yields every version of every tenant."""
    catalog = Catalog(database)
    async for tenant in iter_pages(Tenants(database).page):
        async for summary in catalog.adapters(tenant.name):
            if adapter := await catalog.adapter(tenant.name, summary.name):
                for version in adapter.versions.values():
                    yield version


def _blob_sizes(version: Version) -> dict[str, int]:
    return {f"{version.content.tenant}/{digest}": size for digest, size in version.blobs.items()}

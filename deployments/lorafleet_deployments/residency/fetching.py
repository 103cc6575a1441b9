"""Puts an adapter's canonical file on the replica's disk: from the store, or summed from parts."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from lorafleet_store.blobs import Blobs, tenant_area
from lorafleet_store.free_space import claiming
from lorafleet_store.mixing.exact import write_sum
from lorafleet_store.records import Content
from lorafleet_store.scratch import needing_room


def peak_bytes(content: Content) -> int:
    """The most that fetching takes. A mix needs its parts, and is spooled before it is written."""
    return content.size_bytes * (3 if content.mix else 1)


async def fetch(content: Content, blobs: Blobs, on_disk: Mapping[str, Path], file: Path) -> None:
    """The file has a folder to itself."""
    area = tenant_area(content.tenant)
    if not content.mix:
        await blobs.fetch(area, content.digest, file)
        return
    # Links, since waiting to hold a part while holding the mix's room could deadlock.
    for digest, _ in content.mix:
        if digest in on_disk:
            file.with_name(digest).hardlink_to(on_disk[digest])
        else:
            await blobs.fetch(area, digest, file.with_name(digest))
    parts = [(file.with_name(digest), scale) for digest, scale in content.mix]
    with needing_room("a mix in a replica's cache"), claiming(file.parent, 2 * content.size_bytes):
        await asyncio.to_thread(_sum_and_tidy, parts, file)


def _sum_and_tidy(parts: list[tuple[Path, float]], file: Path) -> None:
    write_sum(parts, file)
    for part, _ in parts:
        part.unlink()

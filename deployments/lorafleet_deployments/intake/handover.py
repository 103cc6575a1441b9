"""Where a gateway tells intake to find the files of a push."""

import asyncio
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lorafleet.errors import UnavailableError
from lorafleet_deployments.runtime.streams import run_together
from lorafleet_store.blobs.hashing import digest_of
from lorafleet_store.blobs.store import BlobStore

FILES_AT_ONCE = 4  # of one push, to or from the blob store, where each takes a round trip


@dataclass(frozen=True)
class SpooledSource:
    """Files that wait in a gateway's folder, on the disk where intake works. Intake moves them."""

    folder: Path
    files: dict[str, str]  # checked path -> digest

    def move_to(self, folder: Path) -> None:
        """Takes the place of an empty folder."""
        try:
            self.folder.replace(folder)
        except FileNotFoundError:
            raise UnavailableError(
                "Intake has moved to another machine during this push. Push it again."
            ) from None


@dataclass(frozen=True)
class UploadedSource:
    """Files that wait in the blob store, under the gateway's lease. Intake deletes them."""

    area: str
    files: dict[str, str]  # checked path -> digest

    async def fetch_to(self, folder: Path, blobs: BlobStore) -> None:
        async def fetch(path: str, digest: str) -> None:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            await blobs.fetch(self.area, digest, folder / path)

        await run_together(FILES_AT_ONCE, (partial(fetch, *each) for each in self.files.items()))


@dataclass(frozen=True)
class RemoteSource:
    """Files that intake downloads from the hub or from a bucket."""

    uri: str
    allowed: tuple[str, ...]  # the tenant's prefixes in buckets
    hub_token: str | None = field(repr=False)


PushSource = SpooledSource | UploadedSource | RemoteSource


class KnownDigests:
    """Remembers the digests that files came with, so that they are not hashed again."""

    def __init__(self, folder: Path, digests: Mapping[str, str]) -> None:
        self._folder = folder
        self._digests = {self._identity(path): digest for path, digest in digests.items()}

    async def of(self, path: str) -> str:
        """Hashes only a new file, such as an archive's member, even under the archive's name."""
        known = self._digests.get(self._identity(path))
        return known or await asyncio.to_thread(digest_of, self._folder / path)

    def _identity(self, path: str) -> tuple[str, int, int, int]:
        status = (self._folder / path).stat()
        return path, status.st_ino, status.st_size, status.st_mtime_ns


def is_own_scratch(folder: Path) -> bool:
    """Whether a folder exists here, is this user's, and lies where our scratch folders do."""
    try:
        return folder.is_relative_to(tempfile.gettempdir()) and folder.stat().st_uid == os.getuid()
    except OSError:
        return False

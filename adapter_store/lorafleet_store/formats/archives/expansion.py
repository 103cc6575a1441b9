"""Bounds what a compressed archive expands to."""

import bz2
import gzip
import lzma
from collections.abc import Callable
from io import BufferedIOBase, BufferedReader, FileIO
from pathlib import Path

from lorafleet.errors import AdapterRefusedError
from lorafleet_store.formats.archives.members import PUSH_THE_FOLDER

# Weights shrink by about a tenth and a tokenizer to a sixth, but zeros to a thousandth.
MAX_RATIO = 20
FREE_BYTES = 128 * 2**20  # what any archive may expand to, beyond the ratio
MAX_IDLE_BYTES = 2 * 2**20  # read with nothing to show for it; a block of bzip2 is under half

DECOMPRESSORS: dict[bytes, Callable[[BufferedReader], BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


def check_ratio(expanded_bytes: int, packed_bytes: int) -> None:
    if expanded_bytes > FREE_BYTES + MAX_RATIO * packed_bytes:
        raise AdapterRefusedError(
            f"The archive expands to more than {MAX_RATIO} times its size, which trained weights "
            f"never do. {PUSH_THE_FOLDER}"
        )


def decompress(archive: Path, tar: Path, max_bytes: int) -> Path:
    """Members that will be skipped count too, since they take as long to expand."""
    with _Packed(archive) as packed, tar.open("wb") as output:
        start = packed.peek()
        opener = next((DECOMPRESSORS[s] for s in DECOMPRESSORS if start.startswith(s)), None)
        if opener is None:
            raise AdapterRefusedError(
                f"The archive's compression is not gzip, bzip2 or xz. {PUSH_THE_FOLDER}"
            )
        with opener(packed) as stream:
            while chunk := stream.read1(2**20):
                packed.expanded_bytes += output.write(chunk)
                check_ratio(packed.expanded_bytes, packed.read_bytes)
                if packed.expanded_bytes > max_bytes:
                    raise AdapterRefusedError(
                        f"The archive expands past the limit of {max_bytes:,} bytes. "
                        f"{PUSH_THE_FOLDER}"
                    )
    return tar


class _Packed(BufferedReader):
    """Stops a stream of headers or padding, through which a decompressor would crawl."""

    def __init__(self, path: Path) -> None:
        super().__init__(FileIO(path))
        self.read_bytes = self.expanded_bytes = 0

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        self.read_bytes += len(data)
        if self.read_bytes > MAX_IDLE_BYTES + 1.05 * self.expanded_bytes:
            raise AdapterRefusedError(f"The archive's headers are too long. {PUSH_THE_FOLDER}")
        return data

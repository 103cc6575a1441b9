import hashlib
import random
from itertools import pairwise

import pytest

from lorafleet_store.blobs.hashing import write_hashed
from lorafleet_store.blobs.spooling import write_and_hash


@pytest.mark.parametrize("seed", range(12))
async def test_the_file_and_its_digest_do_not_depend_on_the_chunks(tmp_path, seed):
    async def stream():
        for chunk in chunks:
            yield chunk

    rng = random.Random(seed)
    data = rng.randbytes(rng.choice([0, 100, 2 << 20, 5_000_000]))
    cuts = rng.choices(range(len(data) + 1), k=rng.choice([0, 3, 40, 5000]))
    chunks = [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)])]
    assert await write_and_hash(stream(), tmp_path / "file") == hashlib.sha256(data).hexdigest()
    assert write_hashed(chunks, tmp_path / "other") == hashlib.sha256(data).hexdigest()
    assert (tmp_path / "file").read_bytes() == (tmp_path / "other").read_bytes() == data

import hashlib
import random
from itertools import pairwise

import pytest

from lorafleet_store.blobs.spooling import write_and_hash


@pytest.mark.parametrize("seed", range(12))
async def test_the_file_and_its_digest_do_not_depend_on_the_chunks(tmp_path, seed):
    async def chunks():
        for start, end in pairwise([0, *sorted(cuts), len(data)]):
            yield data[start:end]

    rng = random.Random(seed)
    data = rng.randbytes(rng.choice([0, 100, 2 << 20, 5_000_000]))
    cuts = rng.choices(range(len(data) + 1), k=rng.choice([0, 3, 40, 5000]))
    assert await write_and_hash(chunks(), tmp_path / "file") == hashlib.sha256(data).hexdigest()
    assert (tmp_path / "file").read_bytes() == data

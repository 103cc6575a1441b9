import numpy as np
import pytest
from safetensors.numpy import load_file

from lorafleet_store.blobs.hashing import digest_of
from lorafleet_store.tensors.canonical import CanonicalHeader, file_order, write_canonical
from lorafleet_store.tensors.module_update import ModuleUpdate

HEADER = CanonicalHeader(tenant="t", base_fingerprint="f")
# Their own order is not that of their tensors' names.
MODULES = ["l.1.up", "l.1.up-2", "l.1.up.inner", "l.1.up.proj", "l.1.up_proj", "l.10.up", "l.2.up"]


def shapes_of(updates):
    return {path: {"a": each.a.shape, "b": each.b.shape} for path, each in updates.items()}


def random_updates(seed):
    def factor(*shape):
        return rng.random(shape, np.float32).T  # so it is not contiguous

    rng = np.random.default_rng(seed)
    sizes = {str(path): rng.choice([1, 7, 300], 3).tolist() for path in rng.permutation(MODULES)}
    return {path: ModuleUpdate(factor(i, r), factor(r, o)) for path, (i, r, o) in sizes.items()}


@pytest.mark.parametrize("seed", range(8))
def test_one_pass_gives_the_bytes_of_two(tmp_path, seed):
    updates, one, two = random_updates(seed), tmp_path / "one", tmp_path / "two"
    in_order = [(path, updates[path]) for path in file_order(updates)]
    digest = write_canonical(HEADER, in_order, one, shapes_of(updates))
    assert digest == write_canonical(HEADER, updates.items(), two)
    assert digest == digest_of(one) == digest_of(two)
    read = load_file(one)
    for path, update in updates.items():
        np.testing.assert_array_equal(read[f"{path}.lora_B.weight"], update.b)


@pytest.mark.parametrize("taken", [slice(None, None, -1), slice(-1)], ids=["reversed", "too few"])
def test_updates_that_belie_their_shapes_leave_no_file(tmp_path, taken):
    updates = random_updates(0)
    given = [(path, updates[path]) for path in file_order(updates)[taken]]
    with pytest.raises(ValueError, match=r"in the place of|shorter"):
        write_canonical(HEADER, given, tmp_path / "file", shapes_of(updates))
    assert list(tmp_path.iterdir()) == []

"""The header's parser, against the gguf package's writer and reader."""

from contextlib import suppress

import gguf
import numpy as np
import pytest

from lorafleet_deployments.models.gguf.header import (
    DamagedFileError,
    UnsupportedFileError,
    read_header,
)

Kind = gguf.GGUFValueType


def write(path, seed=0, **options):
    random = np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_custom_alignment(int(2 ** random.integers(3, 8)))
    for kind in set(Kind) - {Kind.ARRAY}:
        samples = {Kind.STRING: "naïve 你好", Kind.BOOL: True, Kind.FLOAT32: random.random()}
        value = samples.get(kind, int(random.integers(100)))
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 3, Kind.ARRAY, kind)
    for name in "abc":
        shape = (*random.integers(1, 3, random.integers(3)), 32)
        writer.add_tensor(name, random.standard_normal(shape).astype(random.choice(["f2", "f4"])))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("seed", range(8))
def test_it_reads_what_the_library_reads(tmp_path, seed):
    file = write(tmp_path / "a.gguf", seed)
    (settings, tensors), theirs = read_header(file), gguf.GGUFReader(file)
    fields = theirs.fields.items()
    assert settings == {key: each.contents() for key, each in fields if "GGUF." not in key}
    assert list(tensors) == [each.name for each in theirs.tensors]
    for each in theirs.tensors:
        np.testing.assert_array_equal(tensors[each.name].dequantize(), each.data)


def test_a_file_that_is_cut_anywhere_is_damaged(tmp_path):
    file = write(tmp_path / "a.gguf")
    whole, last = file.read_bytes(), read_header(file).tensors["c"]
    for size in range(last.offset + last.num_bytes):
        file.write_bytes(whole[:size])
        with pytest.raises(DamagedFileError):
            read_header(file)


def test_changed_bytes_raise_nothing_else(tmp_path):
    file, random = write(tmp_path / "a.gguf"), np.random.default_rng(0)
    whole = file.read_bytes()
    for place in range(read_header(file).tensors["a"].offset):
        file.write_bytes(whole[:place] + random.bytes(1) + whole[place + 1 :])
        with suppress(DamagedFileError, UnsupportedFileError):
            for tensor in read_header(file).tensors.values():
                assert tensor.read().size == tensor.num_bytes


def test_a_big_endian_file_is_refused(tmp_path):
    with pytest.raises(UnsupportedFileError, match="big-endian"):
        read_header(write(tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG))

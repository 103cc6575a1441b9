"""An archive gives exactly the files that were packed, or a refusal that leaves nothing behind."""

import gzip
import io
import random
import stat
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lorafleet.errors import AdapterRefusedError
from lorafleet_deployments.intake.archives import unpack

WEIGHTS = "adapter_model.safetensors"
ADAPTER = {
    "adapter_config.json": b'{"r": 8}',
    WEIGHTS: random.Random(0).randbytes(700),
    "chat_template.jinja": b"Hi",
}
CLUTTER = {"optimizer.pt": b"state", ".DS_Store": b"x", f"checkpoint-5/{WEIGHTS}": b"older"}
KINDS = ["zip", "tar", "tar:gz", "tar:bz2", "tar:xz"]
MIB = 2**20


def pack(kind, members, method=zipfile.ZIP_DEFLATED):
    """Members are (name, content) pairs, with a ZipInfo or a TarInfo for an unusual one."""
    buffer = io.BytesIO()
    members = members.items() if isinstance(members, dict) else members
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in members:
                info = zipfile.ZipInfo(name) if isinstance(name, str) else name
                archive.writestr(info, content, method)
        return buffer.getvalue()
    with tarfile.open(fileobj=buffer, mode=f"w:{kind[4:]}") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def unpacked(data, max_bytes=64 * MIB, max_files=10):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "pushed")
        folder.mkdir()
        (folder / "upload").write_bytes(data)
        try:
            unpack(folder, max_bytes, max_files)
        except AdapterRefusedError:
            assert list(folder.iterdir()) == [folder / "upload"]
            raise
        finally:
            assert list(Path(scratch).iterdir()) == [folder]
        return contents(folder)


def refusal(data, **limits):
    with pytest.raises(AdapterRefusedError) as refused:
        unpacked(data, **limits)
    return str(refused.value)


def tar_special(name, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "optimizer.pt"
    return info, b""


def zip_link(name):
    info = zipfile.ZipInfo(name)
    info.external_attr = stat.S_IFLNK << 16
    return info, b"optimizer.pt"


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    kind=st.sampled_from(KINDS),
    prefix=st.sampled_from(["", "./", "my run/", "./modèle/", "GGUF-lora/", "PK/"]),
    separator=st.sampled_from("/\\"),
    files=st.permutations(list((ADAPTER | CLUTTER).items())),
)
def test_however_it_was_packed(kind, prefix, separator, files):
    members = [((prefix + name).replace("/", separator), content) for name, content in files]
    assert unpacked(pack(kind, [*members, (f"__MACOSX/._{WEIGHTS}", b"fork")])) == ADAPTER


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150)
@given(kind=st.sampled_from(KINDS), where=st.floats(0, 1), flip=st.integers(0, 255))
def test_damage_is_refused_or_harmless(kind, where, flip):
    data = bytearray(pack(kind, ADAPTER))
    index = 8 + int(where * (min(len(data), 4096) - 9))
    if flip and kind != "tar":  # a plain tar has no checksum of its contents
        data[index] ^= flip
    else:
        del data[max(index, 265) :]
    try:
        files = unpacked(bytes(data))
    except AdapterRefusedError:
        return
    assert files == ADAPTER


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    kind=st.sampled_from(["zip", "tar"]),
    parts=st.lists(st.sampled_from(["..", ".", "", "a", "C:", WEIGHTS]), max_size=4),
    separator=st.sampled_from("/\\"),
)
def test_no_name_leads_outside(kind, parts, separator):
    data = pack(kind, {separator.join([*parts, WEIGHTS]): b"weights"})
    if ".." in parts or parts[:1] in ([""], ["C:"]):
        assert "points outside" in refusal(data)
    else:
        assert list(unpacked(data).values()) == [b"weights"]


def test_what_is_no_archive_is_left_alone(tmp_path):
    arrays = io.BytesIO()
    np.savez(arrays, a=np.ones(2))
    pickle = pack("zip", {"adapter_model/data.pkl": b"\x80"}, zipfile.ZIP_STORED)
    for data in (arrays.getvalue(), pickle, b"GGUF", b""):
        assert unpacked(data) == {"upload": data}
    stored = {"adapter_model.bin": pickle}
    assert unpacked(pack("zip", stored, zipfile.ZIP_STORED)) == stored

    files = ADAPTER | {"backup.zip": pack("zip", CLUTTER)}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    unpack(tmp_path, MIB, 10)
    assert contents(tmp_path) == files


def test_a_folder_whose_name_matters_keeps_it():
    files = {f"pissa_init/{WEIGHTS}": b"weights"}
    assert unpacked(pack("zip", files)) == files


@pytest.mark.parametrize(
    ("kind", "special"),
    [
        ("zip", zip_link),
        ("tar", lambda name: tar_special(name, tarfile.SYMTYPE)),
        ("tar", lambda name: tar_special(name, tarfile.LNKTYPE)),
        ("tar", lambda name: tar_special(name, tarfile.CHRTYPE)),
    ],
)
def test_a_link_is_refused_only_where_it_matters(kind, special):
    assert unpacked(pack(kind, [*ADAPTER.items(), special("latest")])) == ADAPTER
    assert "is a link" in refusal(pack(kind, [*ADAPTER.items(), special("tokenizer.json")]))


@pytest.mark.parametrize("kind", ["zip", "tar:gz"])
@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (ADAPTER | {f"./{WEIGHTS}": b"other"}, "is there twice"),
        ({"vocab.json": b"{}", f"vocab.json/{WEIGHTS}": b"w"}, "is there twice"),
        ({"inner.zip": pack("zip", ADAPTER)}, "holds another"),
        ({WEIGHTS: pack("tar:gz", ADAPTER)}, "holds another"),
        ({"notes.txt": b"hello"}, "No adapter"),
        ({f"a/{WEIGHTS}": b"a", f"b/{WEIGHTS}": b"b"}, "2 adapters"),
        ({f"{'a' * 300}/{WEIGHTS}": b"w"}, "too long"),
    ],
)
def test_bad_members(kind, members, cause):
    assert cause in refusal(pack(kind, members))


def test_what_cannot_be_expanded():
    encrypted = bytearray(pack("zip", ADAPTER))
    encrypted[encrypted.index(b"PK\1\2") + 8] |= 1
    assert "is encrypted" in refusal(bytes(encrypted))
    assert "other than deflate" in refusal(pack("zip", ADAPTER, zipfile.ZIP_BZIP2))
    assert "not gzip, bzip2 or xz" in refusal(b"\x28\xb5\x2f\xfd zstd")
    assert "neither a zip nor a tar" in refusal(gzip.compress(ADAPTER[WEIGHTS]))


@pytest.mark.parametrize("kind", ["zip", "tar:gz"])
def test_limits(kind, monkeypatch):
    size = sum(map(len, ADAPTER.values()))
    assert unpacked(pack(kind, ADAPTER), max_bytes=size, max_files=3) == ADAPTER
    assert "the limits are" in refusal(pack(kind, ADAPTER), max_bytes=size - 1)
    assert "the limits are" in refusal(pack(kind, ADAPTER), max_files=2)

    zeros = {WEIGHTS: bytes(2 * MIB)}
    assert unpacked(pack(kind, zeros)) == zeros
    monkeypatch.setattr("lorafleet_deployments.intake.archives.RATIO_EXEMPT_BYTES", MIB)
    assert "times its size" in refusal(pack(kind, zeros))
    monkeypatch.setattr("lorafleet_deployments.intake.archives.MAX_MEMBERS", 5)
    assert "limit of 5 members" in refusal(pack(kind, ADAPTER | CLUTTER))


@pytest.mark.slow
def test_a_skipped_member_counts_when_it_must_be_expanded():
    header = tarfile.TarInfo("optimizer.pt")
    header.size = 2**32
    bomb = gzip.compress(header.tobuf()) + gzip.compress(bytes(16 * MIB)) * 256
    assert "times its size" in refusal(bomb, max_bytes=2**33)
    assert "past the limit" in refusal(bomb, max_bytes=MIB)


def test_endless_headers():
    info = tarfile.TarInfo(WEIGHTS)
    info.pax_headers = {"comment": "1" * MIB}
    assert "headers are too long" in refusal(pack("tar:gz", [(info, b"w")]))
    assert "headers are too long" in refusal(
        b"\x1f\x8b\x08\x00" + bytes(6) + b"\0\0\0\xff\xff" * MIB
    )
    info = zipfile.ZipInfo("a")
    info.comment = bytes(65_000)
    with pytest.warns(UserWarning, match="Duplicate"):
        assert "headers are too long" in refusal(pack("zip", [(info, b"")] * 300))


def test_a_zip_that_understates_a_size():
    data = bytearray(pack("zip", {WEIGHTS: bytes(MIB)}))
    size_at = data.index(b"PK\1\2") + 24
    data[size_at : size_at + 4] = (10).to_bytes(4, "little")
    assert "damaged" in refusal(bytes(data), max_bytes=100)


@pytest.mark.parametrize("offset", [33, 46], ids=["comment length", "name"])
def test_damage_to_a_zips_directory_loses_no_member(offset):
    data = bytearray(pack("zip", {WEIGHTS: b"w", "tokenizer.json": b"{}", "vocab.json": b"{}"}))
    data[data.rindex(b"tokenizer.json") - 46 + offset] ^= 1
    assert "damaged" in refusal(bytes(data))

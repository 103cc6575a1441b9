import errno
import hashlib
import os
import random
from pathlib import Path
from unittest.mock import Mock

import obstore
import pytest
from obstore.store import LocalStore

from lorafleet.errors import ConfigurationError, CorruptDataError, UnavailableError
from lorafleet_store.blobs.store import BlobStore
from tests import s3

DATA = random.Random(0).randbytes(12 << 20)  # several parts of a multipart upload


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def stores(request, tmp_path):
    """Ours, and a way round it to the same objects."""
    if request.param == "folder":
        return BlobStore(str(tmp_path / "root/prefix")), LocalStore(tmp_path / "root")
    options = request.getfixturevalue("s3_options")
    return BlobStore(f"s3://{s3.BUCKET}/prefix", options), s3.bucket(options)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    return tmp_path / "file"


async def test_a_blobs_life(stores, file):
    (blobs, raw), copy = stores, file.with_name("copy")
    digest = await blobs.put("area", file)
    assert digest == hashlib.sha256(DATA).hexdigest()

    obstore.put(raw, f"prefix/area/{digest}", DATA[:-1])
    with pytest.raises(CorruptDataError, match="damaged"):
        await blobs.fetch("area", digest, copy)
    await blobs.put("area", file)
    await blobs.fetch("area", digest, copy)
    assert copy.read_bytes() == DATA

    await blobs.delete("area", [digest, digest])
    with pytest.raises(CorruptDataError, match="missing"):
        await blobs.fetch("area", digest, copy)


@pytest.mark.parametrize("has_links", [True, False])
async def test_an_adopted_blob_and_its_copy_outlive_their_sources(
    stores, file, monkeypatch, has_links
):
    (blobs, _), digest = stores, hashlib.sha256(DATA).hexdigest()
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", Mock(side_effect=OSError(errno.EXDEV, "")))
    await blobs.adopt("first", file, digest)
    file.unlink()
    await blobs.copy("first", "second", digest, len(DATA))
    await blobs.delete("first", [digest])
    await blobs.fetch("second", digest, file)
    assert file.read_bytes() == DATA
    with pytest.raises(UnavailableError):
        await blobs.copy("first", "second", digest, len(DATA))


async def test_a_folder_flushes_an_adopted_file_and_takes_no_copy(tmp_path, file, monkeypatch):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    await BlobStore(str(root := tmp_path / "root")).adopt("area", file, "digest")
    assert (root / "area/digest").samefile(file)
    assert flushed == [each.stat().st_ino for each in (file, root / "area", root)]


@pytest.mark.slow
async def test_wrong_credentials_are_not_taken_for_lost_data(s3_options, file):
    blobs = BlobStore(f"s3://{s3.BUCKET}", s3_options | {"secret_access_key": "wrong"})
    for call in (blobs.put("area", file), blobs.fetch("area", "0" * 64, file.with_name("copy"))):
        with pytest.raises(UnavailableError, match="credentials were refused") as error:
            await call
        assert s3_options["endpoint"] not in str(error.value)


@pytest.mark.slow
async def test_a_missing_bucket_is_not_taken_for_lost_data(s3_options, file):
    with pytest.raises(UnavailableError, match="bucket does not exist"):
        await BlobStore("s3://misspelt", s3_options).fetch("area", "0" * 64, file)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["endpoint_url", "aws_endpoint", "AWS_ENDPOINT"])
async def test_a_plain_http_endpoint_under_its_other_names(s3_options, monkeypatch, name):
    options = dict(s3_options)
    if name.isupper():
        monkeypatch.setenv(name, options.pop("endpoint"))
    else:
        options[name] = options.pop("endpoint")
    blobs = BlobStore(f"s3://{s3.BUCKET}/{name}", options)
    await blobs.write("file", b"data")
    assert await blobs.read("file") == b"data"


async def test_a_half_written_blob_goes_once_its_writer_must_be_dead(tmp_path):
    (partial := tmp_path / "partial").mkdir()
    for name in ("old#1", "new#1"):
        (partial / name).write_bytes(b"half")
    os.utime(partial / "old#1", (0, 0))
    await BlobStore(str(tmp_path)).clear_partial()
    assert [file.name for file in partial.iterdir()] == ["new#1"]


def test_a_misspelt_option_is_named():
    with pytest.raises(ConfigurationError, match="regoin"):
        BlobStore("s3://bucket", {"regoin": "us-east-1"})

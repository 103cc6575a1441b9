"""A remembered hash is used, and never hides a change."""

import hashlib
import mmap
import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from lorafleet_deployments.models.file_hashes import sha256


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "weights").write_bytes(b"old")
    return file


@pytest.fixture
def memory(tmp_path):
    return tmp_path / "hashes"


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(hashlib, "file_digest", reads := Mock(wraps=hashlib.file_digest))
    return reads


def digest(content):
    return hashlib.sha256(content).digest()


def test_a_file_is_read_once(file, memory, reads):
    assert sha256(file, memory) == sha256(file, memory) == digest(b"old")
    assert reads.call_count == 1


def overwrite(file):
    file.write_bytes(b"new")


def replace(file):
    (other := file.with_name("other")).write_bytes(b"new")
    other.replace(file)


def relink(file):
    (other := file.with_name("other")).write_bytes(b"new")
    file.unlink()
    file.symlink_to(other)


@pytest.mark.parametrize("change", [overwrite, replace, relink])
def test_a_change_is_seen_though_it_keeps_the_size_and_the_time(file, memory, change):
    sha256(file, memory)
    before = file.stat()
    change(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sha256(file, memory) == digest(b"new")


def test_so_is_one_through_a_mapping_that_was_written_before(file, memory):
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as mapping:
        mapping[:] = b"old"
        sha256(file, memory)
        mapping[:] = b"new"
    assert sha256(file, memory) == digest(b"new")


def test_a_file_that_changes_as_it_is_read_is_not_remembered(file, memory, reads):
    reads.side_effect = lambda *_: overwrite(file) or hashlib.sha256(b"torn")
    sha256(file, memory)
    assert not memory.exists()


def test_nor_is_one_whose_times_are_whole_seconds(file, memory, monkeypatch):
    status = SimpleNamespace(st_ino=1, st_size=3, st_mtime_ns=10**9, st_ctime_ns=10**9)
    monkeypatch.setattr(os, "fstat", lambda _: status)
    sha256(file, memory)
    overwrite(file)
    assert sha256(file, memory) == digest(b"new")


@pytest.mark.parametrize("damage", [lambda text: "", lambda text: text[:-2], lambda t: t[::-1]])
def test_a_damaged_entry_is_ignored(file, memory, damage):
    sha256(file, memory)
    (entry,) = memory.iterdir()
    entry.write_text(damage(entry.read_text()))
    assert sha256(file, memory) == digest(b"old")


def test_a_folder_that_cannot_be_written_is_done_without(file):
    assert sha256(file, file / "hashes") == digest(b"old")

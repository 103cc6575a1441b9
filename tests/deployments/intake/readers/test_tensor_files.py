"""The files that PEFT's tensors come in: shards and pickles."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import load_base, load_peft

pytestmark = pytest.mark.slow


@pytest.fixture
def reads_as_the_original(reader, plain_folder, tmp_path_factory):
    def canonical(folder):
        file = tmp_path_factory.mktemp("read") / "canonical"
        reader.read(folder, file)
        return file.read_bytes()

    return lambda folder: canonical(folder) == canonical(plain_folder)


@pytest.fixture
def shards(reader, plain_folder, tmp_path):
    model = load_base(reader.base_folder)
    model.load_adapter(str(plain_folder))
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    return sorted(tmp_path.glob("adapter_model-*"))


@pytest.mark.parametrize("index", ["model", "adapter_model", "lost"])
def test_shards(shards, reads_as_the_original, tmp_path, index):
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / f"{index}.safetensors.index.json")
    assert len(shards) > 2
    assert reads_as_the_original(tmp_path)


def test_a_missing_shard(reader, shards, tmp_path):
    shards[1].unlink()
    assert f"The shard '{shards[1].name}' is missing" in reader.refusal(tmp_path)


def test_a_shard_of_another_save(reader, shards, tmp_path):
    save_file(dict(list(load_file(shards[1]).items())[2:]), shards[1])
    assert "does not list the tensors" in reader.refusal(tmp_path)
    shutil.copy(shards[0], shards[1])
    assert "is in two shards" in reader.refusal(tmp_path)


def test_a_pickle(reader, plain_folder, reads_as_the_original, tmp_path):
    load_peft(reader.base_folder, plain_folder).save_pretrained(tmp_path, safe_serialization=False)
    assert (tmp_path / "adapter_model.bin").exists()
    assert reads_as_the_original(tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_under_a_safetensors_name(saved, plain_folder, reads_as_the_original, is_zip):
    tensors = load_file(plain_folder / saved.weights.name)
    torch.save(tensors, saved.weights, _use_new_zipfile_serialization=is_zip)
    assert reads_as_the_original(saved.folder)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickles_code_is_never_run(reader, saved, tmp_path, is_zip):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"weight": Toucher()}, saved.weights, _use_new_zipfile_serialization=is_zip)
    assert "code is never run" in reader.refusal(saved.folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([torch.ones(1)], "something other than tensors by name"),
        ({"state": {"step": 1}}, "something other than tensors by name"),
        ({"weight": torch.ones(2, 2).to_sparse()}, "something other than tensors by name"),
        ({"weight": torch.ones(1).expand(10**6, 10**6)}, "expands beyond its own size"),
    ],
    ids=["list", "optimizer", "sparse", "repeated"],
)
def test_a_pickle_of_something_else(reader, saved, content, cause):
    torch.save(content, saved.weights)
    assert cause in reader.refusal(saved.folder)


def test_a_compressed_pickle(reader, saved, tmp_path):
    torch.save({"weight": torch.zeros(10**6)}, tmp_path / "plain")
    with (
        zipfile.ZipFile(tmp_path / "plain") as plain,
        zipfile.ZipFile(saved.weights, "w", zipfile.ZIP_DEFLATED) as compressed,
    ):
        for name in plain.namelist():
            compressed.writestr(name, plain.read(name))
    assert "expands beyond its own size" in reader.refusal(saved.folder)

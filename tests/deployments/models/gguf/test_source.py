"""Naming a GGUF base, here and on the hub, and pinning it."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from huggingface_hub import constants

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.config import BaseSource
from lorafleet_deployments.models.checkpoint import stored_tensors
from lorafleet_deployments.models.files import fingerprint, locate_config, locate_model
from lorafleet_deployments.models.gguf.source import HubGguf, linked_files
from lorafleet_deployments.models.stored import read_floats
from tests.hub import commit_of, point_clients_at, serve_hub

PUBLISHED = [
    *("README.md", "m-Q4_K_M.gguf", "m.q8_0.gguf", "m-IQ4_XS.gguf", "m-BF16.gguf", "m-F16.gguf"),
    *("mmproj-F16.gguf", "m-Q2_K.gguf", "m-UD-Q2_K.gguf", "m-Q6_K_L.gguf"),
    *("Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("ending", "files"),
    [
        (":q4_k_m", ["m-Q4_K_M.gguf"]),
        (":Q8_0", ["m.q8_0.gguf"]),
        (":F16", ["m-F16.gguf"]),
        (":UD-Q2_K", ["m-UD-Q2_K.gguf"]),
        (":Q6_K", PUBLISHED[-2:]),
        ("/m-Q2_K.gguf", ["m-Q2_K.gguf"]),
        (f"/{PUBLISHED[-1]}", PUBLISHED[-2:]),
    ],
)
def test_a_type_or_a_name_chooses_the_files(ending, files):
    assert HubGguf.parse(f"acme/m-GGUF{ending}").choose(PUBLISHED) == files


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (":Q2_K", "Several.*m-Q2_K.gguf, m-UD"),
        (":Q4_K", "No file.*m-Q4_K_M"),
        ("/a.gguf", "No file"),
    ],
)
def test_nothing_is_guessed(ending, cause):
    with pytest.raises(ConfigurationError, match=cause):
        HubGguf.parse(f"acme/m-GGUF{ending}").choose(PUBLISHED)


@pytest.fixture
def hub(write, tmp_path, monkeypatch):
    write(name="repo/tiny-Q4_K_M.gguf")
    write({"general.name": "other"}, name="repo/big/tiny-Q8_0.gguf", split_max_tensors=12)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    @contextmanager
    def serve(repo=tmp_path / "repo", **options):
        with serve_hub({"acme/tiny": repo}, **options) as endpoint:
            point_clients_at(endpoint, monkeypatch)
            yield

    return serve


def test_only_the_named_model_is_downloaded_and_only_once(hub, tmp_path):
    with hub(requests=(requests := [])):
        folder, commit = locate_model("acme/tiny:Q4_K_M")
        assert commit == commit_of(tmp_path / "repo")
        assert [file.name for file in tmp_path.glob("cache/**/*.gguf")] == ["tiny-Q4_K_M.gguf"]
        assert len(linked_files(locate_model("acme/tiny:Q8_0", commit)[0])) == 2
        requests.clear()
        assert locate_model("acme/tiny/tiny-Q4_K_M.gguf", commit) == (folder, commit)
        assert not requests
    with hub(repo=404):
        assert locate_model("acme/tiny:Q4_K_M") == (folder, commit)
    local, _ = locate_model(str(tmp_path / "repo" / "tiny-Q4_K_M.gguf"))
    assert fingerprint(folder) == fingerprint(local)


def test_a_plan_downloads_no_weights(hub, tmp_path):
    with hub():
        with pytest.raises(ConfigurationError, match=r"tiny-Q4_K_M\.gguf.*--base"):
            locate_config("acme/tiny:Q4_K_M")
        assert not list(tmp_path.glob("cache/**/*.gguf"))
        assert locate_model("acme/tiny:Q4_K_M")[0] == locate_config("acme/tiny:Q4_K_M")


def test_a_repository_alone_is_not_enough(hub):
    with hub(), pytest.raises(ConfigurationError, match="acme/tiny:Q4_K_M"):
        locate_model("acme/tiny")


def test_a_split_model_is_the_whole_one(write, tmp_path):
    whole = stored_tensors(locate_model(str(write()))[0])
    write(name="split/m.gguf", split_max_tensors=8)
    first, second, third = sorted((tmp_path / "split").iterdir())
    split = stored_tensors(locate_model(str(second))[0])
    assert list(split) == list(whole)
    for name, tensor in whole.items():
        np.testing.assert_array_equal(read_floats(split[name]), read_floats(tensor))

    with pytest.raises(ConfigurationError, match="one of 3 parts"):
        locate_model(str(shutil.copy(first, tmp_path / "renamed.gguf")))
    shutil.copy(second, third)
    with pytest.raises(ConfigurationError, match="do not belong together"):
        locate_model(str(first))
    third.unlink()
    with pytest.raises(ConfigurationError, match=rf"{third.name} does not exist"):
        locate_model(str(first))


def test_the_fingerprint_is_of_the_file_alone(write, locate):
    before = fingerprint(folder := locate())
    (folder / "config.json").write_text("{}")  # as another release might write it
    assert fingerprint(folder) == before
    assert "llama" in (locate() / "config.json").read_text()
    file = write()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert fingerprint(locate_model(str(file))[0]) != before


def test_the_hub_s_cache_need_not_be_writable(locate, gguf_folders, tmp_path, monkeypatch):
    gguf_folders.touch()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert (locate() / "config.json").is_file()


def test_a_base_is_called_after_its_file(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Tiny-Q4_K_M-00001-of-00002.gguf").symlink_to(write(name="blobs/0a1b"))
    source = BaseSource(model="Tiny-Q4_K_M-00001-of-00002.gguf")
    assert source.id == "Tiny-Q4_K_M"
    assert source.model == str(tmp_path / "Tiny-Q4_K_M-00001-of-00002.gguf")
    assert BaseSource(model="/on/another/node/m.gguf").id == "m"
    assert BaseSource(model="acme/tiny:Q8_0").id == "acme/tiny:Q8_0"


def test_a_file_without_the_ending_is_known_by_its_content(write):
    assert linked_files(locate_model(str(write(name="sha256-0a1b")))[0])

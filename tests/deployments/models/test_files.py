import json
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from huggingface_hub import constants

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_deployments.models import files
from lorafleet_deployments.models.files import fingerprint, locate_config, locate_model
from tests.hub import commit_of, point_clients_at, serve_hub

NEEDED = ["config.json", "model.safetensors", "tokenizer.json"]
UNNEEDED = ["pytorch_model.bin", "modeling.py", "onnx/model.onnx", "model/model.safetensors"]


@pytest.fixture
def model(tmp_path):
    for name in NEEDED + UNNEEDED:
        path = tmp_path / "model" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(name)
    return tmp_path / "model"


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    @contextmanager
    def serve(**options):
        with serve_hub({"acme/tiny": model}, **options) as endpoint:
            point_clients_at(endpoint, monkeypatch)
            yield

    return serve


def test_a_folder_has_no_commit(model):
    assert locate_model(str(model)) == (model, None)


def test_only_what_serving_needs_is_downloaded(hub, model):
    with hub():
        folder, commit = locate_model("acme/tiny")
    assert sorted(path.name for path in folder.iterdir()) == NEEDED
    assert commit == commit_of(model)
    assert fingerprint(folder) == fingerprint(model)


def test_a_cached_commit_gains_the_file_that_says_how_it_is_quantized(hub, model, monkeypatch):
    (model / "hf_quant_config.json").write_text("{}")
    with hub():
        with monkeypatch.context() as earlier_release:
            earlier_release.setattr(files, "METADATA_FILES", NEEDED)
            folder, commit = locate_model("acme/tiny")
        assert not (folder / "hf_quant_config.json").exists()
        locate_model("acme/tiny", commit)
    assert (folder / "hf_quant_config.json").exists()


def test_the_configuration_can_be_fetched_alone(hub, model):
    (model / "hf_quant_config.json").write_text("{}")
    with hub():
        folder = locate_config("acme/tiny")
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "hf_quant_config.json"]
    with pytest.raises(ConfigurationError, match=r"no config\.json"):
        locate_config(str(model / "onnx"))


def test_the_shards_are_those_that_the_index_names(hub, model):
    index = {"weight_map": {"a": "layers-0.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    (model / "model.safetensors").rename(model / "layers-0.safetensors")
    (model / "model-other.safetensors").touch()
    with hub():
        assert not list(locate_model("acme/tiny", with_weights=False)[0].glob("*.safetensors"))
        folder, commit = locate_model("acme/tiny")
    assert [path.name for path in folder.glob("*.safetensors")] == ["layers-0.safetensors"]
    assert locate_model("acme/tiny") == locate_model("acme/tiny", commit) == (folder, commit)


def test_a_cached_commit_needs_no_network(hub):
    with hub(requests=(requests := [])):
        folder, commit = locate_model("acme/tiny")
        requests.clear()
        assert locate_model("acme/tiny", commit) == (folder, commit)
    assert requests == []


def test_an_interrupted_download_is_finished(hub):
    with hub():
        folder, commit = locate_model("acme/tiny")
        (folder / "model.safetensors").unlink()
        locate_model("acme/tiny", commit)
    assert (folder / "model.safetensors").is_file()


def test_only_a_complete_cache_serves_while_the_hub_is_down(hub):
    with hub():
        folder, commit = locate_model("acme/tiny")
    assert locate_model("acme/tiny") == (folder, commit)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnavailableError, match="not fully cached"):
        locate_model("acme/tiny")


def test_a_silent_hub_counts_as_down(hub, monkeypatch):
    with hub():
        found = locate_model("acme/tiny")
    monkeypatch.setattr(files, "TIMEOUT_S", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_clients_at(f"http://127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
        assert locate_model("acme/tiny") == found
        with pytest.raises(UnavailableError, match="timed out"):
            locate_model("acme/other")


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("acme/typo", None, "neither a folder nor a model"),
        ("./no/such/folder", None, "neither a folder nor a model"),
        ("acme/tiny", "v9", "no revision v9"),
    ],
)
def test_a_missing_model(hub, name, revision, cause):
    with hub(), pytest.raises(ConfigurationError, match=cause):
        locate_model(name, revision)


def test_a_gated_model_needs_a_token(hub, model):
    with hub(gated=["acme/tiny"]):
        with pytest.raises(ConfigurationError, match=r"gated.*HF_TOKEN"):
            locate_model("acme/tiny")
        assert locate_model("acme/tiny", token="hf_operator")[1] == commit_of(model)


def test_a_model_with_only_pickles(hub, model):
    (model / "model.safetensors").unlink()
    with hub(), pytest.raises(ConfigurationError, match=r"no model\.safetensors"):
        locate_model("acme/tiny")


def test_every_shard_is_required_and_fingerprinted(model):
    shards = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (model / "model.safetensors").rename(model / shards["a"])
    with pytest.raises(ConfigurationError, match=shards["b"]):
        locate_model(str(model))
    (model / shards["b"]).write_text("one")
    before = fingerprint(model)
    (model / shards["b"]).write_text("two")
    assert fingerprint(model) != before


@pytest.mark.parametrize("name", NEEDED)
def test_the_fingerprint_covers_weights_and_config(model, tmp_path, name):
    copy = shutil.copytree(model, tmp_path / "copy")
    (copy / name).write_text("changed")
    assert (fingerprint(copy) == fingerprint(model)) == (name == "tokenizer.json")


def test_no_heavy_imports(model):
    code = (
        f"import sys, lorafleet_deployments.models.files as b; b.locate_model({str(model)!r}); "
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

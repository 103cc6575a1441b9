import json
import shutil
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from adapter_store.base_weights import BaseWeights
from adapter_store.formats.reader import Target, read_adapter
from adapter_store.records import Base
from lorafleet.errors import AdapterRefusedError


@dataclass
class Reader:
    """Reads folders against one base."""

    base_folder: Path
    base: Base
    tokenizer: Path

    def read(self, folder, output=None):
        target = Target("acme", self.base, self.tokenizer, BaseWeights(self.base, self.base_folder))
        return read_adapter(folder, target, output or self.tokenizer.with_name(uuid.uuid4().hex))

    def refusal(self, folder):
        with pytest.raises(AdapterRefusedError) as refused:
            self.read(folder)
        message = str(refused.value)
        assert str(folder.parent) not in message
        assert len(message) < 700
        return message


@dataclass
class Saved:
    """An adapter's folder, to be altered."""

    folder: Path

    @property
    def weights(self):
        return self.folder / "adapter_model.safetensors"

    @property
    def config(self):
        return self.folder / "adapter_config.json"

    def set(self, file="adapter_config.json", **settings):
        path = self.folder / file
        before = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(before | settings))

    def change_tensors(self, change):
        save_file(change(load_file(self.weights)), self.weights)


@pytest.fixture(scope="session")
def make_reader(tmp_path_factory):
    from adapter_store.base_model import describe

    def make(base_id, folder):
        base, tokenizer_json = describe(base_id, folder, None, "weights")
        tokenizer = tmp_path_factory.mktemp("blobs") / "tokenizer.json"
        tokenizer.write_bytes(tokenizer_json)
        return Reader(folder, base, tokenizer)

    return make


@pytest.fixture(scope="session")
def reader(make_reader, tmp_path_factory):
    from tests.models import make_base

    return make_reader("acme/tiny", make_base(tmp_path_factory.mktemp("models") / "tiny"))


@pytest.fixture(scope="session")
def readers(make_reader, tmp_path_factory):
    """By the family of the base."""
    from tests.adapter_store.formats.peft_training import make_base

    return cache(
        lambda family: make_reader(
            family, make_base(tmp_path_factory.mktemp("base") / family, family)
        )
    )


@pytest.fixture(scope="session")
def plain_folder(reader, tmp_path_factory):
    from tests.models import make_adapter

    return make_adapter(reader.base_folder, tmp_path_factory.mktemp("plain"), seed=1)


@pytest.fixture
def saved(plain_folder, tmp_path):
    return Saved(shutil.copytree(plain_folder, tmp_path / "adapter"))

"""A base that is pinned already keeps its meaning, and gains what its release did not record."""

import json
import shutil
from pathlib import Path

import pytest
import redis

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.config import FleetConfig
from lorafleet_cluster.serve import preflight
from lorafleet_deployments.config import BaseSource
from lorafleet_deployments.models.files import fingerprint
from lorafleet_deployments.pinning import open_base
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.database import redis_key

pytestmark = pytest.mark.slow

TINY = Path(__file__).parents[1] / "released/format-3/tiny"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TINY, tmp_path / "tiny")


@pytest.fixture
def start(folder, store, tmp_path):
    async def start(**settings):
        source = BaseSource(model=str(folder), id="tiny", **settings)
        return (await open_base(source, None, Catalog(store), BlobStore(str(tmp_path / "blobs"))))[
            0
        ]

    return start


async def test_a_base_from_an_earlier_release_is_completed(start, folder, store, monkeypatch):
    (folder / "generation_config.json").write_text('{"top_k": 20}')
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}<|start|>")
    whole = await start()
    assert (whole.text.sampling.given(), whole.text.stop_token_ids) == ({"top_k": 20}, (0, 1))
    old = whole.model_dump(exclude={"tokenizer_from": True, "text": {"sampling"}})
    old["text"]["stop_token_ids"] = [0]
    await store.hset(redis_key("bases"), "tiny", json.dumps(old))

    async def refuse(*_):
        raise redis.ReadOnlyError

    with monkeypatch.context() as read_only:
        read_only.setattr(Catalog, "complete", refuse)
        assert (await start()).text.sampling is None
    assert await start() == await Catalog(store).base("tiny") == whole


async def test_modelopts_own_file_is_read_and_pinned(start, folder):
    (file := folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert (await start()).quantization == "modelopt"
    for change in (lambda: file.write_text(file.read_text().replace("FP8", "NVFP4")), file.unlink):
        change()
        with pytest.raises(ConfigurationError, match="not those that the base tiny was pinned"):
            await start()


async def test_a_base_that_was_pinned_without_that_file_learns_its_quantization(
    start, folder, store
):
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    whole = (await start()).model_copy(update={"fingerprint": fingerprint(folder)})
    await store.hset(redis_key("bases"), "tiny", whole.model_dump_json(exclude={"quantization"}))
    assert await start() == await Catalog(store).base("tiny") == whole


async def test_its_choice_of_tokenizer_stands(start, folder, store):
    await start(tokenizer="file")
    with pytest.raises(ConfigurationError, match="pinned with `tokenizer: file`"):
        await start()
    config = FleetConfig(bases=[BaseSource(model=str(folder), id="tiny")])
    with pytest.raises(ConfigurationError, match="another `id`"):
        await preflight.check_catalog(config, store, pytest.fail)

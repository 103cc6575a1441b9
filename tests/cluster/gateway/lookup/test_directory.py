import pytest
import redis

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.gateway.lookup.directory import Directory
from lorafleet_deployments.settings import BaseSource
from lorafleet_store.catalog import Catalog
from lorafleet_store.records import Base, SamplingDefaults, TextFormat
from lorafleet_store.tenants import Tenants
from tests.catalog import add_version

TEXT = TextFormat(tokenizer="", chat_template=None, special_tokens={}, stop_token_ids=())


@pytest.fixture
def directory_of(store, contact):
    """A fleet with these bases, and an adapter `twin` of rank 16 that was pushed to `old`."""

    async def directory_of(*sources):
        catalog = Catalog(store)
        shape = {"context_length": 9, "vocab_size": 9, "modules": {}, "text": TEXT}
        for name in ("old", "twin"):
            await catalog.pin(Base(id=name, commit=None, fingerprint="", architecture="", **shape))
        await add_version(store, "twin", "d", base="old", rank=16)
        sources = [BaseSource.model_validate(source) for source in sources]
        return Directory(sources, catalog, Tenants(store), contact)

    return directory_of


async def test_a_base_added_later_does_not_answer_for_an_adapter(directory_of):
    directory = await directory_of({"model": "old"}, {"model": "twin"})
    assert (await directory.resolve("t", "twin")).label == "twin@1"
    assert (await directory.resolve("another-tenant", "twin")).content is None


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({"model": "twin"}, "made for old"),
        ({"model": "old", "pools": [{"max_rank": 8}]}, "max_rank is 8"),
    ],
)
async def test_an_adapter_that_the_configuration_has_left_behind(directory_of, source, cause):
    with pytest.raises(ConfigurationError, match=cause):
        await (await directory_of(source)).resolve("t", "twin")


async def test_a_base_from_an_earlier_release_is_seen_once_completed(
    directory_of, store, contact, monkeypatch
):
    directory, catalog = await directory_of({"model": "old"}), Catalog(store)
    await contact.begin()

    async def a_second_later():
        directory._bases.clear()
        return await directory.base("old")

    async def away(*_):
        raise redis.ConnectionError

    old = await a_second_later()
    text = TEXT.model_copy(update={"sampling": SamplingDefaults(top_k=5)})
    await catalog.complete(old, old.model_copy(update={"text": text}))
    with monkeypatch.context() as outage:
        outage.setattr(Catalog, "base", away)
        assert await a_second_later() == old
    assert (await a_second_later()).text == text
    monkeypatch.setattr(Catalog, "base", None)  # it never asks again
    assert (await a_second_later()).text == text

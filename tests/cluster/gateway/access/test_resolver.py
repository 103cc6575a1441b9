from collections import Counter

import pytest
import redis
from cachetools import LRUCache

from lorafleet.errors import ConfigurationError
from lorafleet_cluster.gateway.access import cache
from lorafleet_cluster.gateway.access.resolver import ModelResolver, choose_version
from lorafleet_deployments.config import BaseSource
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.records import Base, SamplingDefaults, TextFormat, Version
from lorafleet_store.tenants.tenants import Tenants
from tests.catalog import add_version, staged

TEXT = TextFormat(tokenizer="", chat_template=None, special_tokens={}, stop_token_ids=())


@pytest.fixture
def directory_of(store, monitor):
    """A fleet with these bases, and an adapter `twin` of rank 16 that was pushed to `old`."""

    async def directory_of(*sources):
        catalog = Catalog(store)
        shape = {"context_length": 9, "vocab_size": 9, "modules": {}, "text": TEXT}
        for name in ("old", "twin"):
            await catalog.pin(Base(id=name, commit=None, fingerprint="", architecture="", **shape))
        await add_version(store, "twin", "d", base="old", rank=16)
        sources = [BaseSource.model_validate(source) for source in sources]
        return ModelResolver(sources, catalog, Tenants(store), monitor)

    return directory_of


async def test_a_base_added_later_does_not_answer_for_an_adapter(directory_of):
    resolver = await directory_of({"model": "old"}, {"model": "twin"})
    assert (await resolver.resolve("t", "twin")).label == "twin@1"
    assert (await resolver.resolve("another-tenant", "twin")).content is None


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
    directory_of, store, monitor, monkeypatch
):
    resolver, catalog = await directory_of({"model": "old"}), Catalog(store)
    await monitor.begin()

    async def a_second_later():
        resolver._bases.clear()
        return await resolver.base("old")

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


async def test_another_gateways_push_is_followed_before_the_cache_expires(
    directory_of, store, monitor, monkeypatch
):
    monkeypatch.setattr(cache, "TTLCache", lambda size, _: LRUCache(size))
    resolver = await directory_of({"model": "old"})
    assert (await resolver.resolve("t", "twin")).label == "twin@1"
    await add_version(store, "twin", "e", base="old", rank=16)
    await monitor._poll()
    assert (await resolver.resolve("t", "twin")).label == "twin@2"


def sides(*shares):
    versions = [Version(name="a", number=n + 1, **vars(staged("d"))) for n in range(len(shares))]
    split = list(zip(versions, shares, strict=True))
    return [choose_version(split, f"user-{user}").number for user in range(4000)]


def test_users_are_shared_by_weight():
    counts = Counter(sides(0.7, 0.2, 0.1))
    assert [counts[n] / 4000 for n in (1, 2, 3)] == pytest.approx([0.7, 0.2, 0.1], abs=0.02)


def test_a_canary_that_grows_keeps_its_users():
    assert set(zip(sides(0.9, 0.1), sides(0.5, 0.5), strict=True)) == {(1, 1), (1, 2), (2, 2)}

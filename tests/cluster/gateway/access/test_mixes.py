from dataclasses import replace

import pytest

from lorafleet.errors import InvalidRequestError, NotFoundError, QuotaExceededError
from lorafleet_cluster.gateway.access.resolver import MixResolver, ModelResolver
from lorafleet_cluster.gateway.request import ScaledAdapter
from lorafleet_deployments.config import BaseSource
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.database import redis_key
from lorafleet_store.records import Base, Feature, TextFormat
from lorafleet_store.tenants.rate_limits import MixLimiter
from lorafleet_store.tenants.tenants import Tenants
from tests.catalog import ACTOR, add_tenant, add_version, staged

TEXT = TextFormat(tokenizer="", chat_template=None, special_tokens={}, stop_token_ids=())
TERSE = TEXT.model_copy(update={"chat_template": "terse"})
ADAPTERS = {
    "a": {},
    "b": {"rank": 4},
    "large": {"rank": 30},
    "biased": {"features": {Feature.BIAS}},
    "dora": {"features": {Feature.GAIN}},
    "norms": {"features": {Feature.REPLACEMENT}},
    "terse": {"text": TERSE},
    "foreign": {"text": TEXT.model_copy(update={"tokenizer": "other"})},
    "elsewhere": {"base": "second"},
    "theirs": {"tenant": "rival"},
}


@pytest.fixture
async def new_resolver(store, monitor):
    """Each is another gateway's."""
    catalog, tenants = Catalog(store), Tenants(store)
    shape = {"context_length": 9, "vocab_size": 9, "modules": {}, "text": TEXT}
    for name in ("base", "second"):
        await catalog.pin(Base(id=name, commit=None, fingerprint="", architecture="", **shape))
    await add_tenant(store, "t", max_mixes=2)
    for name, fields in ADAPTERS.items():
        plain = {"base": "base", "size_bytes": 10, "rank": 8}
        await add_version(store, name, name, **plain | fields)
    pools = [{"name": "small", "max_rank": 8}, {"name": "large", "max_rank": 32}]
    sources = [BaseSource(model="base", pools=pools), BaseSource(model="second")]

    def new_resolver():
        return MixResolver(ModelResolver(sources, catalog, tenants, monitor), MixLimiter(store))

    return new_resolver


@pytest.fixture
def mix(new_resolver):
    async def mix(model, *terms, **more):
        adapters = [ScaledAdapter(name=n, scale=s) for n, s in [*terms, *more.items()]]
        return await new_resolver().resolve("t", model, adapters)

    return mix


async def test_a_mix_routes_at_its_summed_rank(mix):
    model = await mix("base", a=0.7, b=-0.3)
    assert model.label == "a@1*0.7+b@1*-0.3"
    assert (model.content.rank, model.content.size_bytes) == (12, 20)
    assert [pool.name for pool in model.pools] == ["large"]
    assert (await mix("base", a=1, biased=1)).content.features == {Feature.BIAS}


@pytest.mark.parametrize(
    ("terms", "billed_as"),
    [
        ([("a", 1), ("a", 0.25), ("a", -0.25)], ("a", 1)),
        ([("a", 0.25), ("a", -0.25)], ("", 0)),
        ([("a", 0.25), ("a", 0.25)], ("a@1*0.5", 0)),
        ([("b", 2), ("biased", 0), ("a", 1)], ("a@1*1+b@1*2", 0)),
    ],
)
async def test_a_mix_is_billed_as_its_sum_however_it_was_written(mix, terms, billed_as):
    assert (await mix("base", *terms)).billed_as == billed_as


async def test_one_sum_has_one_digest(mix):
    same = [
        await mix("base", a=1, b=0.5),
        await mix("", b=0.5, a=1),
        await mix("a", b=0.5),
        await mix("b", ("a@1", 1), ("b", 0.25), ("b", 0.25), ("large", 0)),
    ]
    assert len({model.content for model in same}) == 1
    assert (await mix("base", a=1, b=0.5000001)).content.digest != same[0].content.digest


async def test_what_needs_no_building(mix):
    assert (await mix("base", a=1, b=0)).content.digest == "a"
    assert (await mix("base", dora=1)).label == "dora@1"
    assert (await mix("base", ("a", 1), ("a", -1))).content is None


async def test_a_mix_reports_every_other_base_that_its_parts_were_trained_on(mix, store):
    for name, other_base in [("x", "a quantized copy"), ("y", "a revision"), ("z", "a revision")]:
        version = replace(staged(name, base="base", size_bytes=10, rank=1), other_base=other_base)
        await Versions(store).add(name, version, ACTOR, True)
    assert (await mix("base", a=1, x=1, y=1, z=1)).other_base == "a quantized copy; a revision"
    assert (await mix("base", x=0, y=1)).other_base == (await mix("y")).other_base == "a revision"
    assert (await mix("a", b=1)).other_base == (await mix("base")).other_base == ""


async def test_the_model_decides_between_templates(mix):
    assert (await mix("terse", a=1)).text == TERSE
    assert (await mix("a", terse=1)).text == TEXT
    assert (await mix("base", terse=0)).text == TERSE


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        ({"a": 1, "dora": 1}, "dora@1 has output gains"),
        ({"dora": 0.5}, "cannot be scaled or summed exactly"),
        ({"a": 1, "norms": 0}, "replaced modules"),
        ({"a": 1, "foreign": 1}, "different tokenizers"),
        ({"a": 1, "terse": 1}, "differ in their chat templates"),
        ({"elsewhere": 1}, "made for second, not base"),
        ({"a": 1, "large": 1}, "of rank 38.*--method svd"),
        ({"base": 1}, "is a base model"),
    ],
)
async def test_what_has_no_exact_sum(mix, scales, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        await mix("base", **scales)


async def test_another_tenants_adapter_is_not_found(mix):
    with pytest.raises(NotFoundError):
        await mix("a", theirs=1)


async def test_live_mixes_are_capped_across_gateways(mix, new_resolver, store):
    first, second, third = [await mix("base", a=scale) for scale in (0.1, 0.2, 0.3)]
    for model in (first, second, first, await mix("a")):
        await new_resolver().admit(model)
    with pytest.raises(QuotaExceededError, match=r"2 different mixes.*again in [56]\d s"):
        await new_resolver().admit(third)

    await store.zadd(redis_key("tenant", "t", "mixes"), {first.content.digest: 0})  # its time is up
    await new_resolver().admit(third)

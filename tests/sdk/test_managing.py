from datetime import UTC, datetime, timedelta

import pytest

import lorafleet
from lorafleet.v1 import adapters_pb2 as pb


async def test_each_verb_acts_on_the_handles_alias(scripted, ask):
    scripted.replies["SetAlias"] = {"name": "a", "weights": {2: 0.9, 3: 0.1}, "previous": 1}
    alias = await ask(lambda c: c.model("a").split({2: 90, 3: 10}))
    assert alias == lorafleet.Alias("a", {2: 0.9, 3: 0.1}, previous=1)
    await ask(lambda c: c.model("a@canary").promote(3))
    await ask(lambda c: c.model("a@canary").rollback())
    await ask(lambda c: c.model("a@canary").delete())
    await ask(lambda c: c.model("a").prune(0, timedelta(days=1)))
    assert scripted.requests == [
        pb.SetAliasRequest(alias="a", weights={2: 90, 3: 10}),
        pb.SetAliasRequest(alias="a@canary", weights={3: 1}),
        pb.RollBackAliasRequest(alias="a@canary"),
        pb.DeleteAliasRequest(alias="a@canary"),
        pb.PruneVersionsRequest(name="a", keep_last=0, older_than={"seconds": 86400}),
    ]


async def test_a_rollback_says_what_it_expects(scripted, ask):
    for expected in lorafleet.Alias("a", {3: 1}, previous=2), 3, {2: 9, 3: 1}, {}:
        await ask(lambda c, expected=expected: c.model("a").rollback(expected))
    seen = [{"weights": {3: 1}, "previous": 2}, {"weights": {3: 1}}, {"weights": {2: 9, 3: 1}}, {}]
    assert scripted.requests == [pb.RollBackAliasRequest(alias="a", expected=e) for e in seen]
    with pytest.raises(lorafleet.InvalidRequestError, match="expected must be an Alias"):
        await ask(lambda c: c.model("a").rollback("3"))


async def test_a_version_is_deleted_alone(scripted, ask):
    await ask(lambda c: c.model("a@3").delete())
    assert scripted.requests == [pb.DeleteVersionRequest(name="a", number=3)]


async def test_a_version_may_be_left_unpromoted(scripted, ask):
    await ask(lambda c: c.model("a").push("hf://a/b", promote=False))
    await ask(lambda c: c.model("a").merge([{"name": "b", "scale": 1}], promote=False))
    assert [request.no_promote for request in scripted.requests] == [True, True]
    scripted.replies["GetAdapter"] = {"name": "a"}
    assert (await ask(lambda c: c.model("a").get())).current is None


async def test_both_clients_read_and_change_the_catalog(scripted, client):
    scripted.names = list("abcdefg")
    adapter, last_push = client.model("a").get(), client.model("a").last_push()
    assert adapter.versions[0].create_time == datetime(1970, 1, 1, 0, 1, tzinfo=UTC)
    assert last_push == lorafleet.Push(name="a", state="failed", version=0, error="truncated")
    client.model("f").delete()
    async with lorafleet.AsyncClient() as async_client:
        assert await async_client.model("a").get() == adapter
        assert await async_client.model("a").last_push() == last_push
        await async_client.model("g").delete()
        assert [each.name async for each in async_client.adapters()] == list("abcde")
    assert [each.name for each in client.adapters()] == list("abcde")

import pytest

from lorafleet.errors import AlreadyExistsError, InvalidRequestError, NotFoundError
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.database import PageRequest
from lorafleet_store.fleet.warm_adapters import KeepWarmRule, WarmAdapters
from lorafleet_store.records import Push
from lorafleet_store.tenant_deletion import delete_tenant
from lorafleet_store.tenants.api_keys import ADMIN_KEY_ID, ApiKeys, Grant, hash_key
from lorafleet_store.tenants.tenants import Tenant, Tenants
from tests.catalog import ACTOR, add_tenant, add_version


def new_key(store, tenant="t"):
    return ApiKeys(store).create(Grant(tenant=tenant, scopes={"infer"}), ACTOR)


async def test_a_new_admin_key_ends_the_old_one(store):
    keys = ApiKeys(store)
    for key_hash in ("old", "new", "new"):
        await keys.set_admin_key(key_hash)
    assert await keys.grant("old") is None
    assert (await keys.grant("new")).is_operator
    with pytest.raises(InvalidRequestError, match="LORAFLEET_ADMIN_KEY"):
        await keys.revoke("default", ADMIN_KEY_ID, ACTOR)
    with pytest.raises(InvalidRequestError, match="cannot be suspended or deleted"):
        await delete_tenant(store, "default", ACTOR)


async def test_keys_are_paged_and_revoked_within_their_tenant(store):
    keys = ApiKeys(store)
    for name in ("t", "other"):
        await add_tenant(store, name)
    grants = [await keys.grant(hash_key(await new_key(store))) for _ in range(4)]
    first = await keys.page("t", PageRequest(2))
    second = await keys.page("t", PageRequest(2, first.next_token))
    assert first.items + second.items == sorted(grants, key=lambda grant: grant.id)
    assert second.next_token == ""

    for tenant, key_id in [("other", grants[0].id), ("t", grants[0].id[:-1]), ("t", "")]:
        with pytest.raises(NotFoundError):
            await keys.revoke(tenant, key_id, ACTOR)
    await keys.revoke("t", grants[0].id, ACTOR)
    assert set((await keys.page("t", PageRequest())).items) == set(grants[1:])


async def test_an_interrupted_deletion_can_be_finished_and_leaves_only_records(store, monkeypatch):
    for tenant in ("t", "t2"):
        await add_version(store, "a", "digest", tenant=tenant)
        await WarmAdapters(store).keep(KeepWarmRule(tenant, "a", 1))
        await Catalog(store).pushes.record(tenant, Push(name="refused", state="failed"))
    secret = await new_key(store)

    with monkeypatch.context() as patch:
        patch.delattr(Versions, "delete_adapter")
        with pytest.raises(AttributeError):
            await delete_tenant(store, "t", ACTOR)
    for addition in (new_key(store), add_version(store, "b", "digest")):
        with pytest.raises(NotFoundError, match="no tenant t"):
            await addition
    await delete_tenant(store, "t", ACTOR)
    await Catalog(store).pushes.record("t", Push(name="late", state="failed"))

    assert await Catalog(store).pushes.last("t2", "refused")
    assert await ApiKeys(store).grant(hash_key(secret)) is None
    assert await store.keys("lorafleet:tenant:t:*") == []
    assert "tenant.delete" in [
        event["action"] for _, event in await store.xrange("lorafleet:audit")
    ]
    assert await WarmAdapters(store).kept() == [KeepWarmRule("t2", "a", 1)]
    assert [tenant.name for tenant in (await Tenants(store).page(PageRequest())).items] == ["t2"]
    with pytest.raises(NotFoundError):
        await delete_tenant(store, "t", ACTOR)
    with pytest.raises(AlreadyExistsError, match="deleted tenant"):
        await Tenants(store).create(Tenant(name="t"), ACTOR)

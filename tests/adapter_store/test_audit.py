import pytest

from lorafleet.errors import InvalidRequestError
from lorafleet_store.archive.audit import AuditArchive
from lorafleet_store.blobs.store import BlobStore
from lorafleet_store.catalog.aliases import Aliases
from lorafleet_store.database import PageRequest
from lorafleet_store.names import Reference
from tests.catalog import ACTOR, add_version, add_versions

A = Reference("a")


async def test_the_audit_log_has_each_change_and_nothing_else(store, tmp_path):
    log = AuditArchive(store, BlobStore(str(tmp_path)))
    await add_versions(store, 2)
    await add_version(store, "a", "digest-2")
    await add_version(store, "a", "theirs", tenant="other")
    await Aliases(store).set("t", A, {1: 0.75, 2: 0.25}, "t/key")
    await Aliases(store).roll_back("t", A, "t/key")

    first = await log.page("t", PageRequest(2))
    rest = await log.page("t", PageRequest(5, first.next_token))
    assert [(e.actor, e.action, e.target, e.detail) for e in first.items + rest.items] == [
        ("t/key", "alias.rollback", "a", "1 (75%) + 2 (25%) -> 1"),
        ("t/key", "alias.set", "a", "2 -> 1 (75%) + 2 (25%)"),
        (ACTOR, "alias.set", "a", "1 -> 2"),
        (ACTOR, "version.push", "a@2", "digest-2 from an upload"),
        (ACTOR, "alias.set", "a", "none -> 1"),
        (ACTOR, "version.push", "a@1", "digest-1 from an upload"),
        (ACTOR, "tenant.create", "t", ""),
    ]
    assert rest.next_token == ""
    everybodys = await log.page(None, PageRequest())
    assert {event.tenant for event in everybodys.items} == {"t", "other"}
    with pytest.raises(InvalidRequestError, match="page_token"):
        await log.page("t", PageRequest(token="0-0"))

from datetime import timedelta

import pytest

from lorafleet_store.catalog.aliases import Aliases
from lorafleet_store.catalog.reads import Catalog
from lorafleet_store.catalog.versions import Versions
from lorafleet_store.names import Reference
from lorafleet_store.records import Retention
from tests.catalog import ACTOR, add_version, add_versions

CANARY = Reference("a", "canary")


@pytest.mark.parametrize(
    ("rule", "pruned"),
    [
        (Retention(keep_last=1), [1, 4, 7]),
        (Retention(keep_last=2), [1, 4]),
        (Retention(keep_last=99), []),
        (Retention(keep_for=timedelta()), [1, 4, 7]),
        (Retention(keep_last=1, keep_for=timedelta(days=1)), []),
    ],
)
async def test_pruning_spares_what_is_in_use(store, rule, pruned):
    """6 is current, 5 is its rollback, 3 is the canary, 2 is pinned, and 8 is the newest."""
    await add_versions(store, 6)
    for digest in "xy":
        await add_version(store, "a", digest, promote=False)
    await Aliases(store).set("t", CANARY, {3: 1}, ACTOR)
    gone = await Versions(store).prune("t", "a", lambda adapter: adapter.prunable(rule, {2}), ACTOR)
    assert [version.number for version in gone] == pruned

    adapter = await Catalog(store).adapter("t", "a")
    assert set(adapter.versions) == set(range(1, 9)) - set(pruned)
    assert set(adapter.aliases["default"].history) <= set(adapter.versions)
    assert (await add_version(store, "a", "digest-1")).number == (9 if pruned else 1)

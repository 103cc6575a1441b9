import asyncio

import pytest

from lorafleet.errors import AliasMovedError, InvalidRequestError, NotFoundError
from lorafleet_store.catalog.aliases import MAX_ALIASES, Aliases, ExpectedAlias
from lorafleet_store.names import Reference
from tests.catalog import ACTOR, add_versions, shares

A, CANARY = Reference("a"), Reference("a", "canary")


@pytest.mark.parametrize(
    ("moves", "rollbacks"),
    [
        ([{1: 1}, {2: 1}, {3: 1}], [2, 1]),
        ([{1: 1}, {1: 0.9, 2: 0.1}, {1: 0.5, 2: 0.5}], [1]),
        ([{1: 1}, {1: 0.9, 2: 0.1}, {2: 1}], [1]),
        ([{1: 1}, {2: 1}, {2: 0.9, 3: 0.1}, {2: 1}], [1]),
        ([{1: 1}, {2: 1}, {2: 1}], [1]),
        ([{1: 0.5, 2: 0.5}], []),
        ([{1: 1}, {1: 0.1, 2: 0.9}], [1]),
        ([{1: 1}, {2: 1}, {1: 0.9, 2: 0.1}], [1]),
        ([{1: 1}, {2: 1}, {3: 1}, {2: 0.5, 3: 0.5}, {2: 0.1, 3: 0.9}], [2, 1]),
        ([{1: 1}, {2: 1}, {1: 0.9, 2: 0.1}, {2: 1}], [1]),
        ([{3: 1}, {1: 0.1, 3: 0.9}, {1: 0.9, 3: 0.1}], [3]),
    ],
)
async def test_a_rollback_ends_a_canary_or_undoes_a_promotion(store, moves, rollbacks):
    await add_versions(store, 3, promote=False)
    for weights in moves:
        await Aliases(store).set("t", A, weights, ACTOR)
        assert await shares(store) == weights
    for number in rollbacks:
        await Aliases(store).roll_back("t", A, ACTOR)
        assert await shares(store) == {number: 1}
    with pytest.raises(InvalidRequestError, match="no earlier version"):
        await Aliases(store).roll_back("t", A, ACTOR)


async def test_of_rollbacks_that_expect_the_same_only_one_is_done(store):
    await add_versions(store, 4)
    rollbacks = (Aliases(store).roll_back("t", A, ACTOR, ExpectedAlias({4: 1})) for _ in range(3))
    outcomes = await asyncio.gather(*rollbacks, return_exceptions=True)
    refusals = [each for each in outcomes if isinstance(each, AliasMovedError)]
    assert (len(refusals), await shares(store)) == (2, {3: 1})
    assert "points at version 3, and a rollback would go to version 2" in str(refusals[0])


async def test_an_alias_has_moved_if_its_shares_or_its_way_back_have(store):
    await add_versions(store, 2)
    await Aliases(store).set("t", A, {1: 0.7, 2: 0.3}, ACTOR)
    for stale in (
        ExpectedAlias({2: 1}),
        ExpectedAlias({1: 0.5, 2: 0.5}),
        ExpectedAlias({1: 0.7, 2: 0.3}, 2),
    ):
        with pytest.raises(AliasMovedError):
            await Aliases(store).roll_back("t", A, ACTOR, stale)
    await Aliases(store).roll_back("t", A, ACTOR, ExpectedAlias({1: 0.7, 2: 0.1 + 0.2}, 1))
    assert await shares(store) == {1: 1}


async def test_aliases_point_only_at_versions_and_are_bounded(store):
    aliases = Aliases(store)
    await add_versions(store, 1)
    with pytest.raises(NotFoundError, match="no version a@2"):
        await aliases.set("t", CANARY, {1: 0.5, 2: 0.5}, ACTOR)
    with pytest.raises(InvalidRequestError, match="own name"):
        await aliases.delete("t", A, ACTOR)
    for number in range(MAX_ALIASES):
        await aliases.set("t", Reference("a", f"x{number}"), {1: 1}, ACTOR)
    with pytest.raises(InvalidRequestError, match="Delete one"):
        await aliases.set("t", CANARY, {1: 1}, ACTOR)
    await aliases.delete("t", Reference("a", "x0"), ACTOR)
    await aliases.set("t", CANARY, {1: 1}, ACTOR)
    assert await shares(store, Reference("a", "x0")) == {}

from collections import Counter

import pytest

from lorafleet_cluster.gateway.lookup.splitting import choose
from lorafleet_store.records import Version
from tests.catalog import staged


def sides(*shares):
    versions = [Version(name="a", number=n + 1, **vars(staged("d"))) for n in range(len(shares))]
    split = list(zip(versions, shares, strict=True))
    return [choose(split, f"user-{user}").number for user in range(4000)]


def test_users_are_shared_by_weight():
    counts = Counter(sides(0.7, 0.2, 0.1))
    assert [counts[n] / 4000 for n in (1, 2, 3)] == pytest.approx([0.7, 0.2, 0.1], abs=0.02)


def test_a_canary_that_grows_keeps_its_users():
    assert set(zip(sides(0.9, 0.1), sides(0.5, 0.5), strict=True)) == {(1, 1), (1, 2), (2, 2)}

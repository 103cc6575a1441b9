import random
from collections import Counter

import pytest

from lorafleet_deployments.fairness.policy import (
    Allocation,
    ServiceCounter,
    Share,
    fair_order,
    most_over_share,
    preemption_victims,
)

FLOOD, QUIET = Share("flood"), Share("quiet")


def allocations(share, *sizes, is_protected=False):
    return [
        Allocation(f"{share.tenant}{n}", share, size, is_protected) for n, size in enumerate(sizes)
    ]


def test_waiters_alternate_by_what_their_tenants_would_hold():
    heavy = Share("heavy", 2)
    waiting = allocations(FLOOD, 1, 1) + allocations(heavy, 1, 1, 1) + allocations(QUIET, 1)
    order = fair_order(waiting, held=allocations(FLOOD, 1))
    assert order == ["heavy0", "quiet0", "heavy1", "flood0", "heavy2", "flood1"]


def test_the_tenant_most_over_its_share_gives_up_its_youngest():
    held = allocations(FLOOD, 1, 1, 1) + allocations(Share("other"), 1, 1)
    assert preemption_victims(held, QUIET, 1, lacking=1) == ["flood2"]


def test_nobody_is_preempted_for_a_tenant_that_would_then_be_level():
    held = allocations(FLOOD, 1, 1, 1) + allocations(QUIET, 1, 1)
    assert preemption_victims(held, QUIET, 1, lacking=1) == []
    assert preemption_victims(held, Share("quiet", 2), 1, lacking=1) == ["flood2"]


def test_nobody_is_preempted_in_vain():
    assert preemption_victims(allocations(FLOOD, 5, 5), QUIET, 4, lacking=6) == []


def test_the_lightest_tenant_gets_one_allocation_and_keeps_it():
    mighty = Share("mighty", 1000)
    assert preemption_victims(allocations(mighty, 1, 1), QUIET, 1, lacking=1) == ["mighty1"]
    assert (
        preemption_victims(allocations(mighty, 1) + allocations(QUIET, 1), mighty, 1, lacking=1)
        == []
    )


@pytest.mark.parametrize(
    ("size", "is_protected", "victims"), [(9, False, 1), (9, True, 0), (8, False, 0)], ids=str
)
def test_a_last_allocation_is_preempted_only_if_outsize_and_unprotected(
    size, is_protected, victims
):
    assert (
        len(
            preemption_victims(
                allocations(FLOOD, size, is_protected=is_protected), QUIET, 4, lacking=1
            )
        )
        == victims
    )


def test_growth_is_at_the_expense_of_the_tenant_over_its_share_and_not_of_the_last_to_come():
    assert most_over_share(allocations(FLOOD, 5, 5) + allocations(QUIET, 4, 4)) == "flood1"
    assert (
        most_over_share(allocations(Share("flood", 2), 5, 5) + allocations(QUIET, 4, 4)) == "quiet1"
    )
    assert (
        most_over_share(allocations(FLOOD, 99, is_protected=True) + allocations(QUIET, 1, 1))
        == "quiet1"
    )


@pytest.mark.parametrize("seed", range(50))
def test_room_never_goes_back_and_forth(seed):
    """All that are victims ask again at once, and no time passes."""
    rng = random.Random(seed)
    shares = [Share(f"t{n}", rng.choice([0.01, 1, 1, 3, 100])) for n in range(rng.randint(2, 5))]
    largest, capacity = rng.choice([1, 4, 20]), 20
    waiting = [Allocation(n, rng.choice(shares), rng.randint(1, largest), True) for n in range(40)]
    by_item, held = {each.item: each for each in waiting}, []
    for _ in range(len(by_item) ** 2):
        for taker in map(by_item.get, fair_order(waiting, held)):
            lacking = taker.size + sum(each.size for each in held) - capacity
            victims = [
                by_item[each] for each in preemption_victims(held, taker.share, taker.size, lacking)
            ]
            if lacking <= 0 or victims:
                held = [each for each in held if each not in victims] + [taker]
                waiting = victims + [each for each in waiting if each is not taker]
                break
        else:
            assert sum(each.size for each in held) <= capacity
            return
    pytest.fail("They are still pausing each other.")


def test_service_goes_by_weight_and_time_away_earns_no_credit():
    service, early, late, served = ServiceCounter(), Share("early"), Share("late", 3), Counter()
    for active in [[early]] * 100 + [[early, late]] * 100:
        service.set_active(share.tenant for share in active)
        service.charge(next_ := min(active, key=lambda share: service.level(share.tenant)), 1)
        served[next_] += 1
    assert served[late] == pytest.approx(75, abs=1)


def test_leaving_for_a_moment_clears_no_debt():
    service = ServiceCounter()
    service.charge(FLOOD, 10)
    service.set_active(["quiet"])
    assert service.level("flood") - service.level("quiet") == 10
    service.set_active([])
    assert service.level("flood") == service.level("quiet")

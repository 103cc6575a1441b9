"""The two rules of sharing by weight.

Room, such as a slot, is held: it goes to the tenant that holds least, and the one that holds most
gives way. Work, such as reading a prompt, is spent: it goes to the tenant that has had least.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

MIN_RUN_TOKENS = 16  # tokens. A tenant's last answer has such a run before it can be paused
OUTSIZE_FACTOR = 2  # that answer gives way only to a tenant that needs under 1/OUTSIZE of its room


class Share(NamedTuple):
    """Whose work something is, and how much that tenant counts beside others."""

    tenant: str
    weight: float = 1.0


class Allocation(NamedTuple, Generic[T]):
    """Room that something has, or waits for."""

    item: T
    share: Share
    size: int
    is_protected: bool = False  # it has yet to have its run since it got its room


def fair_order(waiting: Iterable[Allocation[T]], held: Iterable[Allocation[T]]) -> list[T]:
    """Sorts waiters by what their tenant would hold before them. Equals keep their order."""
    sizes: defaultdict[str, int] = defaultdict(int)
    for allocation in held:
        sizes[allocation.share.tenant] += allocation.size
    ranked, weights = [], dict[str, float]()
    for order, (item, (tenant, weight), size, _) in enumerate(waiting):
        # One weight for each tenant, so that a change of it cannot upset the tenant's own order.
        ranked.append((sizes[tenant] / weights.setdefault(tenant, weight), order, item))
        sizes[tenant] += size
    return [item for _, _, item in sorted(ranked)]


def preemption_victims(
    held: Sequence[Allocation[T]], taker: Share, size: int, lacking: int
) -> list[T]:
    """Who is paused so that `taker` gets `size`, of which `lacking` is not free. Perhaps nobody.

    `held` is oldest first. The tenant furthest ahead gives up its youngest, but only to one that
    will still be behind it. So room never goes back and forth. Whatever the weights, a tenant may
    always have one holding, unless that is outsize.
    """
    tenants = _by_tenant(held)
    own = tenants.pop(taker.tenant, _TenantUsage()).size
    wanted = own + size

    def can_spare(tenant: _TenantUsage[T]) -> bool:
        if len(tenant.allocations) > 1:
            return tenant.level > wanted / taker.weight or (not own and tenant.size > wanted)
        return tenant.size > OUTSIZE_FACTOR * wanted and not tenant.allocations[0].is_protected

    paused = []
    while lacking > 0:
        if not (able := list(filter(can_spare, tenants.values()))):
            return []
        youngest = max(able, key=lambda tenant: (len(tenant.allocations) > 1, tenant.level)).pop()
        paused.append(youngest.item)
        lacking -= youngest.size
    return paused


def most_over_share(held: Sequence[Allocation[T]]) -> T:
    """Who is paused when holdings outgrow their room. `held` is oldest first."""
    tenants = _by_tenant(held).values()
    if able := [
        each
        for each in tenants
        if len(each.allocations) > 1 or not each.allocations[0].is_protected
    ]:
        return max(able, key=lambda tenant: tenant.level).pop().item
    return held[-1].item


class ServiceCounter:
    """How much work each tenant has had, for its weight. Time away earns no credit."""

    def __init__(self) -> None:
        self._levels: dict[str, float] = {}  # of those that are above the floor
        self._floor = 0.0

    def level(self, tenant: str) -> float:
        return self._levels.get(tenant, self._floor)

    def charge(self, share: Share, amount: float) -> None:
        self._levels[share.tenant] = self.level(share.tenant) + amount / share.weight

    def set_active(self, tenants: Iterable[str]) -> None:
        """Newcomers start level with the least served of these. With none, all start afresh."""
        if levels := [self.level(tenant) for tenant in tenants]:
            self._floor = min(levels)
            self._levels = {t: level for t, level in self._levels.items() if level > self._floor}
        else:
            self._levels, self._floor = {}, 0.0


class _TenantUsage(Generic[T]):
    def __init__(self) -> None:
        self.allocations: list[Allocation[T]] = []
        self.size = 0

    @property
    def level(self) -> float:
        return self.size / self.allocations[-1].share.weight

    def pop(self) -> Allocation[T]:
        self.size -= self.allocations[-1].size
        return self.allocations.pop()


def _by_tenant(held: Iterable[Allocation[T]]) -> dict[str, _TenantUsage[T]]:
    tenants: defaultdict[str, _TenantUsage[T]] = defaultdict(_TenantUsage)
    for allocation in held:
        tenant = tenants[allocation.share.tenant]
        tenant.allocations.append(allocation)
        tenant.size += allocation.size
    return tenants

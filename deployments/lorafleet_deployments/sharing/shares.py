"""The two rules of sharing by weight.

Room, such as a slot, is held: it goes to the tenant that holds least, and the one that holds most
gives way. Work, such as reading a prompt, is spent: it goes to the tenant that has had least.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

LEAST_RUN = 16  # tokens. A tenant's last answer has such a run before it can be paused
OUTSIZE = 2  # that answer gives way only to a tenant that needs under 1/OUTSIZE of its room


class Share(NamedTuple):
    """Whose work something is, and how much that tenant counts beside others."""

    tenant: str
    weight: float = 1.0


class Holding(NamedTuple, Generic[T]):
    """Room that something has, or waits for."""

    item: T
    share: Share
    size: int
    is_new: bool = False  # it has yet to have its run since it got its room


def in_turn(waiting: Iterable[Holding[T]], held: Iterable[Holding[T]]) -> list[T]:
    """Sorts waiters by what their tenant would hold before them. Equals keep their order."""
    sizes: defaultdict[str, int] = defaultdict(int)
    for holding in held:
        sizes[holding.share.tenant] += holding.size
    ranked, weights = [], dict[str, float]()
    for order, (item, (tenant, weight), size, _) in enumerate(waiting):
        # One weight for each tenant, so that a change of it cannot upset the tenant's own order.
        ranked.append((sizes[tenant] / weights.setdefault(tenant, weight), order, item))
        sizes[tenant] += size
    return [item for _, _, item in sorted(ranked)]


def giving_way(held: Sequence[Holding[T]], taker: Share, size: int, lacking: int) -> list[T]:
    """Who is paused so that `taker` gets `size`, of which `lacking` is not free. Perhaps nobody.

    `held` is oldest first. The tenant furthest ahead gives up its youngest, but only to one that
    will still be behind it. So room never goes back and forth. Whatever the weights, a tenant may
    always have one holding, unless that is outsize.
    """
    tenants = _by_tenant(held)
    own = tenants.pop(taker.tenant, _Tenant()).size
    wanted = own + size

    def can_spare(tenant: _Tenant[T]) -> bool:
        if len(tenant.holdings) > 1:
            return tenant.level > wanted / taker.weight or (not own and tenant.size > wanted)
        return tenant.size > OUTSIZE * wanted and not tenant.holdings[0].is_new

    paused = []
    while lacking > 0:
        if not (able := list(filter(can_spare, tenants.values()))):
            return []
        youngest = max(able, key=lambda tenant: (len(tenant.holdings) > 1, tenant.level)).pop()
        paused.append(youngest.item)
        lacking -= youngest.size
    return paused


def furthest_ahead(held: Sequence[Holding[T]]) -> T:
    """Who is paused when holdings outgrow their room. `held` is oldest first."""
    tenants = _by_tenant(held).values()
    if able := [each for each in tenants if len(each.holdings) > 1 or not each.holdings[0].is_new]:
        return max(able, key=lambda tenant: tenant.level).pop().item
    return held[-1].item


class Service:
    """How much work each tenant has had, for its weight. Time away earns no credit."""

    def __init__(self) -> None:
        self._levels: dict[str, float] = {}  # of those that are above the floor
        self._floor = 0.0

    def level(self, tenant: str) -> float:
        return self._levels.get(tenant, self._floor)

    def charge(self, share: Share, amount: float) -> None:
        self._levels[share.tenant] = self.level(share.tenant) + amount / share.weight

    def note_active(self, tenants: Iterable[str]) -> None:
        """Newcomers start level with the least served of these. With none, all start afresh."""
        if levels := [self.level(tenant) for tenant in tenants]:
            self._floor = min(levels)
            self._levels = {t: level for t, level in self._levels.items() if level > self._floor}
        else:
            self._levels, self._floor = {}, 0.0


class _Tenant(Generic[T]):
    def __init__(self) -> None:
        self.holdings: list[Holding[T]] = []
        self.size = 0

    @property
    def level(self) -> float:
        return self.size / self.holdings[-1].share.weight

    def pop(self) -> Holding[T]:
        self.size -= self.holdings[-1].size
        return self.holdings.pop()


def _by_tenant(held: Iterable[Holding[T]]) -> dict[str, _Tenant[T]]:
    tenants: defaultdict[str, _Tenant[T]] = defaultdict(_Tenant)
    for holding in held:
        tenant = tenants[holding.share.tenant]
        tenant.holdings.append(holding)
        tenant.size += holding.size
    return tenants

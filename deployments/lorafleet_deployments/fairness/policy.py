"""The rules of weighted fair sharing. They use no I/O and no clock.

Space, such as a slot or KV pages, is held. It goes to the tenant that holds least for its weight,
and the tenant that holds most is preempted: see `fair_order` and `preemption_victims`.

Work, such as prefill, is spent. It goes to the tenant that has had least for its weight: see
`ServiceCounter`.

Background work is a class below all of that. Tenants share it by the same rules, but it gets only
what interactive work leaves, and gives that back on demand: see `background_victims`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")
Account: TypeAlias = tuple[str, bool]  # a tenant, and whether its work is background

# A tenant's only allocation is protected from preemption until it has generated this many tokens.
MIN_RUN_TOKENS = 16
# After that, it is preempted only for a tenant that needs under 1/OUTSIZE_FACTOR of its space.
OUTSIZE_FACTOR = 2


class Share(NamedTuple):
    """The tenant that some work belongs to, and its weight relative to other tenants."""

    tenant: str
    weight: float = 1.0
    is_background: bool = False

    @property
    def account(self) -> Account:
        """What the work is counted against. A tenant's background work is counted apart."""
        return self.tenant, self.is_background


class Allocation(NamedTuple, Generic[T]):
    """Space that an item holds or waits for."""

    item: T
    share: Share
    size: int
    is_protected: bool = False  # it has not had its minimum run since it was admitted


def fair_order(waiting: Iterable[Allocation[T]], held: Iterable[Allocation[T]]) -> list[T]:
    """Sort waiters by the weighted space that their tenant would hold before them.

    Ties keep their order.
    """
    sizes: defaultdict[str, int] = defaultdict(int)
    for allocation in held:
        sizes[allocation.share.tenant] += allocation.size
    ranked, weights = [], dict[str, float]()
    for order, (item, (tenant, weight, _), size, _) in enumerate(waiting):
        # One weight for each tenant, so that changing it cannot reorder the tenant's own waiters.
        ranked.append((sizes[tenant] / weights.setdefault(tenant, weight), order, item))
        sizes[tenant] += size
    return [item for _, _, item in sorted(ranked)]


def preemption_victims(
    held: Sequence[Allocation[T]], taker: Share, size: int, lacking: int
) -> list[T]:
    """Return what to preempt so that `taker` gets `size`, of which `lacking` is not free.

    The list is empty if fairness does not allow it. `held` is oldest first.

    The tenant most over its share gives up its youngest allocation, but only to a tenant that will
    still hold less, so space never goes back and forth. Whatever the weights, a tenant may always
    have one allocation, unless that is outsize.
    """
    tenants = _by_tenant(held)
    own = tenants.pop(taker.tenant, _TenantUsage()).size
    wanted = own + size

    def can_spare(tenant: _TenantUsage[T]) -> bool:
        if len(tenant.allocations) > 1:
            is_ahead = tenant.weighted_size > wanted / taker.weight
            return is_ahead or (not own and tenant.size > wanted)
        return tenant.size > OUTSIZE_FACTOR * wanted and not tenant.allocations[0].is_protected

    victims = []
    while lacking > 0:
        if not (candidates := list(filter(can_spare, tenants.values()))):
            return []
        tenant = max(candidates, key=lambda each: (len(each.allocations) > 1, each.weighted_size))
        youngest = tenant.pop()
        victims.append(youngest.item)
        lacking -= youngest.size
    return victims


def background_victims(held: Iterable[Allocation[T]], lacking: int) -> list[T]:
    """Return background work to preempt for interactive work: enough, or else all there is.

    The tenant with the most for its weight gives up its youngest. `held` is oldest first.
    """
    tenants = _by_tenant(each for each in held if each.share.is_background).values()
    victims = []
    while lacking > 0 and (candidates := [each for each in tenants if each.allocations]):
        youngest = max(candidates, key=lambda each: each.weighted_size).pop()
        victims.append(youngest.item)
        lacking -= youngest.size
    return victims


def most_over_share(held: Sequence[Allocation[T]]) -> T:
    """Return what to preempt when allocations outgrow their space. `held` is oldest first."""
    if background := background_victims(held, 1):
        return background[0]
    candidates = [
        tenant
        for tenant in _by_tenant(held).values()
        if len(tenant.allocations) > 1 or not tenant.allocations[0].is_protected
    ]
    if not candidates:
        return held[-1].item
    return max(candidates, key=lambda tenant: tenant.weighted_size).pop().item


class ServiceCounter:
    """Counts the work that each tenant has had, divided by its weight.

    This is the virtual time of weighted fair queuing. An idle tenant earns no credit.
    """

    def __init__(self) -> None:
        self._levels: dict[str, float] = {}  # only those above the floor
        self._floor = 0.0

    def level(self, tenant: str) -> float:
        return self._levels.get(tenant, self._floor)

    def charge(self, share: Share, amount: float) -> None:
        self._levels[share.tenant] = self.level(share.tenant) + amount / share.weight

    def set_active(self, tenants: Iterable[str]) -> None:
        """Start newcomers level with the least served of these. With none, reset every count."""
        if levels := [self.level(tenant) for tenant in tenants]:
            self._floor = min(levels)
            self._levels = {t: level for t, level in self._levels.items() if level > self._floor}
        else:
            self._levels, self._floor = {}, 0.0


class _TenantUsage(Generic[T]):
    """One tenant's allocations, oldest first, and their total size."""

    def __init__(self) -> None:
        self.allocations: list[Allocation[T]] = []
        self.size = 0

    @property
    def weighted_size(self) -> float:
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

"""A request, as scheduling sees it."""

from collections.abc import Sequence
from dataclasses import dataclass

from lorafleet_store.work import Task


@dataclass(eq=False, slots=True, kw_only=True)
class Job(Task):
    tenant: str
    pools: tuple[str, ...]  # those that can serve it
    size_bytes: int = 0  # its adapter's
    weight: float = 1.0  # its tenant's
    prefixes: Sequence[int] = ()  # from `prefixes.hash_prefixes`

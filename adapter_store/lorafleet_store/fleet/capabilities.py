"""What a pool can serve, as plain data, so that pushes and routing need no running replica."""

from collections.abc import Mapping
from dataclasses import dataclass

from lorafleet_store.names import FullName
from lorafleet_store.records import FEATURE_OF_FACTORS, Content, Feature


@dataclass(frozen=True)
class Capabilities:
    features: frozenset[Feature]
    max_rank: int
    max_adapter_bytes: int
    fixed_set: frozenset[FullName] | None = None  # None: it loads any adapter on demand
    takes_lora_on: bool = False  # whether that setting can add to its features

    def why_not(self, content: Content, name: FullName | None) -> str | None:
        """Returns why this pool cannot serve an adapter exactly, with the remedy, or None.

        An adapter that is still being pushed has no name.
        """
        if self.fixed_set is not None and name not in self.fixed_set:
            return "it serves a fixed set of adapters; add a pool without `adapters`"
        if missing := content.features - self.features:
            names = ", ".join(sorted(missing))
            if self.takes_lora_on and missing.issubset(FEATURE_OF_FACTORS.values()):
                return f"it does not apply {names}; set {lora_on_setting(self.features | missing)}"
            return f"its engine does not apply {names}; add one that does"
        if content.rank > self.max_rank:
            return f"its max_rank is {self.max_rank}; set `max_rank: {content.rank}` or more"
        if content.size_bytes > self.max_adapter_bytes:
            return (
                f"its caches hold {self.max_adapter_bytes:,} bytes; set `host_cache` and "
                f"`disk_cache` to {content.size_bytes} or more"
            )
        return None


def lora_on_setting(features: frozenset[Feature]) -> str:
    """Returns the pool setting that turns on whichever of these features it can."""
    kinds = (kind for kind, feature in FEATURE_OF_FACTORS.items() if feature in features)
    return f"`lora_on: [{', '.join(kinds)}]`"


def why_no_pool_serves(
    pools: Mapping[str, Capabilities], content: Content, name: FullName | None = None
) -> str | None:
    """Returns each pool's reason, or None if one of them can serve the adapter."""
    reasons = {pool: capabilities.why_not(content, name) for pool, capabilities in pools.items()}
    if not all(reasons.values()):
        return None
    return " ".join(f"Pool {pool}: {reason}." for pool, reason in reasons.items())

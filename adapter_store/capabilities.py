"""What a pool can serve, as plain data: push and routing know it with no replica running."""

from dataclasses import dataclass

from adapter_store.records import Content, Feature


@dataclass(frozen=True)
class Capabilities:
    features: frozenset[Feature]
    max_rank: int
    max_adapter_bytes: int

    def why_not(self, content: Content) -> str | None:
        """Why this pool cannot serve an adapter exactly, and what would change that."""
        if missing := content.features - self.features:
            return f"its engine does not apply {', '.join(sorted(missing))}"
        if content.rank > self.max_rank:
            return f"its max_rank is {self.max_rank}, and the adapter needs {content.rank}"
        if content.size_bytes > self.max_adapter_bytes:
            return (
                f"its host_cache or disk_cache holds {self.max_adapter_bytes:,} bytes, and the "
                f"adapter needs {content.size_bytes:,}"
            )
        return None

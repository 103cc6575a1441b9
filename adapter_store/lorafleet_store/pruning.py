"""Which of an adapter's versions a rule lets go."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from lorafleet.errors import InvalidRequestError
from lorafleet_store.catalog import Adapter
from lorafleet_store.records import Version


@dataclass(frozen=True)
class Rule:
    keep_last: int | None = None
    older_than: timedelta | None = None

    def __post_init__(self) -> None:
        if self.keep_last is None and self.older_than is None:
            raise InvalidRequestError("Say what to prune: give keep_last, older_than or both.")
        if (self.keep_last or 0) < 0 or (self.older_than or timedelta()) < timedelta():
            raise InvalidRequestError("Give a keep_last and an older_than of 0 or more.")

    def choose(self, adapter: Adapter, pinned: Collection[int] = ()) -> list[Version]:
        """Never the newest, or one that an alias points at or would after one rollback."""
        spared = {*pinned, *sorted(adapter.versions, reverse=True)[: self.keep_last or 1]}
        for alias in adapter.aliases.values():
            spared.update(alias.weights, alias.history[-1:])
        now = datetime.now(UTC)
        return [
            version
            for number, version in adapter.versions.items()
            if number not in spared
            and (self.older_than is None or now - version.created >= self.older_than)
        ]

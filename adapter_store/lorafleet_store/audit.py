"""The audit log: who changed what. An event is written in the same transaction as its change.

audit            stream of every tenant's recent events. `archive/audit.py` moves and lists them
audit:cursors    hash: `journal` and `archive` -> the position of the last event that each has
"""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, Self

from lorafleet_store.database import Database, redis_key

STREAM, CURSORS = redis_key("audit"), redis_key("audit", "cursors")
START = "0-0"  # before any event
BY_RULE = "by the retention rule"  # the detail of a `version.prune` that came with a push

StreamEntry = tuple[str, dict[str, str]]  # a position and an event's fields, as the stream has them


class StreamId(NamedTuple):
    """An event's position in the log: its id in the Redis stream, in a form that sorts."""

    milliseconds: int
    sequence: int

    @classmethod
    def parse(cls, text: str) -> Self:
        milliseconds, sequence = text.split("-")
        return cls(int(milliseconds), int(sequence))

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.milliseconds / 1000, UTC)

    def __str__(self) -> str:
        return f"{self.milliseconds}-{self.sequence}"


@dataclass(frozen=True)
class AuditEvent:
    time: datetime
    tenant: str
    actor: str
    action: str
    target: str
    detail: str

    @property
    def deleted_versions(self) -> list[int]:
        """The numbers of the target adapter's versions that went with this event."""
        match self.action:
            case "version.prune" | "version.delete":
                return [int(self.target.partition("@")[2])]
            case "adapter.delete":
                return list(map(int, self.detail.removeprefix("versions ").split(",")))
        return []


def append_event(
    pipe: Database, tenant: str, actor: str, action: str, target: str, detail: str = ""
) -> None:
    """Queues an event on `pipe`, so that it commits with the change that it describes."""
    fields = {"actor": actor, "action": action, "target": target, "detail": detail}
    pipe.xadd(STREAM, fields | {"tenant": tenant})


class AuditLog:
    """Appends to the log and follows it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def record(
        self, tenant: str, actor: str, action: str, target: str, detail: str = ""
    ) -> None:
        """Appends an event for a change that is not made in a transaction."""
        async with self._database.pipeline() as pipe:
            append_event(pipe, tenant, actor, action, target, detail)
            await pipe.execute()

    async def end(self) -> str:
        """Returns the position of the newest event, which may have been archived."""
        async with self._database.pipeline(transaction=False) as pipe:
            pipe.xrevrange(STREAM, count=1).hget(CURSORS, "archive")
            newest, archived = await pipe.execute()
        return str(newest[0][0] if newest else archived or START)

    async def follow(self, position: str, wait_s: float) -> tuple[list[AuditEvent], str]:
        """Waits for any tenant's events after a position. Returns them and the new position."""
        found = await self._database.xread({STREAM: position}, block=int(1000 * wait_s))
        entries = found[0][1] if found else []
        events = [AuditEvent(StreamId.parse(each).time, **fields) for each, fields in entries]
        return events, entries[-1][0] if entries else position

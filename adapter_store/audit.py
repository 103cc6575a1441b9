"""Who changed what. An event is written in the same transaction as its change.

audit             stream of every tenant's events
tenant:T:audit    stream of one tenant's. Outlives the tenant
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from adapter_store.database import Database, key
from adapter_store.paging import Page, PageRequest, bad_token


@dataclass(frozen=True)
class Event:
    time: datetime
    tenant: str
    actor: str
    action: str
    target: str
    detail: str


def note(
    pipe: Database, tenant: str, actor: str, action: str, target: str, detail: str = ""
) -> None:
    fields = {"actor": actor, "action": action, "target": target, "detail": detail}
    for stream in (key("audit"), key("tenant", tenant, "audit")):
        pipe.xadd(stream, fields | {"tenant": tenant})


class AuditLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def record(
        self, tenant: str, actor: str, action: str, target: str, detail: str = ""
    ) -> None:
        """For a change that is not made in a transaction."""
        async with self._database.pipeline() as pipe:
            note(pipe, tenant, actor, action, target, detail)
            await pipe.execute()

    async def page(self, tenant: str | None, wanted: PageRequest) -> Page[Event]:
        """Newest first. With no tenant, everybody's."""
        if not re.fullmatch(r"([1-9][0-9]{0,17}-[0-9]{1,18})?", wanted.token):
            raise bad_token()
        stream = key("tenant", tenant, "audit") if tenant else key("audit")
        before = f"({wanted.token}" if wanted.token else "+"
        entries = await self._database.xrevrange(stream, before, count=wanted.size + 1)
        events = [Event(_time(position), **fields) for position, fields in entries[: wanted.size]]
        return Page(events, wanted.next_token([position for position, _ in entries]))

    async def end(self) -> str:
        """The position to follow the log from."""
        entries = await self._database.xrevrange(key("audit"), count=1)
        return str(entries[0][0]) if entries else "0"

    async def follow(self, position: str, wait_s: float) -> tuple[list[Event], str]:
        """Everybody's events after a position, as soon as there are any, and the new position."""
        found = await self._database.xread({key("audit"): position}, block=int(1000 * wait_s))
        entries = found[0][1] if found else []
        events = [Event(_time(each), **fields) for each, fields in entries]
        return events, entries[-1][0] if entries else position


def _time(position: str) -> datetime:
    return datetime.fromtimestamp(int(position.partition("-")[0]) / 1000, UTC)

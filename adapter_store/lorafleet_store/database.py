"""The Redis connection: keys, transactions, format versions and pagination.

fleet    hash: format_version, id, and `restoring` during a restore or `restored` after one. Once
         the id has changed, `lineage` is the first id that it had
"""

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import redis
import redis.asyncio
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from lorafleet.errors import ConfigurationError, InvalidRequestError, UnavailableError

FORMAT_VERSION = 3  # of Redis's keys, a data folder, the blob store's layout and a backup
FIRST_RELEASED_FORMAT = 2
TIMEOUT_S = 10
DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE = 100, 1000

CONNECTION_ERRORS = (redis.ConnectionError, redis.TimeoutError)
# A failover leaves connections on what has become a replica. New ones find the primary.
RECONNECT_ERRORS = (*CONNECTION_ERRORS, redis.ReadOnlyError)
# Why Redis refuses a write. By exception class, or else by the reply's first word, which redis-py
# drops if it has a class for it.
REFUSALS: dict[type[Exception] | str, str] = {
    redis.ReadOnlyError: "it is a read-only replica",
    redis.OutOfMemoryError: "its memory is full",
    redis.exceptions.MasterDownError: "it is a replica that has lost its primary",
    redis.exceptions.NoPermissionError: "the fleet's user lacks a permission",
    "MISCONF": "it cannot write to its disk",
    "NOREPLICAS": "too few of its replicas are up",
    "BUSY": "it is busy with a long script, such as a backup",
}

# redis-py types every reply as a union of its sync and async forms, which no caller can use.
Database: TypeAlias = Any
T = TypeVar("T")

# Lua that defines `now` in seconds. Redis's clock is the one that all gateways share.
NOW = "local time = redis.call('TIME') local now = time[1] + time[2] / 1e6"
EVEN_IF_FULL = "#!lua flags=allow-oom\n"  # begins a script that makes room, or needs next to none
SET_FORMAT = f"{EVEN_IF_FULL} redis.call('HSET', KEYS[1], 'format_version', ARGV[1])"
INITIALIZE_IF_EMPTY = """
if redis.call('EXISTS', KEYS[1]) == 0 then
    redis.call('HSET', KEYS[1], 'format_version', ARGV[1], 'id', ARGV[2])
end
"""


def redis_key(*parts: str) -> str:
    """Joins parts into a key. Each must be a checked name, with no colon, or keys may collide."""
    return ":".join(("lorafleet", *parts))


def tenant_key(tenant: str, *parts: str) -> str:
    """Returns the key of a tenant's record, or of something else that it owns."""
    return redis_key("tenant", tenant, *parts)


FLEET_KEY = redis_key("fleet")


def open_unchecked(url: str, timeout_s: float = TIMEOUT_S) -> Database:
    """Returns a client, without checking whose data Redis holds or in which format."""
    timeouts = {"socket_timeout": timeout_s, "socket_connect_timeout": TIMEOUT_S}
    # A URL may not change the shape of replies, or have a change whose reply was lost sent again.
    fixed = {
        "protocol": 2,
        "decode_responses": True,
        "retry": Retry(NoBackoff(), 0, RECONNECT_ERRORS),
    }
    settings: dict[str, Any] = {**timeouts, **parse_url(url), **fixed}
    return redis.asyncio.Redis.from_pool(redis.asyncio.BlockingConnectionPool(**settings))


async def connect(url: str) -> Database:
    """Connects to a fleet's Redis and checks its format. An empty one becomes a new fleet's."""
    database = open_unchecked(url)
    try:
        with translate_redis_errors():
            await database.eval(INITIALIZE_IF_EMPTY, 1, FLEET_KEY, FORMAT_VERSION, uuid.uuid4().hex)
            await fleet_id(database)
    except BaseException:
        await database.aclose()
        raise
    return database


async def fleet_id(database: Database) -> str:
    """Returns the fleet's id, or rejects data that this release must not touch."""
    if not (fleet := await database.hgetall(FLEET_KEY)):
        raise ConfigurationError("This Redis holds no fleet. Check `redis_url` or --data-dir.")
    check_format("The catalog", int(fleet.get("format_version", 0)))
    if "restoring" in fleet:
        raise ConfigurationError(
            "A restore into this Redis has not finished, so the catalog is not whole. Wait for "
            "it, or run `lorafleet restore` again."
        )
    return str(fleet["id"])


def lineage_of(fleet: Mapping[str, str]) -> str:
    """Returns the id that a catalog shares with its backups and the catalogs restored from them."""
    return fleet.get("lineage") or fleet.get("id", "")


async def migrate(database: Database) -> None:
    """Upgrades format 2 to 3, which has an archive and one audit stream for all tenants."""
    if await database.hget(FLEET_KEY, "format_version") == "2":
        async for copy in database.scan_iter(tenant_key("*", "audit"), 1000, "stream"):
            await database.unlink(copy)
        await database.eval(SET_FORMAT, 1, FLEET_KEY, 3)


def check_format(what: str, found: int) -> None:
    """Rejects a format version that this release cannot read."""
    if found > FORMAT_VERSION:
        raise ConfigurationError(
            f"{what} is in format {found}, and this release reads up to {FORMAT_VERSION}. Nothing "
            "was changed. Upgrade lorafleet."
        )
    if found < FIRST_RELEASED_FORMAT:
        raise ConfigurationError(
            f"{what} is in format {found}, from before the first release, and cannot be read. "
            "Nothing was changed. Start with empty storage, and push the adapters again."
        )


async def transaction(
    database: Database, attempt: Callable[[Database], Awaitable[T]], *watched: str
) -> T:
    """Runs an optimistic transaction, and retries it whenever a watched key has changed.

    `attempt` reads, calls `multi`, and then writes.
    """
    async with database.pipeline() as pipe:
        while True:
            try:
                await pipe.watch(*watched)
                result = await attempt(pipe)
                await pipe.execute()
                return result
            except redis.WatchError as error:
                # redis-py says this of a lost reply too, when the change may have been made.
                if isinstance(error.__context__, RECONNECT_ERRORS):
                    raise error.__context__ from None


def refusal_kind(error: redis.ResponseError) -> type[Exception] | str:
    """Returns the key under which `REFUSALS` would list this error."""
    if type(error) in REFUSALS:
        return type(error)
    # A pipeline puts its command first, and some releases show the reply as a tuple.
    reply = str(error).rpartition("of pipeline caused error: ")[2].lstrip("('\"")
    return reply.partition(" ")[0]


@contextmanager
def translate_redis_errors() -> Iterator[None]:
    """Turns an outage or a refused write into an UnavailableError that hides Redis's address."""
    try:
        yield
    except redis.BusyLoadingError as error:
        raise UnavailableError("Redis is still loading its data. Try again shortly.") from error
    except CONNECTION_ERRORS as error:
        raise UnavailableError(
            "The fleet cannot reach Redis. Try again shortly. If this call was a change, look "
            "first whether it was made."
        ) from error
    except redis.ResponseError as error:
        if not (cause := REFUSALS.get(refusal_kind(error))):
            raise
        raise UnavailableError(f"Redis takes no changes: {cause}. Tell the operator.") from error


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    next_token: str  # empty on the last page


@dataclass(frozen=True)
class PageRequest:
    """Which page to list. A token is a position, so changes between pages repeat nothing."""

    size: int = DEFAULT_PAGE_SIZE
    token: str = ""

    @classmethod
    def checked(cls, size: int, token: str) -> "PageRequest":
        """Validates a caller's page size, and applies its default and its limit."""
        if size < 0:
            raise InvalidRequestError("Give a page_size of 0 or more.", param="page_size")
        return cls(min(size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE), token)

    def next_token(self, positions: Sequence[str]) -> str:
        """Returns the next page's token, given up to `size + 1` positions from this page on."""
        return positions[self.size - 1] if len(positions) > self.size else ""


def invalid_page_token() -> InvalidRequestError:
    return InvalidRequestError("Give no page_token but one from this call.", param="page_token")


async def page_of_names(database: Database, names: str, page_request: PageRequest) -> Page[str]:
    """Returns a page of the sorted set at the key `names`, whose scores must all be 0."""
    found = await database.zrangebylex(
        names, f"({page_request.token}", "+", 0, page_request.size + 1
    )
    return Page(found[: page_request.size], page_request.next_token(found))


async def iter_pages(read: Callable[[PageRequest], Awaitable[Page[T]]]) -> AsyncIterator[T]:
    """Yields every item of every page."""
    token = ""
    while True:
        page = await read(PageRequest(MAX_PAGE_SIZE, token))
        for item in page.items:
            yield item
        if not (token := page.next_token):
            return

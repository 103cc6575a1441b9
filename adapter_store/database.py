"""The connection to Redis, and the record that says whose data it holds and in which format."""

import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import redis
import redis.asyncio

from lorafleet.errors import ConfigurationError, UnavailableError

FORMAT_VERSION = 1
TIMEOUT_S = 10
LOST = (redis.ConnectionError, redis.TimeoutError)

# redis-py types every reply as a union of its sync and async forms, which no caller can use.
Database: TypeAlias = Any
T = TypeVar("T")

# For scripts. Redis's clock is the one that all gateways share.
NOW = "local time = redis.call('TIME') local now = time[1] + time[2] / 1e6"


def key(*parts: str) -> str:
    """Every part must be a checked name, which has no colon, so that keys cannot collide."""
    return ":".join(("lorafleet", *parts))


async def connect(url: str) -> Database:
    """Open a fleet's data, marking an empty Redis as a new fleet's."""
    connections = redis.asyncio.BlockingConnectionPool.from_url(
        url, decode_responses=True, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S
    )
    database: Database = redis.asyncio.Redis.from_pool(connections)
    with reachable():
        async with database.pipeline() as pipe:
            pipe.hsetnx(key("fleet"), "format_version", FORMAT_VERSION)
            pipe.hsetnx(key("fleet"), "id", uuid.uuid4().hex)
            pipe.hget(key("fleet"), "format_version")
            *_, stored = await pipe.execute()
    if int(stored) > FORMAT_VERSION:
        await database.aclose()
        raise ConfigurationError(
            f"The catalog is in format {stored}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lorafleet."
        )
    return database


async def transaction(
    database: Database, attempt: Callable[[Database], Awaitable[T]], *watched: str
) -> T:
    """`attempt` reads, calls `multi` and writes. It is run again if a watched key has changed."""
    async with database.pipeline() as pipe:
        while True:
            try:
                await pipe.watch(*watched)
                result = await attempt(pipe)
                await pipe.execute()
                return result
            except redis.WatchError as error:
                # redis-py says this of a lost reply too, when the change may have been made.
                if isinstance(error.__context__, LOST):
                    raise error.__context__ from None


@contextmanager
def reachable() -> Iterator[None]:
    """Turn a lost connection into an error that a caller may see: one without Redis's address."""
    try:
        yield
    except LOST as error:
        raise UnavailableError(
            "The fleet cannot reach Redis. Try again shortly. If this call was a change, look "
            "first whether it was made."
        ) from error
    except redis.ResponseError as error:
        if isinstance(error, redis.ReadOnlyError):
            cause = "it is a read-only replica"
        elif isinstance(error, redis.OutOfMemoryError):
            cause = "its memory is full"
        elif "MISCONF" in str(error):
            cause = "it cannot write to its disk"
        else:
            raise
        raise UnavailableError(f"Redis takes no changes: {cause}. Tell the operator.") from error

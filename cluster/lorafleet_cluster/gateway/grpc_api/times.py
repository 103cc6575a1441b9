"""Times in a request. Protobuf can carry some that Python cannot hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from google.protobuf.message import Message

from lorafleet.errors import InvalidRequestError

EPOCH = datetime.fromtimestamp(0, UTC)


def timestamp(request: Message, field: str) -> datetime | None:
    with _in_range(field):
        time = getattr(request, field).ToDatetime(UTC) if request.HasField(field) else None
    return time and max(time, EPOCH)


def duration(request: Message, field: str) -> timedelta | None:
    with _in_range(field):
        return getattr(request, field).ToTimedelta() if request.HasField(field) else None


@contextmanager
def _in_range(field: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OverflowError):
        raise InvalidRequestError(
            f"{field} is out of range. Check its unit.", param=field
        ) from None

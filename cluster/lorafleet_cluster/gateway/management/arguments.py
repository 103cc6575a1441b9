"""Bounds on verbs' arguments: their number, and the types that JSON leaves wider than protobuf.

What one protocol stores, the other must be able to return.
"""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, Field

from lorafleet.errors import InvalidRequestError

MAX_VALUES = 8192
EARLIEST, LATEST = datetime.fromtimestamp(0, UTC), datetime.max.replace(tzinfo=UTC)


def check_num_values(count: int) -> None:
    """Refuses too many values before they are checked, which would hold up the event loop."""
    if count > MAX_VALUES:
        raise InvalidRequestError(f"The request has over {MAX_VALUES:,} values. Send fewer.")


def _clamp(time: datetime) -> datetime:
    """Returns the nearest time in UTC that the store can compute with."""
    return min(max(time, EARLIEST), LATEST).astimezone(UTC)


Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Time = Annotated[AwareDatetime, AfterValidator(_clamp)]

"""The types of verbs' arguments that JSON leaves wider than protobuf does.

What one protocol stores, the other must be able to return.
"""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, AwareDatetime, Field

EARLIEST, LATEST = datetime.fromtimestamp(0, UTC), datetime.max.replace(tzinfo=UTC)


def _clamp(time: datetime) -> datetime:
    """Returns the nearest time in UTC that the store can compute with."""
    return min(max(time, EARLIEST), LATEST).astimezone(UTC)


Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Time = Annotated[AwareDatetime, AfterValidator(_clamp)]

"""The records of batch jobs and their files. They are stored as JSON."""

from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import Field

from lorafleet.types import BatchStatus, FilePurpose
from lorafleet_store.records import Record

MAX_LIFETIME = timedelta(days=30)  # of a file, and of an ended job's record

StopReason = Literal["cancelled", "expired", "failed"]


class Owned(Record):
    """A file or a job."""

    id: str
    tenant: str
    key_id: str  # of the API key that made it
    created: datetime = Field(default_factory=lambda: datetime.now(UTC))
    expires: datetime


class File(Owned):
    filename: str
    purpose: FilePurpose
    size_bytes: int


class InputSummary(Record):
    """What an upload found in an input file, so that a job starts without reading it."""

    num_rows: int
    endpoint: str  # of the first row that names one
    models: tuple[str, ...]  # every name that a row asks for


class Batch(Owned):
    """A job. It `expires` when its completion window closes."""

    adapter: str | None  # the only one that its key may use
    endpoint: str
    completion_window: str
    metadata: dict[str, str]
    output_lifetime: timedelta
    input_file_id: str
    input_digest: str
    models_digest: str  # of the blob with the versions that its names stood for at its creation
    total_rows: int

    completed_rows: int = 0
    failed_rows: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    output_file_id: str = ""
    error_file_id: str = ""
    started: datetime | None = None  # once its rows are sorted into chunks
    stopped: datetime | None = None  # from then on, the remaining rows fail without running
    stop_reason: StopReason | None = None
    error: str = ""
    ended: datetime | None = None

    @property
    def status(self) -> BatchStatus:
        if self.ended:
            return self.stop_reason or "completed"
        if self.stop_reason == "cancelled":
            return "cancelling"
        return "in_progress" if self.started else "validating"

    def stop(self, reason: StopReason, error: str = "") -> "Batch":
        """Returns a copy that is stopped, unless it has been stopped or has ended."""
        if self.stopped or self.ended:
            return self
        changes = {"stopped": datetime.now(UTC), "stop_reason": reason, "error": error}
        return self.model_copy(update=changes)


class Chunk(Record):
    """Some neighbouring rows of a sorted job, which one gateway runs at a time."""

    digest: str
    num_rows: int
    done: int = 0  # a bit for each row whose result is committed

    @property
    def remaining(self) -> list[int]:
        return [row for row in range(self.num_rows) if not self.done >> row & 1]

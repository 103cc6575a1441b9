"""Adapters, their versions and their aliases."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from lorafleet.errors import LorafleetError

MergeMethod = Literal["sum", "svd", "ties", "dare"]
PullFormat = Literal["peft", "gguf", "litert", "original"]
PushState = Literal["running", "succeeded", "failed"]

OnProgress = Callable[[int, int], object]  # bytes sent so far, bytes in all


@dataclass(frozen=True)
class Version:
    """An immutable version of an adapter."""

    name: str
    number: int
    base: str
    digest: str
    rank: int
    size_bytes: int
    warnings: list[str]
    create_time: datetime


@dataclass(frozen=True)
class Alias:
    name: str  # `support` or `support@canary`
    weights: dict[int, float]  # version number -> its share of the traffic; they add up to 1
    previous: int  # the version that a rollback would go to; 0 if there is none


@dataclass(frozen=True)
class Adapter:
    name: str
    current: Version | None  # gets most of the bare name's traffic; None until one is promoted
    versions: list[Version]  # oldest first; empty in a listing
    aliases: list[Alias]  # the bare name's comes first


@dataclass(frozen=True)
class Merged:
    version: Version
    relative_error: float  # of its weight updates, against the exact sum's


@dataclass(frozen=True)
class Push:
    name: str
    state: PushState | None
    version: int  # the version's number, if the push succeeded
    error: str  # the cause, if it failed


@dataclass(frozen=True)
class PushResult:
    """How one entry of a folder fared. It has either a version or an error."""

    name: str
    version: Version | None
    error: LorafleetError | None

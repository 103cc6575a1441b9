"""What the SDK takes and returns. Fields are named as in the wire contract."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypedDict

FinishReason = Literal["stop", "length"]
MergeMethod = Literal["sum", "svd", "ties", "dare"]
PullFormat = Literal["peft", "gguf", "litert", "original"]
PushState = Literal["running", "succeeded", "failed"]
Tier = Literal["slot", "host", "disk", "store"]  # nearest to the engine first

OnProgress = Callable[[int, int], object]  # bytes sent so far, bytes in all


class Message(TypedDict):
    role: str  # "system", "user" or "assistant"
    content: str


class ScaledAdapter(TypedDict):
    """One term of a weighted sum of adapters."""

    name: str  # `support` or `support@3`
    scale: float  # zero and negative too


@dataclass(frozen=True)
class TokenLogprob:
    """The model's own log-probability, before temperature, top-k and top-p."""

    token_id: int
    text: str
    logprob: float
    top: list["TokenLogprob"]  # the likeliest tokens at this position, likeliest first


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Offer:
    """What a request would cost on one replica, in seconds of delay to itself and to others."""

    pool: str
    replica: str
    cost: float
    terms: dict[str, float]  # the parts of the cost, for people to read
    is_full: bool  # it could not be chosen


@dataclass(frozen=True)
class Route:
    """How a gateway chose a replica."""

    gateway: str
    queued_seconds: float
    replica: str
    deciding_term: str  # empty if there was a tie, or no other could take the request
    offers: list[Offer]  # for an admin key: the chosen one, and then the cheapest few others


@dataclass(frozen=True)
class Served:
    """Where and with what a request was served. A base model has no digest and no tier."""

    pool: str
    replica: str
    digest: str
    tier: Tier | None
    quantization: str  # empty unless the pool is quantized, and its answers approximate
    route: Route | None  # only with `explain`, and in a stream only in the first part


@dataclass(frozen=True)
class Generation:
    """An answer, or a part of a streamed one. Only the last part has a finish reason and usage."""

    request_id: str
    model: str  # what answered: `name@version`, a base model's id, or a mix
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob]
    finish_reason: FinishReason | None
    usage: Usage | None
    served: Served | None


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
class Adapter:
    name: str
    current: Version  # what the bare name points at
    versions: list[Version]  # oldest first; empty in a listing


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
class PoolLimits:
    name: str
    max_rank: int
    max_adapter_bytes: int
    context_length: int  # prompt and answer together; 0 until the base's first replica starts
    dtype: str
    quantization: str
    has_fixed_set: bool  # it serves only adapters that the operator has named


@dataclass(frozen=True)
class Base:
    id: str
    commit: str  # empty for a folder
    pools: list[PoolLimits]


@dataclass(frozen=True)
class HeldAdapter:
    digest: str
    model: str  # `name@version`, if the adapter is the caller's own
    tier: Tier | None
    requests: int  # running or waiting


@dataclass(frozen=True)
class ReplicaStatus:
    id: str
    requests: int  # running or waiting
    adapters: list[HeldAdapter]
    counters: dict[str, int]
    slots: int
    is_cordoned: bool


@dataclass(frozen=True)
class PoolStatus:
    """One base model on one kind of hardware with one engine."""

    name: str
    base: str
    hardware: str
    engine: str
    min_replicas: int
    max_replicas: int
    replicas: list[ReplicaStatus]


@dataclass(frozen=True)
class KeptAdapter:
    tenant: str
    model: str
    copies: int  # how many are wanted
    warm_copies: int


@dataclass(frozen=True)
class FleetStatus:
    pools: list[PoolStatus]
    kept: list[KeptAdapter]


@dataclass(frozen=True)
class Tenant:
    name: str
    weight: float  # its share of a full fleet, against other tenants'
    sources: list[str]  # the s3:// and gs:// prefixes under which it may push from
    max_mixes: int  # how many different ones it may use within a minute

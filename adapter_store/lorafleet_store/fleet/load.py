"""A replica's load, limits and measured latencies. Replicas and gateways count them alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# Names in a replica's report. `hold` is the time for which a request holds its slot.
LatencyKind = Literal["hold", "prefill", "fetch", "prepare", "load"]

WINDOW_SAMPLES = 200  # about this many of the latest samples count
OVERHEAD_BYTES = 32 << 20  # moving even a tiny adapter takes about as long as this many bytes


class Group(NamedTuple):
    """A request's answers to one prompt, if it has several. A replica holds the prompt once."""

    id: str
    size: int
    prompt_tokens: int


@dataclass(eq=False, slots=True)
class RequestProgress:
    """One request's size and progress."""

    digest: str | None  # None: the base model
    prompt_tokens: int
    output_tokens: int = 0
    is_background: bool = False
    group: Group | None = None

    @property
    def unshared_tokens(self) -> int:
        """Those of `prompt_tokens` that are not its group's."""
        return self.prompt_tokens - (self.group.prompt_tokens if self.group else 0)


@dataclass(frozen=True, slots=True)
class ReplicaLimits:
    """What one replica can run at once."""

    slots: int
    requests: int
    kv_tokens: int
    slot_bytes: int = 0  # of a canonical file. A larger adapter takes several slots. 0: no limit

    def slots_for(self, size_bytes: int) -> int:
        """Return how many slots an adapter takes."""
        return -(-size_bytes // self.slot_bytes) if self.slot_bytes else 1


@dataclass(slots=True)
class ReplicaLoad:
    """The sum of a set of requests, running or waiting."""

    requests: int = 0
    kv_tokens: int = 0
    prefill_tokens: int = 0  # the prompts of those that have no token yet
    adapters: dict[str, int] = field(default_factory=dict)  # requests, by digest
    groups: dict[str, int] = field(default_factory=dict)  # requests, by id. `total` has none
    prefilling_groups: set[str] = field(default_factory=set)  # of which no request has a token

    @classmethod
    def total(cls, parts: Iterable["ReplicaLoad"]) -> "ReplicaLoad":
        total = cls()
        for part in parts:
            total.requests += part.requests
            total.kv_tokens += part.kv_tokens
            total.prefill_tokens += part.prefill_tokens
            shared = total.adapters.keys() & part.adapters.keys()
            sums = {digest: total.adapters[digest] + part.adapters[digest] for digest in shared}
            total.adapters |= part.adapters | sums
        return total

    def add(self, request: RequestProgress) -> None:
        self._apply(request, 1)

    def remove(self, request: RequestProgress) -> None:
        self._apply(request, -1)

    def advance(self, request: RequestProgress, num_tokens: int) -> None:
        """Counts new output tokens, both here and in the request."""
        if num_tokens and not request.output_tokens:
            self.prefill_tokens -= request.unshared_tokens
            if request.group:
                self._end_prefill(request.group)
        request.output_tokens += num_tokens
        self.kv_tokens += num_tokens

    def _apply(self, request: RequestProgress, sign: int) -> None:
        self.requests += sign
        self.kv_tokens += sign * (request.unshared_tokens + request.output_tokens)
        if not request.output_tokens:
            self.prefill_tokens += sign * request.unshared_tokens
        if request.group:
            self._apply_to_group(request.group, sign)
        if request.digest is not None:
            if count := self.adapters.get(request.digest, 0) + sign:
                self.adapters[request.digest] = count
            else:
                del self.adapters[request.digest]

    def _apply_to_group(self, group: Group, sign: int) -> None:
        """Counts a group's prompt from its first request's coming until its last has gone."""
        if group.id not in self.groups:
            self.kv_tokens += group.prompt_tokens
            self.prefill_tokens += group.prompt_tokens
            self.prefilling_groups.add(group.id)
        self.groups[group.id] = self.groups.get(group.id, 0) + sign
        if not self.groups[group.id]:
            del self.groups[group.id]
            self.kv_tokens -= group.prompt_tokens
            self._end_prefill(group)

    def _end_prefill(self, group: Group) -> None:
        if group.id in self.prefilling_groups:
            self.prefilling_groups.remove(group.id)
            self.prefill_tokens -= group.prompt_tokens


def effective_bytes(size_bytes: int) -> int:
    """Returns the size that the time to move an adapter is proportional to."""
    return size_bytes + OVERHEAD_BYTES


@dataclass(frozen=True, slots=True)
class LatencyEstimates:
    """How long things take on a pool's hardware. The defaults hold until it is measured."""

    request_s: float = 1.0  # for a request in the engine, and so in its slot
    prefill_s: float = 1e-4  # for each token of a prompt
    fetch_s: float = 1e-9  # for each effective byte: from the store to disk,
    prepare_s: float = 5e-10  # from there to memory,
    load_s: float = 5e-11  # and from there to a slot

    @classmethod
    def pooled(cls, replicas: Iterable[Mapping[str, float]]) -> "LatencyEstimates":
        """Averages replicas' measurements, so that noise never favours one over its twin."""
        samples: dict[str, list[float]] = {}
        for measured in replicas:
            for kind, seconds in measured.items():
                name = "request_s" if kind == "hold" else f"{kind}_s"
                samples.setdefault(name, []).append(seconds)
        return cls(**{name: sum(values) / len(values) for name, values in samples.items()})


class LatencyTracker:
    """A replica's exponential moving averages of its latencies."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}

    def record(self, kind: LatencyKind, seconds: float, units: float = 1) -> None:
        """Adds a sample. `units` are the tokens or effective bytes that it covered."""
        old_seconds, old_units = self._sums.get(kind, (0, 0))
        decay = 1 - 1 / WINDOW_SAMPLES
        self._sums[kind] = (decay * old_seconds + seconds, decay * old_units + units)

    def measured(self) -> dict[str, float]:
        """Returns the seconds for one unit, for each kind that has samples."""
        return {name: seconds / units for name, (seconds, units) in self._sums.items() if units}

"""A replica's load, limits and measured latencies."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

# How much a replica has to do, and how much it can hold. Replicas and gateways count alike.


@dataclass(eq=False, slots=True)
class RequestProgress:
    """One request's size and progress."""

    digest: str | None  # None: the base model
    prompt_tokens: int
    output_tokens: int = 0


@dataclass(frozen=True, slots=True)
class ReplicaLimits:
    """What one replica can run at once."""

    slots: int
    requests: int
    kv_tokens: int


@dataclass(slots=True)
class ReplicaLoad:
    """A sum of tasks, running or waiting."""

    requests: int = 0
    kv_tokens: int = 0
    prefill_tokens: int = 0  # the prompts of those that have no token yet
    adapters: dict[str, int] = field(default_factory=dict)  # requests, by digest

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

    def add(self, task: RequestProgress) -> None:
        self._count(task, 1)

    def remove(self, task: RequestProgress) -> None:
        self._count(task, -1)

    def advance(self, task: RequestProgress, num_tokens: int) -> None:
        """Count new tokens, both here and in the task."""
        if num_tokens and not task.output_tokens:
            self.prefill_tokens -= task.prompt_tokens
        task.output_tokens += num_tokens
        self.kv_tokens += num_tokens

    def _count(self, task: RequestProgress, sign: int) -> None:
        self.requests += sign
        self.kv_tokens += sign * (task.prompt_tokens + task.output_tokens)
        if not task.output_tokens:
            self.prefill_tokens += sign * task.prompt_tokens
        if task.digest is not None:
            if count := self.adapters.get(task.digest, 0) + sign:
                self.adapters[task.digest] = count
            else:
                del self.adapters[task.digest]


# How long things take on a pool's hardware, learnt from its replicas as they work.


LatencyKind = Literal["hold", "prefill", "fetch", "prepare", "load"]

WINDOW_SAMPLES = 200  # about this many of the latest samples count
OVERHEAD_BYTES = 32 << 20  # moving even a tiny adapter takes about as long as this many bytes


def effective_bytes(size_bytes: int) -> int:
    """What the time to move an adapter is proportional to."""
    return size_bytes + OVERHEAD_BYTES


@dataclass(frozen=True, slots=True)
class LatencyEstimates:
    """Seconds. The defaults stand only until the first measurement."""

    request_s: float = 1.0  # for a request in the engine, and so in its slot
    prefill_s: float = 1e-4  # for each token of a prompt
    fetch_s: float = 1e-9  # for each unit of effort: from the store to disk,
    prepare_s: float = 5e-10  # from there to memory,
    load_s: float = 5e-11  # and from there to a slot

    @classmethod
    def pooled(cls, replicas: Iterable[Mapping[str, float]]) -> "LatencyEstimates":
        """One pace for all, so that noise never makes one replica look better than its twin."""
        samples: dict[str, list[float]] = {}
        for measured in replicas:
            for name, seconds in measured.items():
                samples.setdefault("request_s" if name == "hold" else f"{name}_s", []).append(
                    seconds
                )
        return cls(**{name: sum(values) / len(values) for name, values in samples.items()})


class LatencyTracker:
    """A replica's running averages."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}

    def record(self, measure: LatencyKind, seconds: float, units: float = 1) -> None:
        old_seconds, old_units = self._sums.get(measure, (0, 0))
        kept = 1 - 1 / WINDOW_SAMPLES
        self._sums[measure] = (kept * old_seconds + seconds, kept * old_units + units)

    def measured(self) -> dict[str, float]:
        return {name: seconds / units for name, (seconds, units) in self._sums.items() if units}

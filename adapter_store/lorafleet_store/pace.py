"""How long things take on a pool's hardware, learnt from its replicas as they work."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

Measure = Literal["hold", "prefill", "fetch", "prepare", "load"]

MEMORY = 200  # about this many of the latest samples count
OVERHEAD_BYTES = 32 << 20  # moving even a tiny adapter takes about as long as this many bytes


def effort(size_bytes: int) -> int:
    """What the time to move an adapter is proportional to."""
    return size_bytes + OVERHEAD_BYTES


@dataclass(frozen=True, slots=True)
class Pace:
    """Seconds. The defaults stand only until the first measurement."""

    hold: float = 1.0  # for a request in the engine, and so in its slot
    prefill: float = 1e-4  # for each token of a prompt
    fetch: float = 1e-9  # for each unit of effort: from the store to disk,
    prepare: float = 5e-10  # from there to memory,
    load: float = 5e-11  # and from there to a slot

    @classmethod
    def pooled(cls, replicas: Iterable[Mapping[str, float]]) -> "Pace":
        """One pace for all, so that noise never makes one replica look better than its twin."""
        samples: dict[str, list[float]] = {}
        for measured in replicas:
            for name, seconds in measured.items():
                samples.setdefault(name, []).append(seconds)
        return cls(**{name: sum(values) / len(values) for name, values in samples.items()})


class Stopwatch:
    """A replica's running averages."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[float, float]] = {}

    def record(self, measure: Measure, seconds: float, units: float = 1) -> None:
        old_seconds, old_units = self._sums.get(measure, (0, 0))
        kept = 1 - 1 / MEMORY
        self._sums[measure] = (kept * old_seconds + seconds, kept * old_units + units)

    def measured(self) -> dict[str, float]:
        return {name: seconds / units for name, (seconds, units) in self._sums.items() if units}

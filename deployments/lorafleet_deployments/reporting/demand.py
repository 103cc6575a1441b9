"""How many replicas' worth of work a replica has. Autoscaling adds these up."""

from dataclasses import dataclass

from lorafleet_store.pace import Pace
from lorafleet_store.work import Limits, Work


@dataclass(frozen=True, slots=True)
class Demand:
    busy: float = 0.0  # replicas' worth of work that is running
    backlog_s: float = 0.0  # how long one replica would take over the work that is waiting

    def __add__(self, other: "Demand") -> "Demand":
        return Demand(self.busy + other.busy, self.backlog_s + other.backlog_s)


def demand(work: Work, limits: Limits, pace: Pace) -> Demand:
    """By whichever is scarcest. A replica gets through one full load in about `pace.hold`."""
    loads = max(
        work.requests / limits.requests,
        work.kv_tokens / limits.kv_tokens,
        len(work.adapters) / limits.slots,
    )
    # The measured prefill pace includes waits behind other prompts, so it would square a backlog.
    prefilling = work.prefill_tokens * pace.prefill / pace.hold
    return Demand(min(max(loads, prefilling), 1), max(loads - 1, 0) * pace.hold)

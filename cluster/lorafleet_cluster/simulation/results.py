"""What a run measured."""

from collections import Counter
from dataclasses import dataclass, field

from lorafleet_cluster.percentile import percentile
from lorafleet_cluster.simulation.call import Call
from lorafleet_store.placement import Tier


@dataclass(frozen=True)
class Target:
    """It is met if `share` of the requests are within both times."""

    first_token_s: float = 1.0
    per_token_s: float = 0.05
    share: float = 0.95


@dataclass
class Results:
    target: Target
    num_requests: int  # that were to be measured
    calls: list[Call] = field(default_factory=list)  # those that ended, in that order
    num_late: int = 0
    loads: Counter[Tier] = field(default_factory=Counter)  # by the tier that was loaded into

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self.num_late += (
            call.first_token_s > self.target.first_token_s
            or call.per_token_s > self.target.per_token_s
        )

    @property
    def on_time(self) -> float:
        """The share of those that ended."""
        return 1 - self.num_late / len(self.calls)

    @property
    def is_complete(self) -> bool:
        return len(self.calls) == self.num_requests

    @property
    def meets_target(self) -> bool:
        return self.is_complete and self.on_time >= self.target.share

    @property
    def seconds(self) -> float:
        return self.calls[-1].ended - min(call.arrived for call in self.calls)

    @property
    def output_tokens_per_s(self) -> float:
        return sum(call.output_tokens for call in self.calls) / self.seconds

    def first_token_s(self, percent: float) -> float:
        return percentile((call.first_token_s for call in self.calls), percent)

    def per_token_s(self, percent: float) -> float:
        return percentile((call.per_token_s for call in self.calls), percent)

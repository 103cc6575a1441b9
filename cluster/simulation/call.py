"""A request, and its way through a simulated fleet."""

from dataclasses import dataclass

from adapter_store.work import Task
from cluster.scheduling.job import Job


@dataclass(frozen=True, slots=True)
class Request:
    adapter: str | None  # None: the base model
    prompt_tokens: int
    output_tokens: int
    rank: int = 16
    arrival_s: float = 0.0  # from the start of its run
    tenant: str = "default"
    weight: float = 1.0


@dataclass(eq=False, slots=True, kw_only=True)
class Call(Job):
    request: Request
    gateway: str
    task: Task  # the replica's count of it, since the job is the gateway's
    is_measured: bool
    arrived: float
    started: float = 0.0  # in the engine
    first_token: float = 0.0
    ended: float = 0.0

    @property
    def first_token_s(self) -> float:
        return self.first_token - self.arrived

    @property
    def per_token_s(self) -> float:
        return (self.ended - self.first_token) / max(self.request.output_tokens - 1, 1)

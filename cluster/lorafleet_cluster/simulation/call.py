"""A request, and its way through a simulated fleet."""

from dataclasses import dataclass

from lorafleet_cluster.scheduling.job import Job
from lorafleet_deployments.residency.ledger import ARRIVING, Standing
from lorafleet_deployments.sharing.shares import Share
from lorafleet_store.work import Task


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
    share: Share  # as its replica sees it
    is_measured: bool
    arrived: float
    started: float = 0.0  # in the engine
    first_token: float = 0.0
    ended: float = 0.0
    stage: int = 0  # on its replica: the first of disk, memory, slot and place that it lacks
    gives_up: int | None = None  # the stage that it has been asked to go back to
    standing: Standing = ARRIVING
    paused_with: int = 0  # the tokens that it had made when it was last paused
    admitted_with: int = 0  # and when it last got room in the KV cache

    @property
    def first_token_s(self) -> float:
        return self.first_token - self.arrived

    @property
    def per_token_s(self) -> float:
        return (self.ended - self.first_token) / max(self.request.output_tokens - 1, 1)

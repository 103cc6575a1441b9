"""What is kept of a request once it has ended. Never its prompt, its answer or its key."""

from dataclasses import dataclass, field
from typing import Protocol

from lorafleet_deployments.observing.timings import Stage
from lorafleet_store.placement import Tier

OK, CANCELLED = "ok", "cancelled"


@dataclass(frozen=True)
class Summary:
    """What a refused request never got as far as is empty."""

    id: str
    started: float  # Unix time
    tenant: str = ""  # empty if the key was refused
    model: str = ""  # only once it has been found, since a wrong one could be any text
    base: str = ""
    outcome: str = CANCELLED  # or OK, or an error's reason in lower case
    prompt_tokens: int = 0
    output_tokens: int = 0
    resumes: int = 0
    first_token_s: float | None = None
    total_s: float = 0
    # Of several answers, these are of the one that ended last.
    pool: str = ""
    replica: str = ""
    tier: Tier | None = None
    seconds: dict[Stage, float] = field(default_factory=dict)


class Listener(Protocol):
    """Called on the gateway's loop, so it must not block."""

    def note_tokens(self, tenant: str, kind: str, num_tokens: int) -> None:
        """`kind` is "prompt" or "output"."""

    def note(self, summary: Summary) -> None: ...

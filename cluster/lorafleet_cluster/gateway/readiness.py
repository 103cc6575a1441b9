"""Whether a gateway should be sent requests. `/readyz` and gRPC's health check both ask here."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Readiness:
    why_not_serving: Callable[[], str | None]
    is_stopping: bool = False

    def why_not_ready(self) -> str | None:
        return "this gateway is stopping" if self.is_stopping else self.why_not_serving()

    async def fail(self) -> None:
        """Tells load balancers that this gateway is stopping."""
        self.is_stopping = True

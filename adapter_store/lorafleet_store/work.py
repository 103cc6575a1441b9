"""How much a replica has to do, and how much it can hold. Replicas and gateways count alike."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Task:
    """One request's size and progress."""

    digest: str | None  # None: the base model
    prompt_tokens: int
    output_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Limits:
    """What one replica can run at once."""

    slots: int
    requests: int
    kv_tokens: int


@dataclass(slots=True)
class Work:
    """A sum of tasks, running or waiting."""

    requests: int = 0
    kv_tokens: int = 0
    prefill_tokens: int = 0  # the prompts of those that have no token yet
    adapters: dict[str, int] = field(default_factory=dict)  # requests, by digest

    @classmethod
    def total(cls, parts: Iterable["Work"]) -> "Work":
        total = cls()
        for part in parts:
            total.requests += part.requests
            total.kv_tokens += part.kv_tokens
            total.prefill_tokens += part.prefill_tokens
            shared = total.adapters.keys() & part.adapters.keys()
            sums = {digest: total.adapters[digest] + part.adapters[digest] for digest in shared}
            total.adapters |= part.adapters | sums
        return total

    def add(self, task: Task) -> None:
        self._count(task, 1)

    def remove(self, task: Task) -> None:
        self._count(task, -1)

    def advance(self, task: Task, num_tokens: int) -> None:
        """Count new tokens, both here and in the task."""
        if num_tokens and not task.output_tokens:
            self.prefill_tokens -= task.prompt_tokens
        task.output_tokens += num_tokens
        self.kv_tokens += num_tokens

    def _count(self, task: Task, sign: int) -> None:
        self.requests += sign
        self.kv_tokens += sign * (task.prompt_tokens + task.output_tokens)
        if not task.output_tokens:
            self.prefill_tokens += sign * task.prompt_tokens
        if task.digest is not None:
            if count := self.adapters.get(task.digest, 0) + sign:
                self.adapters[task.digest] = count
            else:
                del self.adapters[task.digest]

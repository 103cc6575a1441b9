"""A request's progress through the engine."""

from math import inf, nan

import numpy as np

from deployments.engines.builtin.batch import Adapter
from deployments.engines.builtin.sampler import Logits, rate
from deployments.engines.builtin.steering import Steering
from deployments.engines.contract import FinishReason, Request, Token


class Sequence:
    """Once submitted, it belongs to the engine's thread."""

    def __init__(self, request: Request, adapter: Adapter | None = None) -> None:
        self.request = request
        self.adapter = adapter  # held here, so that unloading never frees what a step is reading
        self.tokens = [*request.prompt, *request.generated]
        self.num_cached = 0  # tokens whose keys and values are in `pages`
        self.pages: list[int] = []
        self.steering: Steering | None = None
        # The prompt's tokens so far, if their log-probabilities are wanted. Preemption keeps them.
        self.rated = [] if request.sampling.prompt_logprobs is None else [Token(request.prompt[0])]
        self._active_from = _activation(request, adapter.activation_tokens if adapter else ())

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_cached

    def adapter_at(self, position: int) -> Adapter | None:
        if self.adapter and position < self._active_from:
            return self.adapter.dormant
        return self.adapter

    def unrated(self, end: int) -> range:
        """The positions before `end` whose logits `rate_next` has yet to be given."""
        return range(len(self.rated) - 1, min(end, len(self.request.prompt) - 1))

    def rate_next(self, logits: Logits) -> None:
        token_id = self.tokens[len(self.rated)]
        if np.isfinite(logits).all():
            self.rated.append(rate(token_id, logits, self.request.sampling.prompt_logprobs or 0))
        else:
            self.rated.append(Token(token_id, nan))

    def append(self, token_id: int) -> FinishReason | None:
        self.tokens.append(token_id)
        if self.steering:
            self.steering.advance(token_id)
        if token_id in self.request.stop_token_ids:
            return "stop"
        if len(self.tokens) - len(self.request.prompt) >= self.request.max_tokens:
            return "length"
        return None


def _activation(request: Request, tokens: tuple[int, ...]) -> float:
    """Where the tokens last occur in the prompt. What is generated never moves that place."""
    if not tokens:
        return 0
    starts = reversed(range(len(request.prompt)))
    return next((at for at in starts if request.prompt[at : at + len(tokens)] == tokens), inf)

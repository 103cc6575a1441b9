"""A request's progress through the engine."""

from hashlib import sha256
from math import inf, nan

import numpy as np

from lorafleet_deployments.engines.builtin.layers import PreparedAdapter
from lorafleet_deployments.engines.builtin.sampler import Logits, LogitsProcessor, rate
from lorafleet_deployments.protocol import EngineRequest, FinishReason, Token


class Sequence:
    """Once submitted, it belongs to the engine's thread."""

    def __init__(self, request: EngineRequest, adapter: PreparedAdapter | None = None) -> None:
        self.request = request
        self.share = request.share
        self.adapter = adapter  # held here, so that unloading never frees what a step is reading
        self.tokens = [*request.prompt, *request.generated]
        self.num_cached = 0  # tokens whose keys and values are in `pages`
        self.admitted_with = 0  # how many tokens it had when it was last given pages
        self.pages: list[int] = []
        self.num_published = 0  # the first so many of `pages` can be found by others
        self.logits: Logits | None = None  # for its next token, until that is drawn
        self.put_off_at = 0  # the step that left it with those
        self.logits_processor: LogitsProcessor | None = None
        # The prompt's tokens so far, if their log-probabilities are wanted. Preemption keeps them.
        self.rated = [] if request.sampling.prompt_logprobs is None else [Token(request.prompt[0])]
        self._active_from = _activation(request, adapter.activation_tokens if adapter else ())
        self._keys: list[bytes] = []

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_cached

    @property
    def num_skippable(self) -> int:
        """The tokens before the first whose logits are needed. The newest token's always are."""
        return len(self.rated or self.tokens) - 1

    def page_keys(self, page_size: int) -> list[bytes]:
        """For each whole page of tokens, a hash of all that decides what the page holds."""
        for start in range(len(self._keys) * page_size, len(self.tokens), page_size):
            if len(tokens := self.tokens[start : start + page_size]) < page_size:
                break
            before = self._keys[-1] if self._keys else (self.request.tenant, self.request.digest)
            num_dormant = min(max(self._active_from - start, 0), page_size)
            self._keys.append(sha256(repr((before, num_dormant, tokens)).encode()).digest())
        return self._keys

    def adapter_at(self, position: int) -> PreparedAdapter | None:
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
        if self.logits_processor:
            self.logits_processor.advance(token_id)
        if token_id in self.request.stop_token_ids:
            return "stop"
        if len(self.tokens) - len(self.request.prompt) >= self.request.max_tokens:
            return "length"
        return None


def _activation(request: EngineRequest, tokens: tuple[int, ...]) -> float:
    """Where the tokens last occur in the prompt. What is generated never moves that place."""
    if not tokens:
        return 0
    starts = reversed(range(len(request.prompt)))
    return next((at for at in starts if request.prompt[at : at + len(tokens)] == tokens), inf)

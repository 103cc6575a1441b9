"""A request's state in the built-in engine: its tokens, its pages and its pending logits."""

from hashlib import sha256
from math import inf, nan

import numpy as np

from lorafleet_deployments.engines.builtin.layers import PreparedAdapter
from lorafleet_deployments.engines.builtin.sampler import Logits, LogitsProcessor, with_logprobs
from lorafleet_deployments.protocol import EngineRequest, FinishReason, Token


class Sequence:
    """One request in the engine. Once it is submitted, only the engine's thread may use it."""

    def __init__(self, request: EngineRequest, adapter: PreparedAdapter | None = None) -> None:
        self.request = request
        self.share = request.share
        self.adapter = adapter  # held here, so that unloading never frees what a step is reading
        self.tokens = [*request.prompt, *request.generated]
        self.num_computed_tokens = 0  # those whose keys and values are in `pages`
        self.num_tokens_at_admission = 0  # when it was last admitted
        self.pages: list[int] = []
        self.num_cached_pages = 0  # the first so many of `pages` are in the prefix cache
        self.logits: Logits | None = None  # for its next token, until that is sampled
        self.deferred_at_step = 0  # the step that left those logits unsampled
        self.logits_processor: LogitsProcessor | None = None
        # Those computed so far, or empty if none are wanted. Preemption keeps them.
        self.prompt_logprobs: list[Token] = []
        if request.sampling.prompt_logprobs is not None:
            self.prompt_logprobs.append(Token(request.prompt[0]))
        activation_tokens = adapter.activation_tokens if adapter else ()
        self._active_from = _activation_position(request.prompt, activation_tokens)
        self._page_hashes: list[bytes] = []

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def max_cache_hit_length(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits are not needed.

        The newest token's logits are always needed.
        """
        return len(self.prompt_logprobs or self.tokens) - 1

    def page_hashes(self, page_size: int) -> list[bytes]:
        """Return each full page's key in the prefix cache, a hash of all that decides its content.

        That is the tenant, the adapter, where it activates, and every token up to the page's end.
        """
        hashes = self._page_hashes
        for start in range(len(hashes) * page_size, len(self.tokens), page_size):
            if len(tokens := self.tokens[start : start + page_size]) < page_size:
                break
            parent = hashes[-1] if hashes else (self.request.tenant, self.request.digest)
            num_inactive = min(max(self._active_from - start, 0), page_size)
            hashes.append(sha256(repr((parent, num_inactive, tokens)).encode()).digest())
        return hashes

    def adapter_at(self, position: int) -> PreparedAdapter | None:
        """Return the adapter that applies to a position, which activation tokens can change."""
        if self.adapter and position < self._active_from:
            return self.adapter.before_activation
        return self.adapter

    def pending_logprob_positions(self, end: int) -> range:
        """Return the positions before `end` whose logits `append_prompt_logprob` still needs."""
        return range(len(self.prompt_logprobs) - 1, min(end, len(self.request.prompt) - 1))

    def append_prompt_logprob(self, logits: Logits) -> None:
        """Record the next prompt token's log-probability, from the logits that precede it."""
        token_id = self.tokens[len(self.prompt_logprobs)]
        if np.isfinite(logits).all():
            num_alternatives = self.request.sampling.prompt_logprobs or 0
            self.prompt_logprobs.append(with_logprobs(token_id, logits, num_alternatives))
        else:
            self.prompt_logprobs.append(Token(token_id, nan))

    def append_token(self, token_id: int) -> FinishReason | None:
        """Add a sampled token, and return why the answer ends if it does."""
        self.tokens.append(token_id)
        if self.logits_processor:
            self.logits_processor.advance(token_id)
        if token_id in self.request.stop_token_ids:
            return "stop"
        if len(self.tokens) - len(self.request.prompt) >= self.request.max_tokens:
            return "length"
        return None


def _activation_position(prompt: tuple[int, ...], tokens: tuple[int, ...]) -> float:
    """Return where activation tokens last occur in a prompt. Generated tokens never count."""
    if not tokens:
        return 0
    starts = reversed(range(len(prompt)))
    return next((at for at in starts if prompt[at : at + len(tokens)] == tokens), inf)

"""A request's state in the built-in engine: its tokens, its pages and its place in a schema."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256
from math import inf
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lorafleet_deployments.engines.builtin.lora_batch import PreparedAdapter
from lorafleet_deployments.protocol import EngineRequest, FinishReason, Token

if TYPE_CHECKING:  # it needs llguidance, which `benchmarks.gpu` runs without
    from lorafleet_deployments.engines.grammar import GrammarMatcher


@dataclass(slots=True)
class SequenceCache:
    """The blocks that a running sequence holds. `kv_cache` manages them."""

    pages: list["array[int]"] = field(default_factory=list)  # by page table, and then by page
    num_tokens: int = 0  # that every table has room for
    num_cached_pages: int = 0  # the first so many have been put in the prefix cache
    state: list[int] = field(default_factory=list)
    snapshots: dict[int, list[int]] = field(default_factory=dict)  # of its state, by position
    kept_positions: tuple[int, ...] = ()  # whose snapshots other requests are likely to want
    rolling_hash: bytes | None = None  # of its latest other snapshot, which the next replaces
    awaited_tail: bytes | None = None  # the hash of a tail that it is computing for its group


class Sequence:
    """One request in the engine. Once it is submitted, only the engine's thread may use it.

    Its newest token may be a placeholder for one that is still being drawn: a negative number.
    """

    def __init__(
        self, request: EngineRequest, vocab_size: int, adapter: PreparedAdapter | None = None
    ) -> None:
        self.request = request
        self.share = request.share
        self.adapter = adapter  # held here, so that unloading never frees what a step is reading
        self.vocab_size = vocab_size  # with its adapter's added tokens
        self.tokens = [*request.prompt, *request.generated]
        self.num_computed_tokens = 0  # those that are in its cache
        self.num_tokens_at_admission = 0  # when it was last admitted
        self.num_cached_tokens = 0  # found at its first admission, until an output reports them
        self.cache = SequenceCache()
        self.num_evictions = 0  # how often it has lost its cache
        self.is_removed = False
        self.may_draft = True
        self.matcher: GrammarMatcher | None = None
        self.sampler_state: Any = None  # the sampler's own
        # Those computed so far, or empty if none are wanted. Preemption keeps them.
        self.prompt_logprobs: list[Token] = []
        if request.sampling.prompt_logprobs is not None:
            self.prompt_logprobs.append(Token(request.prompt[0]))
        activation_tokens = adapter.activation_tokens if adapter else ()
        self._active_from = _activation_position(request.prompt, activation_tokens)
        self._max_length = len(request.prompt) + request.max_tokens
        self._min_length = len(request.prompt) + request.sampling.min_tokens
        self._page_hashes: list[bytes] = []

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def max_drafts(self) -> int:
        """How many tokens may be drafted. The answer's last is only drawn, and never computed."""
        return self._max_length - len(self.tokens) - 1 if self.may_draft else 0

    @property
    def max_cache_hit_length(self) -> int:
        """How many tokens may come from the prefix cache: those whose logits are not needed.

        The newest token's logits are always needed.
        """
        return len(self.prompt_logprobs or self.tokens) - 1

    def page_hashes(self, page_size: int) -> list[bytes]:
        """Return each full page's key in the prefix cache, a hash of all that decides its content.

        That is the tenant and its salt, the adapter, where it activates, and every token up to the
        page's end.
        """
        hashes = self._page_hashes
        for start in range(len(hashes) * page_size, len(self.tokens), page_size):
            if len(tokens := self.tokens[start : start + page_size]) < page_size or tokens[-1] < 0:
                break
            hashes.append(self._hash_page(len(hashes), start, tokens))
        return hashes

    def tail_hash(self, page_size: int) -> bytes | None:
        """Return the key of its prompt's tail, if it has one and is to share it with its group."""
        prompt = self.request.prompt
        index, length = divmod(len(prompt) - 1, page_size)
        if not (self.request.group and length) or len(self.tokens) > len(prompt):
            return None
        self.page_hashes(page_size)
        return self._hash_page(index, index * page_size, self.tokens[-1 - length : -1])

    def _hash_page(self, index: int, start: int, tokens: list[int]) -> bytes:
        request = self.request
        parent = self._page_hashes[index - 1] if index else (request.cache_scope, request.digest)
        num_inactive = min(max(self._active_from - start, 0), len(tokens))
        return sha256(repr((parent, num_inactive, tokens)).encode()).digest()

    def adapter_at(self, position: int) -> PreparedAdapter | None:
        """Return the adapter that applies to a position, which activation tokens can change."""
        if self.adapter and position < self._active_from:
            return self.adapter.before_activation
        return self.adapter

    def pending_logprob_positions(self, end: int) -> range:
        """Return the positions before `end` whose logits `prompt_logprobs` still needs."""
        return range(len(self.prompt_logprobs) - 1, min(end, len(self.request.prompt) - 1))

    @property
    def is_masked(self) -> bool:
        """Whether a schema or min_tokens may rule out some tokens as its next."""
        return self.matcher is not None or len(self.tokens) < self._min_length

    def allowed_tokens(self) -> NDArray[np.bool_]:
        """Return a mask of the tokens that may come next. Raises if a schema cannot continue."""
        size = self.vocab_size
        allowed = self.matcher.allowed_tokens(size) if self.matcher else np.ones(size, np.bool_)
        if len(self.tokens) >= self._min_length:
            return allowed
        without_stops = allowed.copy()
        without_stops[[each for each in self.request.stop_token_ids if 0 <= each < size]] = False
        return without_stops if without_stops.any() else allowed

    def append_placeholder(self, row: int) -> None:
        """Let the next step start on the token that this row is drawing, unless it is the last."""
        if len(self.tokens) + 1 < self._max_length:
            self.tokens.append(~row)

    def append_token(self, token_id: int) -> FinishReason | None:
        """Add a token in place of any placeholder, and return why the answer ends if it does."""
        if self.tokens[-1] < 0:
            self.tokens.pop()
        self.tokens.append(token_id)
        if self.matcher:
            self.matcher.advance(token_id)
        if token_id in self.request.stop_token_ids:
            return "stop"
        return "length" if len(self.tokens) >= self._max_length else None


def _activation_position(prompt: tuple[int, ...], tokens: tuple[int, ...]) -> float:
    """Return where activation tokens last occur in a prompt. Generated tokens never count."""
    if not tokens:
        return 0
    starts = reversed(range(len(prompt)))
    return next((at for at in starts if prompt[at : at + len(tokens)] == tokens), inf)

"""Structured output: which tokens a JSON schema allows next. Both engines use it, so they agree."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from transformers import AutoTokenizer

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.protocol import EngineRequest
from lorafleet_deployments.text.grammars import grammar_for
from lorafleet_deployments.text.json_schema import SIMPLIFY_SCHEMA
from lorafleet_deployments.text.json_schema_worker import PARSER_LIMITS

logger = logging.getLogger(__name__)

T = TypeVar("T")

NUM_GRAMMAR_THREADS = 2  # so that one slow schema blocks no other, and many take few cores
GRAMMAR_FAILED = (
    "The answer cannot go on: its JSON schema or grammar is too costly to follow, or allows no "
    f"token here. {SIMPLIFY_SCHEMA}"
)


class GrammarMatcher:
    """Tracks one answer's position in its grammar."""

    def __init__(
        self,
        matcher: LLMatcher,
        eos_id: int,
        stop_ids: Collection[int],
        tag_spellings: Mapping[int, list[int]],
    ) -> None:
        """`tag_spellings` maps the token of each tag to ordinary tokens with the same text."""
        self._matcher = matcher
        self._eos_id = eos_id
        self._stop_ids = list(stop_ids)
        self._tag_spellings = tag_spellings
        self._mask: NDArray[np.bool_] | None = None

    def allowed_tokens(self, vocab_size: int) -> NDArray[np.bool_]:
        """Return a mask of the tokens that may come next, which is cached until `advance`.

        Special and added tokens are allowed only as stop tokens or tags. Raises
        InvalidRequestError if the answer cannot continue.
        """
        if self._mask is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            mask = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
            mask[self._eos_id] = False  # it need not be one of this request's stop tokens
            for tag, token_ids in self._tag_spellings.items():
                mask[tag] = self._matcher.validate_tokens(token_ids) == len(token_ids)
            mask[self._stop_ids] = self._matcher.is_accepting()
            if self._matcher.is_error() or not mask.any():
                raise InvalidRequestError(GRAMMAR_FAILED)
            self._mask = mask
        return self._mask

    def advance(self, token_id: int) -> None:
        """Consume a token. One that the grammar forbids makes the next `allowed_tokens` raise."""
        if token_id not in self._stop_ids:
            self._matcher.consume_tokens(self._tag_spellings.get(token_id, [token_id]))
            self._mask = None

    def roll_back(self, token_id: int) -> None:
        """Undo the last `advance`, which was over this token."""
        if token_id not in self._stop_ids:
            self._matcher.rollback(len(self._tag_spellings.get(token_id, [token_id])))
            self._mask = None


class GrammarCompiler:
    """Compiles grammars for one base model's tokenizer. Every method blocks."""

    def __init__(self, model: Path, vocab_size: int) -> None:
        """Read the tokenizer. That holds the GIL, so engines do it as they start."""
        self._tokenizer: LLTokenizer | None = None
        try:
            self._tokenizer = _read_tokenizer(model, vocab_size)
        except Exception as error:  # of many kinds, and other requests need no tokenizer
            logger.warning("JSON schemas will be refused: cannot read the tokenizer: %s", error)

    def compile_request(self, request: EngineRequest) -> GrammarMatcher | None:
        """Return a matcher at the start of the request's schema, or None if it has no schema."""
        sampling = request.sampling
        if not sampling.is_constrained:
            return None
        return self.compile(grammar_for(sampling), request.stop_token_ids, sampling.tag_tokens)

    def compile(
        self, grammar: str, stop_ids: Collection[int], tags: Iterable[tuple[int, str]]
    ) -> GrammarMatcher:
        """Return a matcher at the start of a grammar that `grammar_for` made."""
        if not self._tokenizer:
            raise InvalidRequestError(
                "llguidance cannot read this model's tokenizer. Send no JSON schema to it."
            )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        tag_spellings = {tag: self._tokenizer.greedy_tokenize(text) for tag, text in tags}
        return GrammarMatcher(matcher, self._tokenizer.eos_token, stop_ids, tag_spellings)


class GrammarThreadPool:
    """Threads that check and compile schemas. Tenants share them by weight, one thread each."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(NUM_GRAMMAR_THREADS, "lorafleet-schemas")
        self._semaphore = FairSemaphore(total=NUM_GRAMMAR_THREADS, per_tenant=1)

    async def run(self, share: Share, work: Callable[[], T]) -> T:
        return await self._semaphore.run(share, work, self._threads)

    def shutdown(self, wait: bool = True, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait, cancel_futures=cancel_futures)


def _read_tokenizer(model: Path, vocab_size: int) -> LLTokenizer:
    # Not the folder's file: transformers rebuilds parts of it, and gateways use the rebuilt one.
    tokenizer: Any = AutoTokenizer.from_pretrained(
        model, local_files_only=True, trust_remote_code=False
    )
    return LLTokenizer(
        tokenizer.backend_tokenizer.to_str(),
        n_vocab=max(vocab_size, len(tokenizer)),
        eos_token=tokenizer.eos_token_id,
    )

"""Which tokens a JSON schema allows next. Both engines ask this code, and so agree."""

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from transformers import AutoTokenizer

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.text.json_schema import SIMPLIFY_SCHEMA
from lorafleet_deployments.text.json_schema_worker import PARSER_LIMITS

logger = logging.getLogger(__name__)

COMPILING_THREADS = 2  # so that one slow schema holds up no other, and many take few cores
GRAMMAR_FAILED = (
    "The answer cannot go on: its JSON schema is too costly to follow, or allows no token here. "
    + SIMPLIFY_SCHEMA
)


class GrammarMatcher:
    """One answer's place in its schema. It raises InvalidRequestError if it cannot go on."""

    def __init__(
        self,
        matcher: LLMatcher,
        eos_id: int,
        stop_ids: Collection[int],
        tags: Mapping[int, list[int]],  # tokens that count as text, and others that spell it
    ) -> None:
        self._matcher = matcher
        self._eos_id = eos_id
        self._stop_ids = list(stop_ids)
        self._tags = tags
        self._allowed: NDArray[np.bool_] | None = None

    def allowed(self, vocab_size: int) -> NDArray[np.bool_]:
        """By id. Special and added tokens are not text: they only stop, or are reasoning's tags."""
        if self._allowed is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
            allowed[self._eos_id] = False  # it need not be one of this request's
            for tag, spelling in self._tags.items():
                allowed[tag] = self._matcher.validate_tokens(spelling) == len(spelling)
            allowed[self._stop_ids] = self._matcher.is_accepting()
            if self._matcher.is_error() or not allowed.any():
                raise InvalidRequestError(GRAMMAR_FAILED)
            self._allowed = allowed
        return self._allowed

    def advance(self, token_id: int) -> None:
        """A token that does not fit makes the next `allowed` raise."""
        if token_id not in self._stop_ids:
            self._matcher.consume_tokens(self._tags.get(token_id, [token_id]))
            self._allowed = None


class GrammarCompiler:
    """The base's tokens as text. Reading it holds the GIL, so engines do that as they start."""

    def __init__(self, model: Path, size: int) -> None:
        self._tokenizer: LLTokenizer | None = None
        try:
            self._tokenizer = _read_tokenizer(model, size)
        except Exception as error:  # of many kinds, and other requests need no tokenizer
            logger.warning("JSON schemas will be refused: cannot read the tokenizer: %s", error)

    def constrain(
        self, grammar: str, stop_ids: Collection[int], tags: Iterable[tuple[int, str]]
    ) -> GrammarMatcher:
        """Blocks. The grammar is from `json_schema.to_grammar`."""
        if not self._tokenizer:
            raise InvalidRequestError(
                "llguidance cannot read this model's tokenizer. Send no JSON schema to it."
            )
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        spelt = {tag: self._tokenizer.greedy_tokenize(text) for tag, text in tags}
        return GrammarMatcher(matcher, self._tokenizer.eos_token, stop_ids, spelt)


def _read_tokenizer(model: Path, size: int) -> LLTokenizer:
    # Not the folder's file: transformers rebuilds parts of it, and gateways use the rebuilt one.
    tokenizer: Any = AutoTokenizer.from_pretrained(
        model, local_files_only=True, trust_remote_code=False
    )
    return LLTokenizer(
        tokenizer.backend_tokenizer.to_str(),
        n_vocab=max(size, len(tokenizer)),
        eos_token=tokenizer.eos_token_id,
    )

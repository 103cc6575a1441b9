"""Stands in for vLLM's llguidance backend, in its core process.

vLLM's own ends a value with the tokenizer's end token, whatever the request's stop tokens are. It
does the same when llguidance gives up, so that half a value looks like a whole answer.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.engines.constraint import Constraint, Vocabulary
from lorafleet_deployments.engines.contract import Request


def wrap(grammar: str, request: Request) -> str:
    """A schema for vLLM to carry. It compiles that on the event loop, so ours goes as a note."""
    notes = {
        "x-grammar": grammar,
        "x-stop-ids": sorted(request.stop_token_ids),
        "x-tags": request.sampling.tag_tokens,
        "x-generated": request.generated,
    }
    return json.dumps({"type": "null", **notes})


def install(model: Path, vocab_size: int) -> None:
    from vllm.v1 import structured_output

    backend = Backend(Vocabulary(model, vocab_size), vocab_size)
    structured_output.GuidanceBackend = lambda *_, **__: backend


class Grammar:
    """vLLM's StructuredOutputGrammar, less what only speculative decoding calls."""

    def __init__(self, constraint: Constraint, vocab_size: int) -> None:
        self._constraint = constraint
        self._vocab_size = vocab_size
        self._has_failed = False
        constraint.allowed(vocab_size)  # the first costs most, and is kept

    def fill_bitmask(self, bitmask: torch.Tensor, index: int) -> None:
        row = bitmask[index].numpy().view(np.uint8)
        try:
            bits = np.packbits(self._constraint.allowed(self._vocab_size), bitorder="little")
        except InvalidRequestError:  # raising here would end vLLM
            self._has_failed = True
            row[:] = 0xFF
        else:
            row[: len(bits)], row[len(bits) :] = bits, 0

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """False makes vLLM end the request with an error."""
        for token_id in tokens:
            self._constraint.advance(token_id)
        return not self._has_failed

    def is_terminated(self) -> bool:
        return False  # a stop token ends the request itself


class Backend:
    """vLLM's StructuredOutputBackend. vLLM compiles in threads, and fails only that request."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size

    def compile_grammar(self, request_type: Any, wrapped: str, **_: Any) -> Grammar:
        notes = json.loads(wrapped)
        constraint = self._vocabulary.constrain(
            notes["x-grammar"], notes["x-stop-ids"], notes["x-tags"]
        )
        for token_id in notes["x-generated"]:
            constraint.advance(token_id)
        return Grammar(constraint, self._vocab_size)

    def destroy(self) -> None:
        """It holds nothing but memory."""

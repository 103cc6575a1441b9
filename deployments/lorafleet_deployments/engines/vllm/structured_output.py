"""Stands in for vLLM's llguidance backend, in its core process.

vLLM's own ends a value with the tokenizer's end token, whatever the request's stop tokens are. It
does the same when llguidance gives up, so that half a value looks like a whole answer.
"""

import asyncio
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.engines.grammar import COMPILING_THREADS, GrammarCompiler, GrammarMatcher
from lorafleet_deployments.engines.vllm import translation
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.protocol import EngineRequest


def wrap(grammar: str, request: EngineRequest) -> str:
    """A schema for vLLM to carry. It compiles that on the event loop, so ours goes as a note."""
    notes = {
        "x-grammar": grammar,
        "x-stop-ids": sorted(request.stop_token_ids),
        "x-tags": request.sampling.tag_tokens,
        "x-generated": request.generated,
    }
    return json.dumps({"type": "null", **notes})


def install_backend(model: Path, vocab_size: int) -> None:
    from vllm.v1 import structured_output

    backend = GrammarBackend(GrammarCompiler(model, vocab_size), vocab_size)
    structured_output.GuidanceBackend = lambda *_, **__: backend


class Grammar:
    """vLLM's StructuredOutputGrammar, less what only speculative decoding calls."""

    def __init__(self, constraint: GrammarMatcher, vocab_size: int) -> None:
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


class GrammarBackend:
    """vLLM's StructuredOutputBackend. vLLM compiles in threads, and fails only that request."""

    def __init__(self, vocabulary: GrammarCompiler, vocab_size: int) -> None:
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


# Stands in for the threads that compile grammars in vLLM's core, which serve the first to come.


class FairGrammarExecutor:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(COMPILING_THREADS, "lorafleet-schemas")
        self._turns = FairSemaphore(total=COMPILING_THREADS, per_tenant=1)
        self._loop = asyncio.new_event_loop()  # the core has none
        threading.Thread(target=self._loop.run_forever, name="lorafleet-turns", daemon=True).start()

    def submit(self, create: Callable[..., Any], request: Any, *args: Any) -> Future[Any]:
        def unless_aborted() -> Any:
            return None if request.is_finished() else create(request, *args)

        work = self._turns.run(translation.read_share(request), unless_aborted, self._threads)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def shutdown(self, wait: bool = True, cancel_futures: bool = False) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._threads.shutdown(wait, cancel_futures=cancel_futures)


# Runs in vLLM's workers, and keeps a schema out of the log-probabilities that they report.
#
# vLLM masks the logits in place, draws from them, and then reports them as the model's own. So they
# are put back between the last two. A step with no schema in it copies nothing.


def install_raw_logprobs(runner: Any) -> None:
    masker, sampler = runner.structured_outputs_worker, runner.sampler
    mask, draw = masker.apply_grammar_bitmask, sampler.sample
    if draw.__module__ == __name__:  # two requests asked at once
        return
    saved: list[Tensor] = []

    def save_and_mask(logits: Tensor, *args: Any) -> None:
        saved.append(logits.clone())
        mask(logits, *args)

    def draw_and_restore(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        drawn = draw(logits, *args, **kwargs)
        if saved:
            logits.copy_(saved.pop())
        return drawn

    masker.apply_grammar_bitmask, sampler.sample = save_and_mask, draw_and_restore

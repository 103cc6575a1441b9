"""JSON schemas in vLLM's processes: our grammar backend, and its threads.

The backend replaces vLLM's own for llguidance. That one ends a value with the tokenizer's end
token, whatever the request's stop tokens are. It does the same when llguidance gives up, so that
half a value looks like a whole answer.
"""

import asyncio
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.engines.grammar import GrammarCompiler, GrammarMatcher, GrammarThreadPool
from lorafleet_deployments.engines.vllm.translation import read_share
from lorafleet_deployments.protocol import EngineRequest


def wrap_grammar(grammar: str, request: EngineRequest) -> str:
    """Return a trivial schema that carries a grammar to `GrammarBackend` in extension fields.

    vLLM compiles the schema that it is given on the event loop, so that cannot be the real one.
    """
    extensions = {
        "x-grammar": grammar,
        "x-stop-ids": sorted(request.stop_token_ids),
        "x-tags": request.sampling.tag_tokens,
        "x-generated": request.generated,
    }
    return json.dumps({"type": "null", **extensions})


def install_grammar_backend(model: Path, vocab_size: int) -> None:
    """Replace vLLM's llguidance backend with ours. Call it in the core process."""
    from vllm.v1 import structured_output

    backend = GrammarBackend(GrammarCompiler(model, vocab_size), vocab_size)
    structured_output.GuidanceBackend = lambda *_, **__: backend


class RequestGrammar:
    """Implements vLLM's StructuredOutputGrammar.

    With speculation, vLLM advances it over a step's drafts to get their masks, and rolls it back.
    """

    def __init__(self, matcher: GrammarMatcher, vocab_size: int) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._accepted: list[int] = []
        matcher.allowed_tokens(vocab_size)  # the first mask costs most, and is cached

    def fill_bitmask(self, bitmask: Tensor, index: int) -> None:
        row = bitmask[index].numpy().view(np.uint8)
        try:
            bits = np.packbits(self._matcher.allowed_tokens(self._vocab_size), bitorder="little")
        except InvalidRequestError:  # raising here would crash vLLM. `accept_tokens` fails it
            row[:] = 0xFF
        else:
            row[: len(bits)], row[len(bits) :] = bits, 0

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        """Advance over tokens. If they were sampled, returning False fails the request."""
        return self._advance_while_allowed(tokens) == len(tokens)

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """Return the drafts before the first that the grammar forbids."""
        self.rollback(count := self._advance_while_allowed(tokens))
        return tokens[:count]

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            self._matcher.roll_back(self._accepted.pop())

    def is_terminated(self) -> bool:
        return False  # a stop token ends the request itself

    def _advance_while_allowed(self, tokens: list[int]) -> int:
        before = len(self._accepted)
        with suppress(InvalidRequestError):  # no token is allowed
            for token_id in tokens:
                if not self._matcher.allowed_tokens(self._vocab_size)[token_id]:
                    break
                self._matcher.advance(token_id)
                self._accepted.append(token_id)
        return len(self._accepted) - before


class GrammarBackend:
    """Implements vLLM's StructuredOutputBackend."""

    def __init__(self, compiler: GrammarCompiler, vocab_size: int) -> None:
        self._compiler = compiler
        self._vocab_size = vocab_size

    def compile_grammar(self, request_type: Any, wrapped: str, **_: Any) -> RequestGrammar:
        """Compile what `wrap_grammar` made. This runs in a thread, and may fail its request."""
        fields = json.loads(wrapped)
        matcher = self._compiler.compile(
            fields["x-grammar"], fields["x-stop-ids"], fields["x-tags"]
        )
        for token_id in fields["x-generated"]:
            matcher.advance(token_id)
        return RequestGrammar(matcher, self._vocab_size)

    def destroy(self) -> None:
        """Do nothing, since it holds nothing but memory."""


class FairGrammarExecutor:
    """Replaces the core's executor for compiling grammars, which serves them in arrival order."""

    def __init__(self) -> None:
        self._threads = GrammarThreadPool()
        self._loop = asyncio.new_event_loop()  # the core has none
        name = "lorafleet-schema-queue"
        threading.Thread(target=self._loop.run_forever, name=name, daemon=True).start()

    def submit(self, create: Callable[..., Any], request: Any, *args: Any) -> Future[Any]:
        def unless_aborted() -> Any:
            return None if request.is_finished() else create(request, *args)

        work = self._threads.run(read_share(request), unless_aborted)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def shutdown(self, wait: bool = True, cancel_futures: bool = False) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._threads.shutdown(wait, cancel_futures)

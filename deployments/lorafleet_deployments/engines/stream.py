"""Where a request's tokens wait for their reader."""

import asyncio

from lorafleet.errors import LorafleetError
from lorafleet_deployments.engines.contract import FinishReason, Output, Token


class Stream:
    """Used from the event loop alone."""

    def __init__(self) -> None:
        self._tokens: list[Token] = []
        self._prompt: tuple[Token, ...] = ()
        self._finish_reason: FinishReason | None = None
        self._error: LorafleetError | None = None
        self._ready = asyncio.Event()

    def put(self, outcome: Output | LorafleetError) -> None:
        if self._finish_reason or self._error:
            return
        if isinstance(outcome, Output):
            self._tokens += outcome.tokens
            self._prompt += outcome.prompt
            self._finish_reason = outcome.finish_reason
        else:
            self._error = outcome
        self._ready.set()

    async def take(self) -> Output:
        """Wait for tokens, and return all there are. An error comes after the last of them."""
        while not self._tokens:
            if self._error:
                raise self._error
            self._ready.clear()
            await self._ready.wait()
        tokens, self._tokens = self._tokens, []
        prompt, self._prompt = self._prompt, ()
        return Output(tuple(tokens), self._finish_reason, prompt)

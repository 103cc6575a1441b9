"""Recovers from an overflow on hardware where one request's NaN spreads to others.

Gaudi's attention sums over all the requests that decode, and reads whole KV blocks. So a NaN fails
the whole batch, and then whoever is given one of the batch's blocks.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

from lorafleet.errors import LorafleetError, UnavailableError
from lorafleet_deployments.engines.vllm.translation import NonFiniteError
from lorafleet_deployments.protocol import EngineOutput, EngineRequest, SamplingParams
from lorafleet_deployments.runtime.streams import read_ahead

INTERRUPTED = "Another request overflowed on this replica, and spoiled its KV cache. Try again."


class NanRecovery:
    """Runs requests, and after a NaN clears the KV cache and finds out whose NaN it was.

    Only that request fails for good. The others fail as unavailable, so gateways run them again.
    If it were run again beside them, it would spoil their second attempt too.
    """

    def __init__(
        self,
        generate: Callable[[EngineRequest], AsyncGenerator[EngineOutput, None]],
        reset: Callable[[LorafleetError], Awaitable[None]],
    ) -> None:
        """`reset` ends every request with an error, and then clears the KV cache."""
        self._generate = generate
        self._reset = reset
        self._suspects: list[EngineRequest] = []
        self._recovery: asyncio.Task[list[EngineRequest]] | None = None

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        # A NaN that waited for a slow reader would miss its recovery, and start another.
        return read_ahead(self._run(request))

    async def _run(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        while self._recovery:
            await asyncio.wait([self._recovery])
        generated: list[int] = []
        try:
            async with aclosing(self._generate(request)) as outputs:
                async for output in outputs:
                    generated += (token.id for token in output.tokens)
                    yield output
        except NonFiniteError:
            self._suspects.append(suspect := request.after(generated))
            self._recovery = self._recovery or asyncio.create_task(self._recover())
            if suspect in await asyncio.shield(self._recovery):
                raise
            raise UnavailableError(INTERRUPTED) from None

    async def _recover(self) -> list[EngineRequest]:
        """Leave the KV cache clean, and return the suspects that overflow by themselves."""
        try:
            await self._reset(UnavailableError(INTERRUPTED))
            suspects = list(self._suspects)
            verdicts = await asyncio.gather(*map(self._overflows_alone, suspects))
            await self._reset(UnavailableError(INTERRUPTED))  # the test has left NaN again
            return [each for each, overflows in zip(suspects, verdicts, strict=True) if overflows]
        finally:
            self._suspects, self._recovery = [], None

    async def _overflows_alone(self, request: EngineRequest) -> bool:
        """Make only its next token. That reads it as a prompt, which is apart from any batch."""
        probe = replace(request, max_tokens=len(request.generated) + 1, sampling=SamplingParams())
        try:
            async for _ in self._generate(probe):
                pass
        except LorafleetError as error:  # another kind, if its adapter has been unloaded
            return isinstance(error, NonFiniteError)
        return False

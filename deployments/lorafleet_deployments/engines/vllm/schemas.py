"""Gets a request's JSON schema ready for vLLM, away from the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from lorafleet_deployments.engines.constraint import COMPILING_THREADS
from lorafleet_deployments.engines.contract import Request
from lorafleet_deployments.engines.json_schema import to_grammar
from lorafleet_deployments.engines.vllm import schema_backend
from lorafleet_deployments.engines.vllm.core import Core
from lorafleet_deployments.sharing.turns import Turns


class Schemas:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._checker = ThreadPoolExecutor(COMPILING_THREADS, "lorafleet-schemas")
        self._turns = Turns(in_all=COMPILING_THREADS, for_each=1)
        self._are_logprobs_raw = False

    async def prepare(self, request: Request) -> Any:
        """vLLM's StructuredOutputsParams, or None for a request without a schema."""
        if (schema := request.sampling.json_schema) is None:
            return None
        check = partial(to_grammar, schema, request.sampling.reasoning)
        grammar = await self._turns.run(request.share, check, self._checker)
        if request.sampling.logprobs is not None and not self._are_logprobs_raw:
            await self._core.call_ranks("keep_logprobs_raw")
            self._are_logprobs_raw = True
        from vllm.sampling_params import StructuredOutputsParams

        return StructuredOutputsParams(json=schema_backend.wrap(grammar, request))

    async def close(self) -> None:
        await asyncio.to_thread(self._checker.shutdown)

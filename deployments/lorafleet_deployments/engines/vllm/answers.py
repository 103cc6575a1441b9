"""The requests that vLLM is working on."""

import asyncio
import logging
import uuid
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from lorafleet.errors import InvalidRequestError, LorafleetError, UnavailableError
from lorafleet_deployments.engines.contract import EngineSettings, Output, Request
from lorafleet_deployments.engines.stream import Stream
from lorafleet_deployments.engines.vllm import translation
from lorafleet_deployments.engines.vllm.core import Core
from lorafleet_deployments.engines.vllm.schemas import Schemas
from lorafleet_deployments.observing.logs import frames_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Answer:
    digest: str | None
    stream: Stream
    task: asyncio.Task[None]  # once it is done, vLLM has finished or been sent an abort

    def stop(self, reason: LorafleetError) -> None:
        self.stream.put(reason)
        if not self.task.cancelling():  # a second cancellation could interrupt the abort
            self.task.cancel()


class Answers:
    """Each is read by a task of its own, so an abort does not depend on how its reader ends."""

    def __init__(self, core: Core, settings: EngineSettings) -> None:
        self._core = core
        self._vocab_size = core.llm.model_config.get_vocab_size()
        self._settings = settings
        self._schemas = Schemas(core)
        self._running: set[_Answer] = set()
        self._watcher: asyncio.Task[None] | None = None
        self.totals = Counter(output_tokens=0, cached_prompt_tokens=0)

    def __len__(self) -> int:
        return len(self._running)

    async def generate(self, request: Request, adapter: Any) -> AsyncGenerator[Output, None]:
        translation.check_request(request, self._vocab_size, self._settings)
        self._watcher = self._watcher or asyncio.create_task(self._stop_all_when_down())
        stream = Stream()
        task = asyncio.create_task(self._run(request, adapter, stream))
        answer = _Answer(request.digest, stream, task)
        self._running.add(answer)
        task.add_done_callback(lambda _: self._running.remove(answer))
        try:
            while True:
                output = await stream.take()
                yield output
                if output.finish_reason:
                    return
        finally:
            answer.stop(LorafleetError("The request was aborted."))

    async def stop_adapter(self, digest: str) -> None:
        """Returns once vLLM has been sent an abort for each request that names the adapter."""
        answers = [answer for answer in self._running if answer.digest == digest]
        await _stop(answers, LorafleetError(f"The adapter {digest} was unloaded."))

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        await _stop(list(self._running), UnavailableError("The engine has been closed."))
        await self._schemas.close()

    async def _stop_all_when_down(self) -> None:
        reason = await self._core.until_down()
        await _stop(list(self._running), reason)

    async def _run(self, request: Request, adapter: Any, stream: Stream) -> None:
        vllm_id = uuid.uuid4().hex  # a resumed request keeps its own id, and may overlap itself
        try:
            await self._relay(vllm_id, request, adapter, stream)
        except asyncio.CancelledError:
            await self._core.llm.abort(vllm_id)  # vLLM misses one that it was still submitting
            raise
        except Exception as error:
            stream.put(self._explain(error))

    async def _relay(self, vllm_id: str, request: Request, adapter: Any, stream: Stream) -> None:
        prompt = translation.to_prompt(request)
        structured_outputs = await self._schemas.prepare(request)
        params = translation.to_sampling_params(request, self._vocab_size, structured_outputs)
        results = self._core.llm.generate(prompt, params, vllm_id, lora_request=adapter)
        first = True
        async with aclosing(results):
            async for result in results:
                output = translation.to_output(result, request, first)
                self.totals["output_tokens"] += len(output.tokens)
                if first:
                    self.totals["cached_prompt_tokens"] += result.num_cached_tokens or 0
                    first = False
                stream.put(output)

    def _explain(self, error: Exception) -> LorafleetError:
        from vllm.exceptions import VLLMValidationError

        try:
            self._core.check_health()
        except UnavailableError as down:
            return down
        if isinstance(error, LorafleetError):
            return error
        if isinstance(error, ValueError | VLLMValidationError):
            return InvalidRequestError(f"vLLM refused the request: {error}")
        logger.error("A request failed in vLLM.\n%s", frames_of(error.__cause__ or error))
        return LorafleetError(f"The request failed in vLLM: {error.__cause__ or error!r}")


async def _stop(answers: list[_Answer], reason: LorafleetError) -> None:
    for answer in answers:
        answer.stop(reason)
    if answers:
        await asyncio.wait([answer.task for answer in answers])

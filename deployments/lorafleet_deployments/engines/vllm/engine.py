"""vLLM as a replica sees it.

A request for an adapter that vLLM does not hold makes it load the adapter inside a step, where a
failure ends the engine for everybody. So only a loaded adapter is ever named, and an adapter goes
only after the requests that name it.
"""

import asyncio
import itertools
import logging
import uuid
from collections import Counter
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lorafleet.errors import (
    AdapterRefusedError,
    InvalidRequestError,
    LorafleetError,
    UnavailableError,
)
from lorafleet_deployments.engines.base import OutputQueue
from lorafleet_deployments.engines.grammar import COMPILING_THREADS
from lorafleet_deployments.engines.vllm import structured_output, translation
from lorafleet_deployments.engines.vllm.adapters import AdapterPreparer, LoadThrottle
from lorafleet_deployments.engines.vllm.arguments import check_settings
from lorafleet_deployments.engines.vllm.core_client import CoreClient, start_core, without_strays
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.protocol import Engine, EngineOutput, EngineRequest, EngineSettings
from lorafleet_deployments.runtime.logs import redacted_traceback
from lorafleet_deployments.text.json_schema import schema_to_grammar
from lorafleet_store.fleet.load import ReplicaLimits

FIRST_ADAPTER_ID = 1_000_000  # vLLM warms up with dummy adapters, numbered from 1


class VllmEngine(Engine[Path]):
    def __init__(self, settings: EngineSettings) -> None:
        """Blocks until vLLM can serve."""
        check_settings(settings)
        self._preparer = AdapterPreparer(
            settings
        )  # first, so that its failure leaves no process behind
        with ExitStack() as files:
            model = files.enter_context(without_strays(settings.model))
            self._core = start_core(replace(settings, model=model))
            self._files = files.pop_all()
        config = self._core.llm.vllm_config
        self.limits = ReplicaLimits(
            slots=config.lora_config.max_loras,
            requests=settings.max_requests,
            # Not blocks x block size, which is wrong when a model's layers are of several kinds.
            kv_tokens=int(config.cache_config.kv_cache_size_tokens),
        )
        self._answers = Answers(self._core, settings)
        self._load_throttle = LoadThrottle(is_decoding=lambda: len(self._answers) > 0)
        # vLLM finds weights by this number alone, so a reused one could serve another tenant's.
        self._ids = itertools.count(FIRST_ADAPTER_ID)
        self._adapters: dict[str, Any] = {}  # vLLM's LoRARequest, by digest
        self._unloading: set[asyncio.Task[None]] = set()

    async def prepare(self, digest: str, file: Path) -> Path:
        await self.check_health()
        return await asyncio.to_thread(self._preparer.prepare, digest, file)

    async def load(self, digest: str, prepared: Path) -> None:
        async with self._load_throttle.acquire():
            while self._unloading:  # their slots are not free yet
                await asyncio.wait(self._unloading)
            if digest in self._adapters:
                return
            if len(self._adapters) >= self.limits.slots:
                raise LorafleetError("Every slot is taken. Unload an adapter first.")
            self._adapters[digest] = await self._add(digest, prepared)

    async def unload(self, digest: str) -> None:
        if adapter := self._adapters.pop(digest, None):
            await asyncio.shield(self._start_removing(adapter))

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        self._core.check_health()
        if request.digest is not None and request.digest not in self._adapters:
            raise LorafleetError(f"The adapter {request.digest} is not loaded.")
        adapter = None if request.digest is None else self._adapters[request.digest]
        async with aclosing(self._answers.generate(request, adapter)) as outputs:
            async for output in outputs:
                yield output

    def counters(self) -> dict[str, int]:
        now = {"running_requests": len(self._answers), "loaded_adapters": len(self._adapters)}
        return (
            now
            | self._answers.totals
            | self._core.tally.counters()
            | self._load_throttle.counters()
        )

    async def check_health(self) -> None:
        self._core.check_health()

    async def close(self) -> None:
        try:
            await self._answers.close()
        finally:
            with self._files:
                await self._core.close()

    async def _add(self, digest: str, folder: Path) -> Any:
        from vllm.lora.request import LoRARequest

        # The prefix cache knows an adapter by its name, and in later versions by its path too.
        lora_id, path = next(self._ids), str(folder)
        adapter = LoRARequest(lora_name=digest, lora_int_id=lora_id, lora_path=path)
        try:
            replies = await self._core.call_ranks("load_checked", digest, lora_id, path)
            self._load_throttle.record_load(max(seconds for _, seconds in replies))
            for problem, _ in replies:
                if problem:
                    raise AdapterRefusedError(f"vLLM cannot apply the adapter: {problem}.")
        except BaseException:
            await asyncio.shield(self._start_removing(adapter))  # a failed one can keep its slot
            raise
        return adapter

    def _start_removing(self, adapter: Any) -> asyncio.Task[None]:
        async def remove() -> None:
            # vLLM takes messages in order, and its workers finish steps already scheduled first.
            await self._answers.stop_adapter(adapter.lora_name)
            with suppress(UnavailableError):  # a dead engine holds nothing
                await self._core.call_ranks("remove_lora", adapter.lora_int_id)

        task = asyncio.create_task(remove())
        self._unloading.add(task)
        task.add_done_callback(self._unloading.discard)
        return task


# Gets a request's JSON schema ready for vLLM, away from the event loop.


class Schemas:
    def __init__(self, core: CoreClient) -> None:
        self._core = core
        self._checker = ThreadPoolExecutor(COMPILING_THREADS, "lorafleet-schemas")
        self._turns = FairSemaphore(total=COMPILING_THREADS, per_tenant=1)
        self._are_logprobs_raw = False

    async def prepare(self, request: EngineRequest) -> Any:
        """vLLM's StructuredOutputsParams, or None for a request without a schema."""
        if (schema := request.sampling.json_schema) is None:
            return None
        check = partial(schema_to_grammar, schema, request.sampling.reasoning)
        grammar = await self._turns.run(request.share, check, self._checker)
        if request.sampling.logprobs is not None and not self._are_logprobs_raw:
            await self._core.call_ranks("keep_logprobs_raw")
            self._are_logprobs_raw = True
        from vllm.sampling_params import StructuredOutputsParams

        return StructuredOutputsParams(json=structured_output.wrap(grammar, request))

    async def close(self) -> None:
        await asyncio.to_thread(self._checker.shutdown)


# The requests that vLLM is working on.


logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Answer:
    digest: str | None
    stream: OutputQueue
    task: asyncio.Task[None]  # once it is done, vLLM has finished or been sent an abort

    def stop(self, reason: LorafleetError) -> None:
        self.stream.put(reason)
        if not self.task.cancelling():  # a second cancellation could interrupt the abort
            self.task.cancel()


class Answers:
    """Each is read by a task of its own, so an abort does not depend on how its reader ends."""

    def __init__(self, core: CoreClient, settings: EngineSettings) -> None:
        self._core = core
        self._vocab_size = core.llm.model_config.get_vocab_size()
        self._settings = settings
        self._schemas = Schemas(core)
        self._running: set[_Answer] = set()
        self._watcher: asyncio.Task[None] | None = None
        self.totals = Counter(output_tokens=0, cached_prompt_tokens=0)

    def __len__(self) -> int:
        return len(self._running)

    async def generate(
        self, request: EngineRequest, adapter: Any
    ) -> AsyncGenerator[EngineOutput, None]:
        translation.check_request(request, self._vocab_size, self._settings)
        self._watcher = self._watcher or asyncio.create_task(self._stop_all_when_down())
        stream = OutputQueue()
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

    async def _run(self, request: EngineRequest, adapter: Any, stream: OutputQueue) -> None:
        vllm_id = uuid.uuid4().hex  # a resumed request keeps its own id, and may overlap itself
        try:
            await self._relay(vllm_id, request, adapter, stream)
        except asyncio.CancelledError:
            await self._core.llm.abort(vllm_id)  # vLLM misses one that it was still submitting
            raise
        except Exception as error:
            stream.put(self._explain(error))

    async def _relay(
        self, vllm_id: str, request: EngineRequest, adapter: Any, stream: OutputQueue
    ) -> None:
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
        logger.error("A request failed in vLLM.\n%s", redacted_traceback(error.__cause__ or error))
        return LorafleetError(f"The request failed in vLLM: {error.__cause__ or error!r}")


async def _stop(answers: list[_Answer], reason: LorafleetError) -> None:
    for answer in answers:
        answer.stop(reason)
    if answers:
        await asyncio.wait([answer.task for answer in answers])

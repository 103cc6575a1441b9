"""The vLLM engine's asyncio interface: loading adapters, and running requests.

A request for an adapter that vLLM does not hold makes it load the adapter inside a step, where a
failure ends the engine for everybody. So a request only ever names a loaded adapter, and an adapter
is removed only after the requests that name it.
"""

import asyncio
import itertools
import logging
import uuid
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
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
from lorafleet_deployments.engines.checks import check_request
from lorafleet_deployments.engines.grammar import GrammarThreadPool
from lorafleet_deployments.engines.vllm import translation
from lorafleet_deployments.engines.vllm.adapters import AdapterPreparer
from lorafleet_deployments.engines.vllm.arguments import check_settings
from lorafleet_deployments.engines.vllm.core_client import (
    CoreClient,
    hide_stray_weights,
    start_core,
)
from lorafleet_deployments.engines.vllm.load_throttle import LoadThrottle
from lorafleet_deployments.engines.vllm.nan_recovery import NanRecovery
from lorafleet_deployments.engines.vllm.structured_output import wrap_grammar
from lorafleet_deployments.hardware import HARDWARE
from lorafleet_deployments.protocol import (
    Engine,
    EngineOutput,
    EngineRequest,
    EngineSettings,
    SamplingParams,
)
from lorafleet_deployments.runtime.logs import redacted_traceback
from lorafleet_deployments.text.grammars import grammar_for
from lorafleet_store.fleet.load import ReplicaLimits

logger = logging.getLogger(__name__)

FIRST_ADAPTER_ID = 1_000_000  # vLLM warms up with dummy adapters, numbered from 1


class VllmEngine(Engine[Path]):
    """Implements `protocol.Engine`, which documents the public methods."""

    def __init__(self, settings: EngineSettings) -> None:
        """Start vLLM, and block until it can serve."""
        check_settings(settings)
        self._settings = settings
        self._preparer = AdapterPreparer(settings)  # first, so that a failure leaves no process
        self._core = start_core(replace(settings, model=hide_stray_weights(settings.model)))
        config = self._core.llm.vllm_config
        self.limits = ReplicaLimits(
            slots=config.lora_config.max_loras,
            requests=settings.max_requests,
            # Not blocks x block size, which is wrong when a model's layers are of several kinds.
            kv_tokens=int(config.cache_config.kv_cache_size_tokens),
        )
        self._requests = RequestTracker(self._core)
        self._load_throttle = LoadThrottle(is_decoding=lambda: len(self._requests) > 0)
        # vLLM finds weights by this number alone, so a reused one could serve another tenant's.
        self._lora_ids = itertools.count(FIRST_ADAPTER_ID)
        self._adapters: dict[str, Any] = {}  # vLLM's LoRARequest, by digest
        self._removals: set[asyncio.Task[None]] = set()
        self._nan_recovery = NanRecovery(self._generate, self._requests.reset)

    async def prepare(self, digest: str, file: Path) -> Path:
        await self.check_health()
        return await asyncio.to_thread(self._preparer.prepare, digest, file)

    async def load(self, digest: str, prepared: Path) -> None:
        async with self._load_throttle.acquire():
            while self._removals:  # their slots are not free yet
                await asyncio.wait(self._removals)
            if digest in self._adapters:
                return
            if len(self._adapters) >= self.limits.slots:
                raise LorafleetError("Every slot is taken. Unload an adapter first.")
            self._adapters[digest] = await self._add_lora(digest, prepared)

    async def unload(self, digest: str) -> None:
        if lora := self._adapters.pop(digest, None):
            await asyncio.shield(self._start_removal(lora))

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        if HARDWARE[self._settings.device].spreads_nan:
            return self._nan_recovery.generate(request)
        return self._generate(request)

    def counters(self) -> dict[str, int]:
        return {
            "running_requests": len(self._requests),
            "loaded_adapters": len(self._adapters),
            **self._requests.totals,
            **self._core.stats.counters(),
            **self._load_throttle.counters(),
        }

    async def check_health(self) -> None:
        self._core.check_health()

    async def close(self) -> None:
        try:
            await self._requests.close()
        finally:
            await self._core.close()

    async def _generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        self._core.check_health()
        if request.digest is not None and request.digest not in self._adapters:
            raise LorafleetError(f"The adapter {request.digest} is not loaded.")
        check_request(request, self._core.vocab_size, self._settings.context_length)
        translation.check_sampling(request.sampling, self._settings.device, self._settings.lora_on)
        lora = None if request.digest is None else self._adapters[request.digest]
        running = self._requests.submit(request, lora)
        try:
            async for output in running.outputs:
                yield output
        finally:
            running.abort(LorafleetError("The request was aborted."))

    async def _add_lora(self, digest: str, folder: Path) -> Any:
        """Load an adapter on every rank, and return the LoRARequest that names it."""
        from vllm.lora.request import LoRARequest

        # The prefix cache knows an adapter by its name, and in later versions by its path too.
        lora_id, path = next(self._lora_ids), str(folder)
        lora = LoRARequest(lora_name=digest, lora_int_id=lora_id, lora_path=path)
        try:
            replies = await self._core.collective_rpc("load_checked", digest, lora_id, path)
            self._load_throttle.record_load(max(seconds for _, seconds in replies))
            for problem, _ in replies:
                if problem:
                    raise AdapterRefusedError(f"vLLM cannot apply the adapter: {problem}.")
        except BaseException:
            await asyncio.shield(self._start_removal(lora))  # a failed load can keep its slot
            raise
        return lora

    def _start_removal(self, lora: Any) -> asyncio.Task[None]:
        """Abort an adapter's requests and then free its slot, in a task that `load` waits for."""

        async def remove() -> None:
            # vLLM takes messages in order, and its workers finish steps already scheduled first.
            await self._requests.abort_adapter(lora.lora_name)
            with suppress(UnavailableError):  # a dead engine holds nothing
                await self._core.collective_rpc("remove_lora", lora.lora_int_id)

        task = asyncio.create_task(remove())
        self._removals.add(task)
        task.add_done_callback(self._removals.discard)
        return task


@dataclass(frozen=True, eq=False)
class TrackedRequest:
    """A request that vLLM is working on."""

    digest: str | None
    outputs: OutputQueue
    task: asyncio.Task[None]  # once it is done, vLLM has finished or been sent an abort

    def abort(self, reason: LorafleetError) -> None:
        """End the request, if it has not ended. Its reader gets `reason` after its last token."""
        self.outputs.put(reason)
        if not self.task.cancelling():  # a second cancellation could interrupt the abort
            self.task.cancel()


class RequestTracker:
    """Submits requests to vLLM, and copies their outputs to queues.

    Each request has a task of its own, so that aborting it does not depend on how its reader ends.
    """

    def __init__(self, core: CoreClient) -> None:
        self.totals = Counter(output_tokens=0, cached_prompt_tokens=0)
        self._core = core
        self._running: set[TrackedRequest] = set()
        self._health_watcher: asyncio.Task[None] | None = None
        self._grammar_threads = GrammarThreadPool()
        self._follows_logprobs_modes = False
        self._cache_epoch = 0

    def __len__(self) -> int:
        return len(self._running)

    def submit(self, request: EngineRequest, lora: Any) -> TrackedRequest:
        """Start a request with a LoRARequest, or None. The caller must abort it when it is done."""
        if not self._health_watcher:
            self._health_watcher = asyncio.create_task(self._abort_all_when_down())
        outputs = OutputQueue(request.is_unhurried)
        task = asyncio.create_task(self._run(request, lora, outputs))
        tracked = TrackedRequest(request.digest, outputs, task)
        self._running.add(tracked)
        task.add_done_callback(lambda _: self._running.remove(tracked))
        return tracked

    async def abort_adapter(self, digest: str) -> None:
        """Abort an adapter's requests, and return once vLLM has been sent every abort."""
        requests = [each for each in self._running if each.digest == digest]
        await _abort_all(requests, LorafleetError(f"The adapter {digest} was unloaded."))

    async def reset(self, reason: LorafleetError) -> None:
        """Abort every request, and clear a Gaudi's KV cache. The caller must hold new ones back."""
        await _abort_all(list(self._running), reason)
        self._cache_epoch += 1  # so that nothing is found in the prefix cache
        await self._core.collective_rpc("clear_kv_cache")

    async def close(self) -> None:
        if self._health_watcher:
            self._health_watcher.cancel()
        await _abort_all(list(self._running), UnavailableError("The engine has been closed."))
        await asyncio.to_thread(self._grammar_threads.shutdown)

    async def _abort_all_when_down(self) -> None:
        reason = await self._core.wait_until_down()
        await _abort_all(list(self._running), reason)

    async def _run(self, request: EngineRequest, lora: Any, outputs: OutputQueue) -> None:
        vllm_id = uuid.uuid4().hex  # a resumed request keeps its own id, and may overlap itself
        try:
            await self._generate(vllm_id, request, lora, outputs)
        except asyncio.CancelledError:
            await self._core.llm.abort(vllm_id)  # vLLM misses one that it was still submitting
            raise
        except Exception as error:
            outputs.put(self._translate_error(error))

    async def _generate(
        self, vllm_id: str, request: EngineRequest, lora: Any, outputs: OutputQueue
    ) -> None:
        prompt = translation.to_prompt(request, self._cache_epoch)
        structured_outputs = await self._structured_outputs(request)
        await self._follow_logprobs_modes(request.sampling)
        params = translation.to_sampling_params(request, self._core.vocab_size, structured_outputs)
        results = self._core.llm.generate(prompt, params, vllm_id, lora_request=lora)
        is_first = True
        async with aclosing(results):
            async for result in results:
                output = translation.to_output(result, request, is_first)
                self.totals["output_tokens"] += len(output.tokens)
                self.totals["cached_prompt_tokens"] += output.cached_tokens
                is_first = False
                outputs.put(output)
                if len(output.tokens) < len(result.outputs[0].token_ids):
                    raise translation.NonFiniteError(translation.NOT_FINITE)

    async def _follow_logprobs_modes(self, sampling: SamplingParams) -> None:
        """Change the workers' samplers, at the first request that vLLM's own would get wrong."""
        is_masked = sampling.is_constrained and sampling.logprobs is not None
        if (is_masked or sampling.reports_processed) and not self._follows_logprobs_modes:
            await self._core.collective_rpc("follow_logprobs_modes")
            self._follows_logprobs_modes = True

    async def _structured_outputs(self, request: EngineRequest) -> Any:
        """Check a request's schema in a thread. Return vLLM's StructuredOutputsParams, or None."""
        if not request.sampling.is_constrained:
            return None
        convert = partial(grammar_for, request.sampling)
        grammar = await self._grammar_threads.run(request.share, convert)
        from vllm.sampling_params import StructuredOutputsParams

        return StructuredOutputsParams(json=wrap_grammar(grammar, request))

    def _translate_error(self, error: Exception) -> LorafleetError:
        """Return the error that a request's reader gets for one that vLLM raised."""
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


async def _abort_all(requests: list[TrackedRequest], reason: LorafleetError) -> None:
    for request in requests:
        request.abort(reason)
    if requests:
        await asyncio.wait([request.task for request in requests])

"""vLLM as a replica sees it.

A request for an adapter that vLLM does not hold makes it load the adapter inside a step, where a
failure ends the engine for everybody. So only a loaded adapter is ever named, and an adapter goes
only after the requests that name it.
"""

import asyncio
import itertools
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorafleet.errors import AdapterRefusedError, LorafleetError, UnavailableError
from lorafleet_deployments.engines.contract import Engine, EngineSettings, Output, Request
from lorafleet_deployments.engines.vllm.adapters import Preparer
from lorafleet_deployments.engines.vllm.answers import Answers
from lorafleet_deployments.engines.vllm.arguments import check_settings
from lorafleet_deployments.engines.vllm.pacing import Pacer
from lorafleet_deployments.engines.vllm.startup import start_core
from lorafleet_deployments.engines.vllm.weights import without_strays
from lorafleet_store.work import Limits

FIRST_ADAPTER_ID = 1_000_000  # vLLM warms up with dummy adapters, numbered from 1


class VllmEngine(Engine[Path]):
    def __init__(self, settings: EngineSettings) -> None:
        """Blocks until vLLM can serve."""
        check_settings(settings)
        self._preparer = Preparer(settings)  # first, so that its failure leaves no process behind
        with ExitStack() as files:
            model = files.enter_context(without_strays(settings.model))
            self._core = start_core(replace(settings, model=model))
            self._files = files.pop_all()
        config = self._core.llm.vllm_config
        self.limits = Limits(
            slots=config.lora_config.max_loras,
            requests=settings.max_requests,
            # Not blocks x block size, which is wrong when a model's layers are of several kinds.
            kv_tokens=int(config.cache_config.kv_cache_size_tokens),
        )
        self._answers = Answers(self._core, settings)
        self._pacer = Pacer(is_decoding=lambda: len(self._answers) > 0)
        # vLLM finds weights by this number alone, so a reused one could serve another tenant's.
        self._ids = itertools.count(FIRST_ADAPTER_ID)
        self._adapters: dict[str, Any] = {}  # vLLM's LoRARequest, by digest
        self._unloading: set[asyncio.Task[None]] = set()

    async def prepare(self, digest: str, file: Path) -> Path:
        await self.check_health()
        return await asyncio.to_thread(self._preparer.prepare, digest, file)

    async def load(self, digest: str, prepared: Path) -> None:
        async with self._pacer.turn():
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

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        self._core.check_health()
        if request.digest is not None and request.digest not in self._adapters:
            raise LorafleetError(f"The adapter {request.digest} is not loaded.")
        adapter = None if request.digest is None else self._adapters[request.digest]
        async with aclosing(self._answers.generate(request, adapter)) as outputs:
            async for output in outputs:
                yield output

    def counters(self) -> dict[str, int]:
        now = {"running_requests": len(self._answers), "loaded_adapters": len(self._adapters)}
        return now | self._answers.totals | self._core.tally.counters() | self._pacer.counters()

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
            self._pacer.record_load(max(seconds for _, seconds in replies))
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

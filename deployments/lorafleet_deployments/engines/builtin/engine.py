"""The built-in engine as a replica sees it: an asyncio front to a thread that runs steps."""

import asyncio
import ctypes
import gc
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch

from lorafleet.errors import (
    AdapterRefusedError,
    ConfigurationError,
    LorafleetError,
    UnavailableError,
)
from lorafleet_deployments.engines.base import OutputQueue
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.core import EngineCore, StepResult
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE, AnyKernels
from lorafleet_deployments.engines.builtin.layers import PreparedAdapter
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner, start_kernels
from lorafleet_deployments.engines.builtin.sampler import LogitsProcessor, needs_logits_processor
from lorafleet_deployments.engines.builtin.scheduler import Chunk
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.engines.checks import check_request, checked_updates
from lorafleet_deployments.engines.grammar import COMPILING_THREADS, GrammarCompiler
from lorafleet_deployments.fairness.semaphore import FairSemaphore
from lorafleet_deployments.protocol import (
    PREPARING_THREADS,
    Engine,
    EngineOutput,
    EngineRequest,
    EngineSettings,
)
from lorafleet_store.fleet.load import ReplicaLimits
from lorafleet_store.records import Module
from lorafleet_store.tensors import canonical
from lorafleet_store.tensors.canonical import ModuleUpdate

logger = logging.getLogger(__name__)


class BuiltinEngine(Engine[PreparedAdapter]):
    def __init__(self, settings: EngineSettings) -> None:
        """Blocks until the model is loaded and has run once."""
        support.check_settings(settings)
        # The kernels have threads of their own, which torch's would fight for the same cores.
        torch.set_num_threads(1)
        self._kernels = start_kernels(settings)
        try:
            self._model = _load_model(settings, self._kernels)
        except BaseException:
            self._kernels.close()
            raise
        self._reader = AdapterReader(self._model)
        self._vocabulary = GrammarCompiler(settings.model, self._model.vocab_size)
        _return_freed_memory()

        self.limits = ReplicaLimits(
            slots=settings.slots or settings.max_requests,  # an unused slot costs nothing
            # With more, a step could have no room left for a newcomer's prompt.
            requests=min(settings.max_requests, self._kernels.step_tokens),
            kv_tokens=self._model.num_pages * PAGE_SIZE,
        )
        self._context_length = settings.context_length
        self._adapters: dict[str, PreparedAdapter] = {}
        self._streams: dict[Sequence, OutputQueue] = {}
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._failure: str | None = None
        self._packer = ThreadPoolExecutor(PREPARING_THREADS, "lorafleet-packer")
        self._compiler = ThreadPoolExecutor(COMPILING_THREADS, "lorafleet-schemas")
        self._compilations = FairSemaphore(total=COMPILING_THREADS, per_tenant=1)
        # Only the engine's thread changes the runner. Others post what they want done; None stops.
        self._runner = EngineCore(self._model)
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="lorafleet-engine", daemon=True)
        self._thread.start()

    async def prepare(self, digest: str, file: Path) -> PreparedAdapter:
        await self.check_health()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._packer, self._reader.read, file)

    async def load(self, digest: str, prepared: PreparedAdapter) -> None:
        self._adapters[digest] = prepared

    async def unload(self, digest: str) -> None:
        self._adapters.pop(digest, None)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        self._event_loop = asyncio.get_running_loop()
        await self.check_health()
        sequence = await self._new_sequence(request)
        stream = self._streams[sequence] = OutputQueue()
        self._commands.put(partial(self._runner.scheduler.add, sequence))
        try:
            while True:
                output = await stream.take()
                yield output
                if output.finish_reason:
                    return
        finally:
            del self._streams[sequence]
            self._commands.put(partial(self._runner.scheduler.remove, sequence))

    def counters(self) -> dict[str, int]:
        return self._runner.counters() | {"loaded_adapters": len(self._adapters)}

    async def check_health(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure)

    async def close(self) -> None:
        self._failure = self._failure or "The engine has been closed."
        self._fail_streams(self._failure)
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)
        await asyncio.to_thread(self._packer.shutdown)
        await asyncio.to_thread(self._compiler.shutdown)

    async def _new_sequence(self, request: EngineRequest) -> Sequence:
        if request.digest is not None and request.digest not in self._adapters:
            raise LorafleetError(f"The adapter {request.digest} is not loaded.")
        adapter = self._adapters.get(request.digest or "")
        vocab_size = (adapter or self._model).vocab_size
        check_request(request, vocab_size, self._context_length)
        sequence = Sequence(request, adapter)
        steer = partial(LogitsProcessor, request, vocab_size, self._vocabulary)
        if request.sampling.json_schema is not None:
            try:
                compiling = self._compilations.run(request.share, steer, self._compiler)
                sequence.logits_processor = await compiling
            finally:
                await self.check_health()  # closing meanwhile found no stream to fail
        elif needs_logits_processor(request.sampling):
            sequence.logits_processor = steer()
        return sequence

    def _run(self) -> None:
        try:
            while self._obey_commands():
                if results := self._runner.step(has_news=lambda: not self._commands.empty()):
                    self._post(partial(self._deliver, results))
                del results  # an idle engine must not keep its last adapters in memory
        except BaseException as error:
            logger.exception("The engine's loop crashed.")
            self._failure = f"The engine crashed: {error!r}"
            self._post(partial(self._fail_streams, self._failure))
        finally:
            self._kernels.close()

    def _obey_commands(self) -> bool:
        """Run what has been posted, and wait until there is work. False means stop."""
        while not self._commands.empty() or not self._runner.scheduler.has_work:
            if (command := self._commands.get()) is None:
                return False
            command()
            del command
        return True

    def _post(self, callback: Callable[[], None]) -> None:
        if self._event_loop:
            with suppress(RuntimeError):  # the event loop has closed, so nobody is listening
                self._event_loop.call_soon_threadsafe(callback)

    def _deliver(self, results: list[StepResult]) -> None:
        for result in results:
            if stream := self._streams.get(result.sequence):
                stream.put(result.outcome)

    def _fail_streams(self, reason: str) -> None:
        for stream in self._streams.values():
            stream.put(UnavailableError(reason))


def _load_model(settings: EngineSettings, kernels: AnyKernels) -> ModelRunner:
    try:
        model = ModelRunner(settings, kernels)
        _warm_up(model)
    except torch.OutOfMemoryError as error:
        raise ConfigurationError(
            "The model and its KV cache do not fit the device. Lower kv_cache, host_cache or "
            f"context_length, or use the engine vllm on several devices. {error}"
        ) from None
    return model


def _warm_up(model: ModelRunner) -> None:
    """With an adapter of zeros, so that no tenant's request is the first to need a kernel."""
    shapes = {path: site.shape for path, site in model.sites.items() if site.kind == "linear"}
    adapter = model.pack(
        (
            path,
            ModuleUpdate(a=np.zeros((1, inputs), np.float32), b=np.zeros((outputs, 1), np.float32)),
        )
        for path, (outputs, inputs) in shapes.items()
    )
    request = EngineRequest("warm-up", tenant="", digest=None, prompt=(0,), max_tokens=1)
    sequence = Sequence(request, adapter)
    sequence.pages.append(0)
    if not model.forward([Chunk(sequence, 0, 1)])[0].isfinite().all():
        raise ConfigurationError(
            "The base model's logits are not finite. Check its weights, or use a wider dtype."
        )


def _return_freed_memory() -> None:
    """glibc would otherwise keep what loading and compiling have finished with."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


# From a canonical file to the form that the layers apply.


class AdapterReader:
    def __init__(self, model: ModelRunner) -> None:
        self._model = model
        self._modules = {
            path: Module(kind=site.kind, shape=site.shape) for path, site in model.sites.items()
        }

    def read(self, file: Path) -> PreparedAdapter:
        stored = canonical.CanonicalAdapter(file, is_mapped=True)
        if activation_tokens := stored.header.activation_tokens:
            self._check_switchable(stored)
        adapter = self._model.pack(checked_updates(stored, self._modules))
        if not activation_tokens:
            return adapter
        dormant = replace(adapter, terms=None)
        return replace(adapter, activation_tokens=activation_tokens, dormant=dormant)

    def _check_switchable(self, stored: canonical.CanonicalAdapter) -> None:
        for path, module in self._modules.items():
            if module.kind == "embedding" and stored.shapes.get(path, {}).keys() & {"a", "gain"}:
                raise AdapterRefusedError(f"Activation tokens cannot switch the LoRA on {path}.")

"""The built-in engine's asyncio interface, over a thread that runs the steps of `EngineCore`."""

import asyncio
import ctypes
import gc
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import torch

from lorafleet.errors import (
    ConfigurationError,
    LorafleetError,
    UnavailableError,
)
from lorafleet_deployments.engines.base import OutputQueue
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.adapter_reader import AdapterReader
from lorafleet_deployments.engines.builtin.calibration import find_input_scales
from lorafleet_deployments.engines.builtin.core import EngineCore, StepResult
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE, AnyKernels
from lorafleet_deployments.engines.builtin.layers.base import Quantization
from lorafleet_deployments.engines.builtin.loader import read_model
from lorafleet_deployments.engines.builtin.lora_batch import PreparedAdapter
from lorafleet_deployments.engines.builtin.model_check import check_model
from lorafleet_deployments.engines.builtin.model_runner import ModelRunner, start_kernels
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.engines.builtin.skeleton import plan_cache
from lorafleet_deployments.engines.checks import check_request
from lorafleet_deployments.engines.grammar import GrammarCompiler, GrammarMatcher, GrammarThreadPool
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.protocol import (
    PREPARING_THREADS,
    Engine,
    EngineOutput,
    EngineRequest,
    EngineSettings,
)
from lorafleet_store.fleet.load import ReplicaLimits

logger = logging.getLogger(__name__)


class BuiltinEngine(Engine[PreparedAdapter]):
    """Implements `protocol.Engine`, which documents the public methods."""

    def __init__(self, settings: EngineSettings) -> None:
        """Load the model and run it once, which blocks."""
        support.check_settings(settings)
        # The kernels have their own threads, which torch's would compete with for the same cores.
        torch.set_num_threads(1)
        # torch would use oneDNN for a step of one row only, which rounds differently.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        self._kernels = start_kernels(settings)
        try:
            self._model_runner = load_model(settings, self._kernels)
        except BaseException:
            self._kernels.close()
            raise
        self._adapter_reader = AdapterReader(self._model_runner)
        self._grammar_compiler = GrammarCompiler(settings.model, self._model_runner.vocab_size)
        _release_freed_memory()

        slots = settings.slots or settings.max_requests  # an unused slot costs nothing
        loadable_bytes = self._model_runner.adapter_bytes * support.CANONICAL_RATIO
        holds_all = loadable_bytes + 1 >= settings.adapter_bytes
        spec, length = self._model_runner.cache_spec, settings.context_length
        num_contexts = self._model_runner.num_blocks / max(
            spec.blocks_for(length, is_peak=False), 1
        )
        self.limits = ReplicaLimits(
            slots=slots,
            # With more, decoding could fill a step and leave no room for a new prompt.
            requests=min(settings.max_requests, self._kernels.step_tokens),
            kv_tokens=round(num_contexts * spec.pages_for(length)) * PAGE_SIZE,
            slot_bytes=0 if holds_all else loadable_bytes // slots,
        )
        self._context_length = settings.context_length
        self._adapters: dict[str, PreparedAdapter] = {}
        self._outputs: dict[Sequence, OutputQueue] = {}
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._failure: str | None = None
        self._prepare_threads = ThreadPoolExecutor(PREPARING_THREADS, "lorafleet-packer")
        self._load_thread = ThreadPoolExecutor(1, "lorafleet-loader")
        self._grammar_threads = GrammarThreadPool()
        # Only the engine's thread changes the core. Others queue commands for it; None stops it.
        self._core = EngineCore(self._model_runner, settings.speculative_tokens)
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._arrival = threading.Event()  # an interactive request is among the commands
        self._thread = threading.Thread(target=self._run, name="lorafleet-engine", daemon=True)
        self._thread.start()

    async def prepare(self, digest: str, file: Path) -> PreparedAdapter:
        await self.check_health()
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._prepare_threads, self._adapter_reader.read, file)

    async def load(self, digest: str, prepared: PreparedAdapter) -> None:
        await self.check_health()
        copy = partial(prepared.to_device, self._kernels)
        try:
            loaded = await asyncio.get_running_loop().run_in_executor(self._load_thread, copy)
        except torch.OutOfMemoryError as error:
            raise UnavailableError(f"The device has no room for the adapter. {error}") from None
        self._adapters[digest] = loaded

    async def unload(self, digest: str) -> None:
        self._adapters.pop(digest, None)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        self._event_loop = asyncio.get_running_loop()
        await self.check_health()
        sequence = await self._new_sequence(request)
        outputs = self._outputs[sequence] = OutputQueue(request.is_unhurried)
        self._commands.put(partial(self._core.scheduler.add, sequence))
        if not request.is_background:
            self._arrival.set()
        try:
            async for output in outputs:
                yield output
        finally:
            del self._outputs[sequence]
            self._commands.put(partial(self._core.scheduler.remove, sequence))

    def counters(self) -> dict[str, int]:
        return self._core.counters() | {"loaded_adapters": len(self._adapters)}

    async def check_health(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure)

    async def close(self) -> None:
        self._failure = self._failure or "The engine has been closed."
        self._fail_requests(self._failure)
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)
        await asyncio.to_thread(self._prepare_threads.shutdown)
        await asyncio.to_thread(self._load_thread.shutdown)
        await asyncio.to_thread(self._grammar_threads.shutdown)

    async def _new_sequence(self, request: EngineRequest) -> Sequence:
        """Validate a request, and compile its schema if it has one."""
        if request.digest is not None and request.digest not in self._adapters:
            raise LorafleetError(f"The adapter {request.digest} is not loaded.")
        adapter = self._adapters.get(request.digest or "")
        vocab_size = (adapter or self._model_runner).vocab_size
        check_request(request, vocab_size, self._context_length)
        sequence = Sequence(request, vocab_size, adapter)
        if request.sampling.is_constrained:
            start = partial(self._start_matcher, request, vocab_size)
            try:
                sequence.matcher = await self._grammar_threads.run(request.share, start)
            finally:
                await self.check_health()  # a `close` during the wait found no queue to fail
        return sequence

    def _start_matcher(self, request: EngineRequest, vocab_size: int) -> GrammarMatcher | None:
        """Compile a schema, and follow it past the tokens that were generated earlier. Blocks."""
        if matcher := self._grammar_compiler.compile_request(request):
            for token_id in request.generated:
                matcher.advance(token_id)
            matcher.allowed_tokens(vocab_size)  # the first mask costs most, and is cached
        return matcher

    def _run(self) -> None:
        """Run steps on the engine's thread until the engine is closed or crashes."""
        try:
            while self._run_commands():
                if results := self._core.step(
                    lambda: not self._commands.empty(), self._arrival.is_set
                ):
                    self._call_on_event_loop(partial(self._deliver, results))
                del results  # an idle engine must not keep its last adapters in memory
        except BaseException as error:
            logger.exception("The engine's loop crashed.")
            self._failure = f"The engine crashed: {error!r}"
            self._call_on_event_loop(partial(self._fail_requests, self._failure))
        finally:
            self._kernels.close()

    def _run_commands(self) -> bool:
        """Run the queued commands, and wait until there is work. Return False to stop."""
        self._arrival.clear()
        while not self._commands.empty() or not self._core.has_work:
            if (command := self._commands.get()) is None:
                return False
            command()
            del command  # it refers to an adapter too
        return True

    def _call_on_event_loop(self, callback: Callable[[], None]) -> None:
        if self._event_loop:
            with suppress(RuntimeError):  # the event loop has closed, so nobody is listening
                self._event_loop.call_soon_threadsafe(callback)

    def _deliver(self, results: list[StepResult]) -> None:
        for result in results:
            if outputs := self._outputs.get(result.sequence):
                outputs.put(result.outcome)

    def _fail_requests(self, reason: str) -> None:
        for outputs in self._outputs.values():
            outputs.put(UnavailableError(reason))


def load_model(settings: EngineSettings, kernels: AnyKernels) -> ModelRunner:
    """Refuse what can be refused before the weights are read, and then load them."""
    config = read_config(settings.model)
    support.check_architecture(config, settings.context_length)
    support.check_precision(config, settings.dtype)
    check_model(config, kernels if settings.device == "cpu" else None, settings.checks_dir)
    if settings.kv_cache_bytes is not None:
        support.check_kv_cache_size(settings, plan_cache(config, settings).context_bytes)
    try:
        quantization = _plan_quantization(settings)
        model = read_model(settings.model, settings.dtype)
        model_runner = ModelRunner(model, settings, kernels, quantization)
        model_runner.warm_up()
    except torch.OutOfMemoryError as error:
        raise ConfigurationError(
            "The model and its KV cache do not fit the device. Lower kv_cache or "
            f"context_length, or use the engine vllm on several devices. {error}"
        ) from None
    return model_runner


def _plan_quantization(settings: EngineSettings) -> Quantization | None:
    if settings.quantization != "int4":
        return Quantization(8) if settings.quantization else None
    torch.set_num_threads(settings.threads)
    try:
        return Quantization(
            4, find_input_scales(read_model(settings.model), settings.context_length)
        )
    finally:
        torch.set_num_threads(1)


def _release_freed_memory() -> None:
    """Return to the system what loading and compiling have freed, which glibc would keep."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)

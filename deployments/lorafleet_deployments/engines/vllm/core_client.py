"""Starts vLLM's processes, calls them and ends them."""

import asyncio
import dataclasses
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_deployments.engines.vllm import arguments, scheduler, structured_output
from lorafleet_deployments.engines.vllm.arguments import CPU_KV_CACHE_BYTES, slot_rank
from lorafleet_deployments.engines.vllm.scheduler import SchedulerStats
from lorafleet_deployments.models.describe import linear_modules
from lorafleet_deployments.models.files import WEIGHTS, WEIGHTS_INDEX, weight_files
from lorafleet_deployments.protocol import EngineSettings

# Ties vLLM's core process to the process that starts it.
#
# Left alone, the core outlives an owner that is killed and keeps its devices. And when it cannot
# start, it tells its owner only to read the log.


OWNER_POLL_S = 0.2


class CoreStartupHook(dict[str, Any]):
    """Stands in for vLLM's `additional_config`, and acts when the core unpickles that.

    vLLM has no hook that runs so early: before the core waits on its owner or takes a device.
    """

    def __init__(self, config: dict[str, Any], folder: Path, set_up: Callable[[], None]) -> None:
        """`set_up` is pickled too, and runs in the core."""
        super().__init__(config)
        self._set_up = set_up
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (dict(self), os.getpid(), self._folder, self._set_up)

    def processes(self) -> list[psutil.Process]:
        """The core and its workers, if they are running."""
        try:
            core = psutil.Process(int((self._folder / "pid").read_text()))
            return [core, *core.children(recursive=True)]
        except (FileNotFoundError, psutil.NoSuchProcess):
            return []

    def cause_of_failure(self) -> str | None:
        file = self._folder / "failure"
        return file.read_text() if file.exists() else None


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _attach(
    config: dict[str, Any], owner: int, folder: Path, set_up: Callable[[], None]
) -> dict[str, Any]:
    def note_failure(record: logging.LogRecord) -> bool:
        if record.exc_info:
            with suppress(FileNotFoundError):  # the folder goes once the core has started
                (folder / "failure").write_text(str(record.exc_info[1]))
        return True

    if os.getpid() != owner:  # the owner gets here by copying the configuration
        threading.Thread(target=_die_with, args=(owner,), name="lifeline", daemon=True).start()
        (folder / "pid").write_text(str(os.getpid()))
        # A filter, because vLLM removes handlers when it sets up its logging.
        logging.getLogger("vllm.v1.engine.core").addFilter(note_failure)
        set_up()
    return config


def _die_with(owner: int) -> None:
    # Not PR_SET_PDEATHSIG, which fires when the owner's starting thread ends.
    while os.getppid() == owner:
        time.sleep(OWNER_POLL_S)
    core = psutil.Process()
    kill([*core.children(recursive=True), core])


# vLLM's running processes, and calls to them that end when they do.


HEALTH_POLL_S = 0.1


class CoreClient:
    def __init__(self, llm: Any, processes: list[psutil.Process], tally: SchedulerStats) -> None:
        self.llm = llm  # vLLM's AsyncLLM
        self.processes = processes
        self.tally = tally
        self._closed = False

    def check_health(self) -> None:
        if self._closed:
            raise UnavailableError("The engine has been closed.")
        if self.llm.errored:
            raise UnavailableError("vLLM or one of its ranks has died. The replica's log says why.")

    async def until_down(self) -> UnavailableError:
        """vLLM has a flag for this, and no event."""
        while True:
            try:
                self.check_health()
            except UnavailableError as error:
                return error
            await asyncio.sleep(HEALTH_POLL_S)

    async def call_ranks(self, method: str, *args: Any) -> list[Any]:
        """Runs between two steps, after all that was sent before it, even if cancelled."""
        self.check_health()
        call = asyncio.create_task(self.llm.collective_rpc(method, args=args))
        down = asyncio.create_task(self.until_down())  # a dead vLLM never answers
        try:
            await asyncio.wait([call, down], return_when=asyncio.FIRST_COMPLETED)
        finally:
            down.cancel()
        if not call.done():
            call.cancel()
            raise down.result()
        try:
            return list(call.result())
        except Exception as error:
            raise UnavailableError(f"vLLM's workers have failed: {error}") from error

    async def close(self) -> None:
        self._closed = True
        await asyncio.to_thread(self._end_processes)

    def _end_processes(self) -> None:
        try:
            self.llm.shutdown()
        finally:
            kill(self.processes)  # vLLM knows of no workers once their core has died
            with suppress(psutil.Error):
                psutil.wait_procs(self.processes, timeout=5)


# Starts vLLM, or says why it cannot. vLLM is imported late, once its environment is set.


PLATFORM_REMEDIES = {
    "cuda": "Check that this process can see an NVIDIA GPU, and that its driver is installed.",
    "hpu": "Install vllm-gaudi and the vLLM that it is built for, on a machine with a Gaudi.",
    "cpu": "vLLM's wheel does not run on a CPU. Use the built-in engine there.",
}


def start_core(settings: EngineSettings) -> CoreClient:
    os.environ.update(arguments.environment(settings))
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    _check_platform(settings.device)
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    from lorafleet_deployments.engines.vllm import worker  # noqa: F401 (the config needs its models too)

    settings = dataclasses.replace(settings, slots=settings.slots or affordable_slots(settings))
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    engine_arguments = arguments.engine_arguments(settings, known)
    try:
        # Only as a server does it size its steps by the device.
        as_a_server = UsageContext.OPENAI_API_SERVER
        config = AsyncEngineArgs(**engine_arguments).create_engine_config(as_a_server)
    except Exception as error:
        raise _failure(str(error)) from error

    vocab_size = config.model_config.get_vocab_size()
    with tempfile.TemporaryDirectory(prefix="lorafleet-vllm-") as folder:
        tally = SchedulerStats(tally_file := Path(folder, "tally"))
        set_up = partial(_set_up_core, settings.model, vocab_size, tally_file)
        lifeline = config.additional_config = CoreStartupHook(
            config.additional_config, Path(folder), set_up
        )
        try:
            llm = AsyncLLM.from_vllm_config(
                config, disable_log_stats=engine_arguments["disable_log_stats"]
            )
        except Exception as error:
            kill(lifeline.processes())
            raise _failure(lifeline.cause_of_failure() or str(error)) from error
        return CoreClient(llm, lifeline.processes(), tally)


def _set_up_core(model: Path, vocab_size: int, tally_file: Path) -> None:
    structured_output.install_backend(model, vocab_size)
    scheduler.install(tally_file)


def _check_platform(device: str) -> None:
    try:
        from vllm.platforms import current_platform
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"vLLM is not installed ({error}). In the checkout, run: pip install '.[vllm]'"
        ) from error
    if (found := current_platform.device_type) != device:
        raise ConfigurationError(
            f"This pool is for {device}, and vLLM found {found or 'no device that it can use'}. "
            + PLATFORM_REMEDIES[device]
        )


def _failure(cause: str) -> ConfigurationError:
    return ConfigurationError(
        f"vLLM could not start: {cause.strip()}\nCheck the pool's options, and that the weights, "
        "slots x max_rank and one full context fit the device. The replica's log has more."
    )


# How many slots a device can afford, for a pool that does not say.


SHARE = 0.4  # of what the weights leave. The KV cache gets the rest
FEWEST = 2
MOST = 128  # start-up and each step take a little longer for every slot
GAUDI_RANKS = 256  # each of its steps multiplies by all slots at the full rank, used or not


def affordable_slots(settings: EngineSettings) -> int:
    if settings.device == "hpu":
        slots = GAUDI_RANKS // slot_rank(settings)
    else:
        # Not divided among the ranks, since each keeps one factor of every layer whole.
        width = sum(sum(module.shape) for module in linear_modules(settings.model).values())
        slot_bytes = width * slot_rank(settings) * getattr(torch, settings.dtype).itemsize
        slots = int(_spare_bytes(settings) // slot_bytes)
        if slots < FEWEST:
            raise ConfigurationError(
                f"Beside the weights' files, there is room for {max(slots, 0)} slots. Lower "
                "max_rank, raise tensor_parallel, or set `slots` yourself."
            )
    return max(1, min(slots, MOST, settings.max_requests))


def _spare_bytes(settings: EngineSettings) -> float:
    """On each device."""
    if settings.device == "cpu":
        return CPU_KV_CACHE_BYTES
    weights = sum((settings.model / name).stat().st_size for name in weight_files(settings.model))
    total = torch.cuda.get_device_properties(0).total_memory
    usable = total * float(settings.options.get("gpu_memory_utilization", 0.9))
    free: float = usable - weights / settings.tensor_parallel
    return min(SHARE * free, free - (settings.kv_cache_bytes or 0))


# Shows vLLM only the weights by which the base is pinned.


@contextmanager
def without_strays(folder: Path) -> Iterator[Path]:
    """vLLM prefers an index to a single file, and with no index it loads every file in sight."""
    strays = {*folder.glob("*.safetensors"), *folder.glob(WEIGHTS_INDEX)} - {folder / WEIGHTS}
    if not strays or weight_files(folder) != [WEIGHTS]:
        yield folder  # a path that stays the same keeps vLLM's compiled code
        return
    with tempfile.TemporaryDirectory(prefix="lorafleet-base-") as links:
        for file in set(folder.iterdir()) - strays:
            Path(links, file.name).symlink_to(file.resolve())
        yield Path(links)

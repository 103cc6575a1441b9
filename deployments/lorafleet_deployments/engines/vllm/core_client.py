"""Starts vLLM's core and worker processes, calls them, and ends them."""

import asyncio
import dataclasses
import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from lorafleet.errors import ConfigurationError, UnavailableError
from lorafleet_deployments.engines.vllm import arguments, log_relay
from lorafleet_deployments.engines.vllm.overrides import config_overrides
from lorafleet_deployments.engines.vllm.scheduler import SchedulerStats, install_fair_scheduler
from lorafleet_deployments.engines.vllm.sizing import affordable_slots
from lorafleet_deployments.engines.vllm.slot_layout import SlotLayout
from lorafleet_deployments.engines.vllm.structured_output import install_grammar_backend
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.models.files import WEIGHTS, WEIGHTS_INDEX, weight_files
from lorafleet_deployments.protocol import EngineSettings

HEALTH_POLL_S = 0.1
OWNER_POLL_S = 0.2
PLATFORM_REMEDIES = {
    "cuda": "Check that this process can see an NVIDIA GPU, and that its driver is installed.",
    "hpu": "Install vllm-gaudi and the vLLM that it is built for, on a machine with a Gaudi.",
    "cpu": "vLLM's wheel does not run on a CPU. Use the built-in engine there.",
}


class CoreClient:
    """A running vLLM. Unlike vLLM's own calls, these fail when its processes die."""

    def __init__(self, llm: Any, processes: list[psutil.Process], stats: SchedulerStats) -> None:
        self.llm = llm  # vLLM's AsyncLLM
        self.vocab_size: int = llm.model_config.get_vocab_size()
        self.processes = processes
        self.stats = stats
        self._closed = False

    def check_health(self) -> None:
        if self._closed:
            raise UnavailableError("The engine has been closed.")
        if self.llm.errored:
            raise UnavailableError("vLLM or one of its ranks has died. The replica's log says why.")

    async def wait_until_down(self) -> UnavailableError:
        """Return the health check's error once it fails. This polls, since vLLM has no event."""
        while True:
            try:
                self.check_health()
            except UnavailableError as error:
                return error
            await asyncio.sleep(HEALTH_POLL_S)

    async def collective_rpc(self, method: str, *args: Any) -> list[Any]:
        """Call a method of every rank's worker, and return their replies.

        It runs between two steps, after all that was sent before it, even if this is cancelled.
        """
        self.check_health()
        call = asyncio.create_task(self.llm.collective_rpc(method, args=args))
        down = asyncio.create_task(self.wait_until_down())  # a dead vLLM never answers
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
        await asyncio.to_thread(self._shut_down)

    def _shut_down(self) -> None:
        try:
            self.llm.shutdown()
        finally:
            kill(self.processes)  # vLLM knows of no workers once their core has died
            with suppress(psutil.Error):
                psutil.wait_procs(self.processes, timeout=5)


@log_relay.watching_start()
def start_core(settings: EngineSettings) -> CoreClient:
    """Start vLLM and block until it can serve, or raise a ConfigurationError that says why not."""
    os.environ.update(arguments.environment(settings))
    _check_platform(settings.device)  # the first import of vLLM, which reads those variables
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.v1.engine.async_llm import AsyncLLM

    # Importing this registers our models, which the configuration needs too.
    from lorafleet_deployments.engines.vllm import worker  # noqa: F401

    settings = dataclasses.replace(settings, slots=settings.slots or affordable_slots(settings))
    layout = SlotLayout.of(settings)  # before vLLM registers its own classes with transformers
    overrides = config_overrides(read_config(settings.model), settings.device)
    known = [field.name for field in dataclasses.fields(AsyncEngineArgs)]
    engine_arguments = arguments.engine_arguments(settings, known) | {"hf_overrides": overrides}
    try:
        # Only as a server does vLLM size its steps by the device.
        as_a_server = UsageContext.OPENAI_API_SERVER
        config = AsyncEngineArgs(**engine_arguments).create_engine_config(as_a_server)
    except Exception as error:
        raise _start_failure(str(error)) from error

    config.additional_config = {**config.additional_config, layout.KEY: layout.model_dump()}
    vocab_size = config.model_config.get_vocab_size()
    with tempfile.TemporaryDirectory(prefix="lorafleet-vllm-") as folder:
        stats = SchedulerStats(stats_file := Path(folder, "stats"))
        set_up = partial(_patch_core, settings.model, vocab_size, stats_file)
        hook = CoreStartupHook(config.additional_config, Path(folder), set_up)
        config.additional_config = hook
        try:
            llm = AsyncLLM.from_vllm_config(
                config, disable_log_stats=engine_arguments["disable_log_stats"]
            )
        except Exception as error:
            kill(hook.processes())
            raise _start_failure(log_relay.cause_of_failure(error)) from error
        return CoreClient(llm, hook.processes(), stats)


def _check_platform(device: str) -> None:
    """Reject a missing vLLM, or one that finds another kind of device than the pool's."""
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


def _start_failure(cause: str) -> ConfigurationError:
    return ConfigurationError(
        f"vLLM could not start: {cause.strip()}\nCheck the pool's options, and that the weights, "
        "slots x max_rank and one full context fit the device. The replica's log has more."
    )


def hide_stray_weights(folder: Path) -> Path:
    """Return a folder in which vLLM finds only the weights by which the base is pinned.

    vLLM prefers an index to a single file, and with no index it loads every file in sight. The path
    is the same at each start, since it is part of the key to vLLM's compiled code.
    """
    strays = {*folder.glob("*.safetensors"), *folder.glob(WEIGHTS_INDEX)} - {folder / WEIGHTS}
    if not strays or weight_files(folder) != [WEIGHTS]:
        return folder
    targets = {file.name: file.resolve() for file in sorted(set(folder.iterdir()) - strays)}
    cache = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
    links = cache / "lorafleet-bases" / hashlib.sha256(repr(targets).encode()).hexdigest()[:16]
    links.mkdir(parents=True, exist_ok=True)
    for name, target in targets.items():
        with suppress(FileExistsError):
            (links / name).symlink_to(target)
    return links


class CoreStartupHook(dict[str, Any]):
    """Runs our code in vLLM's core process as it starts, and ties that process to this one.

    Left alone, the core outlives an owner that is killed, and keeps its devices.

    vLLM has no hook that runs early enough: before the core waits on its owner or takes a device.
    So this stands in for vLLM's `additional_config`, and acts when the core unpickles that.
    """

    def __init__(self, config: dict[str, Any], folder: Path, set_up: Callable[[], None]) -> None:
        """`set_up` is pickled too, and runs in the core. The core writes files in `folder`."""
        super().__init__(config)
        self._set_up = set_up
        self._folder = folder

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_unpickle, (dict(self), os.getpid(), self._folder, self._set_up)

    def processes(self) -> list[psutil.Process]:
        """Return the core and its workers, if they are running."""
        try:
            core = psutil.Process(int((self._folder / "pid").read_text()))
            return [core, *core.children(recursive=True)]
        except (FileNotFoundError, psutil.NoSuchProcess):
            return []


def _on_unpickle(
    config: dict[str, Any], owner: int, folder: Path, set_up: Callable[[], None]
) -> dict[str, Any]:
    if os.getpid() != owner:  # the owner gets here too, when it copies the configuration
        threading.Thread(target=_die_with, args=(owner,), name="watch-owner", daemon=True).start()
        (folder / "pid").write_text(str(os.getpid()))
        set_up()
    return config


def _patch_core(model: Path, vocab_size: int, stats_file: Path) -> None:
    install_grammar_backend(model, vocab_size)
    install_fair_scheduler(stats_file)


def _die_with(owner: int) -> None:
    """Kill this process and its workers once their owner has gone."""
    # Not PR_SET_PDEATHSIG, which fires when the owner's starting thread ends.
    while os.getppid() == owner:
        time.sleep(OWNER_POLL_S)
    core = psutil.Process()
    kill([*core.children(recursive=True), core])


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()

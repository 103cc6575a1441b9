"""Starts vLLM, or says why it cannot. vLLM is imported late, once its environment is set."""

import dataclasses
import os
import tempfile
from functools import partial
from pathlib import Path

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.contract import EngineSettings
from lorafleet_deployments.engines.vllm import arguments, scheduler, schema_backend
from lorafleet_deployments.engines.vllm.core import Core
from lorafleet_deployments.engines.vllm.lifeline import Lifeline, kill
from lorafleet_deployments.engines.vllm.sizing import affordable_slots
from lorafleet_deployments.engines.vllm.tally import Tally

PLATFORM_REMEDIES = {
    "cuda": "Check that this process can see an NVIDIA GPU, and that its driver is installed.",
    "hpu": "Install vllm-gaudi and the vLLM that it is built for, on a machine with a Gaudi.",
    "cpu": "vLLM's wheel does not run on a CPU. Use the built-in engine there.",
}


def start_core(settings: EngineSettings) -> Core:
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
        tally = Tally(tally_file := Path(folder, "tally"))
        set_up = partial(_set_up_core, settings.model, vocab_size, tally_file)
        lifeline = config.additional_config = Lifeline(
            config.additional_config, Path(folder), set_up
        )
        try:
            llm = AsyncLLM.from_vllm_config(
                config, disable_log_stats=engine_arguments["disable_log_stats"]
            )
        except Exception as error:
            kill(lifeline.processes())
            raise _failure(lifeline.cause_of_failure() or str(error)) from error
        return Core(llm, lifeline.processes(), tally)


def _set_up_core(model: Path, vocab_size: int, tally_file: Path) -> None:
    schema_backend.install(model, vocab_size)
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

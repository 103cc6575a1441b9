"""Sizes a vLLM pool's slots by its device's memory."""

import torch

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.vllm import arguments
from lorafleet_deployments.models.describe import linear_modules
from lorafleet_deployments.models.files import weight_files
from lorafleet_deployments.protocol import EngineSettings

# For a pool that does not set `slots`.
SLOT_MEMORY_FRACTION = 0.4  # of what the weights leave. The KV cache gets the rest
MIN_SLOTS = 2
MAX_SLOTS = 128  # start-up and each step take a little longer for every slot
GAUDI_TOTAL_RANK = 256  # each of its steps multiplies by all slots at the full rank, used or not


def affordable_slots(settings: EngineSettings) -> int:
    """Return how many slots the device has room for, for a pool that does not set `slots`."""
    rank = arguments.slot_rank(settings)
    if settings.device == "hpu":
        slots = GAUDI_TOTAL_RANK // rank
    else:
        # Not divided by tensor_parallel, since each device keeps one factor of every layer whole.
        width = sum(sum(module.shape) for module in linear_modules(settings.model).values())
        slot_bytes = width * rank * getattr(torch, settings.dtype).itemsize
        slots = int(_bytes_for_slots(settings) // slot_bytes)
        if slots < MIN_SLOTS:
            raise ConfigurationError(
                f"Beside the weights' files, there is room for {max(slots, 0)} slots. Lower "
                "max_rank, raise tensor_parallel, or set `slots` yourself."
            )
    return max(1, min(slots, MAX_SLOTS, settings.max_requests))


def _bytes_for_slots(settings: EngineSettings) -> float:
    """Return the memory that slots may take on each device."""
    if settings.device == "cpu":
        return arguments.CPU_KV_CACHE_BYTES
    weights = sum((settings.model / name).stat().st_size for name in weight_files(settings.model))
    total = torch.cuda.get_device_properties(0).total_memory
    usable = total * float(settings.options.get("gpu_memory_utilization", 0.9))
    free: float = usable - weights / settings.tensor_parallel
    return min(SLOT_MEMORY_FRACTION * free, free - (settings.kv_cache_bytes or 0))

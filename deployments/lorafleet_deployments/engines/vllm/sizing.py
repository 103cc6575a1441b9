"""How many slots a device can afford, for a pool that does not say."""

import torch

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.contract import EngineSettings
from lorafleet_deployments.engines.vllm.arguments import CPU_KV_CACHE_BYTES, slot_rank
from lorafleet_store.base_files import weight_files
from lorafleet_store.base_model import linear_modules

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

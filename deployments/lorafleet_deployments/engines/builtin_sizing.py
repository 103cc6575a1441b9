"""Estimates what the built-in engine allocates for a pool, from the model's configuration alone."""

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.skeleton import plan_cache
from lorafleet_deployments.engines.memory import MemoryEstimate, itemsize
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.models.shape import ModelShape
from lorafleet_deployments.protocol import EngineSettings


def estimate_memory(
    settings: EngineSettings, model: ModelShape, device_bytes: int | None
) -> MemoryEstimate:
    """Return what a replica takes of a device of this size. On a CPU, the size is None."""
    weights = model.num_parameters * itemsize(settings)
    checkpoint = model.num_parameters * model.stored_itemsize
    try:
        context = plan_cache(read_config(settings.model), settings).context_bytes
    except ConfigurationError:  # the engine refuses the model, and `check_base` says why
        context = 0
    if device_bytes is None:
        working = 0
        adapters, kv_cache = support.divide_host_memory(settings, context)
        host = weights + adapters + kv_cache
    else:
        working = int(device_bytes * support.SPARE_FRACTION)
        adapters, kv_cache = _divide(settings, device_bytes, weights, context)
        host = checkpoint + settings.adapter_bytes  # the weights pass through the host
    return MemoryEstimate(
        weights=weights,
        adapters=adapters,
        working=working,
        kv_cache=kv_cache,
        context=context,
        slots=settings.slots or settings.max_requests,
        host=host,
        checkpoint=checkpoint,
    )


def _divide(
    settings: EngineSettings, device_bytes: int, weights: int, context: int
) -> support.DeviceMemory:
    """Return the engine's own division, or if it has none, what the pool asks for in vain."""
    try:
        return support.divide_device_memory(settings, device_bytes, weights, context)
    except ConfigurationError:
        adapters = settings.adapter_bytes // support.CANONICAL_RATIO
        return support.DeviceMemory(adapters, settings.kv_cache_bytes or 0)

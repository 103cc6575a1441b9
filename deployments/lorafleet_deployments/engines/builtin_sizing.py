"""Estimates what the built-in engine allocates for a pool, from the model's configuration alone."""

from math import prod

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.skeleton import plan_cache
from lorafleet_deployments.engines.memory import MemoryEstimate, itemsize
from lorafleet_deployments.models import bitsandbytes, gguf, mxfp4
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.models.files import stored_bytes
from lorafleet_deployments.models.shape import ModelShape
from lorafleet_deployments.protocol import EngineSettings, QuantizationName
from lorafleet_store.records import VOCABULARY_KINDS

BITS_AT_LOAD = {"int8": 8.3, "int4": 4.3}  # for each weight, with its share of the scales


def estimate_memory(
    settings: EngineSettings, model: ModelShape, device_bytes: int | None
) -> MemoryEstimate:
    """Return what a replica takes of a device of this size. On a CPU, the size is None."""
    quantized = _checkpoint_bits(model)
    weights = _count_bytes(model, quantized, itemsize(settings))
    checkpoint = _count_bytes(model, quantized, model.stored_itemsize)
    if model.quantization.get("quant_method") == gguf.METHOD:  # each tensor has a type of its own
        weights = checkpoint = stored_bytes(settings.model) or checkpoint
    if settings.quantization:
        weights = _count_bytes(
            model, _bits_at_load(model, settings.quantization), itemsize(settings)
        )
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


def _checkpoint_bits(model: ModelShape) -> dict[str, float]:
    """Return the bits for each weight, by the path of each module that stays quantized."""
    if model.quantization.get("quant_method") == mxfp4.METHOD:
        stacks = (path for path, module in model.modules.items() if module.is_stack)
        return dict.fromkeys(stacks, mxfp4.BITS)
    # Its settings do not say whether experts are quantized, so those count in full.
    scheme = bitsandbytes.Scheme.of(model.quantization, model)
    paths = scheme.modules if scheme else ()
    bits = {path: bitsandbytes.bits_in_memory(model.modules[path].shape[-1]) for path in paths}
    return {path: each for path, each in bits.items() if each}


def _bits_at_load(model: ModelShape, name: QuantizationName) -> dict[str, float]:
    """The same for a pool's `quantization`, in which the embedding and the head keep 8 bits."""
    return {
        path: BITS_AT_LOAD["int8" if module.kind in VOCABULARY_KINDS else name]
        for path, module in model.modules.items()
        if module.kind in ("linear", *VOCABULARY_KINDS) or module.is_stack
    }


def _count_bytes(model: ModelShape, bits: dict[str, float], plain_bytes: int) -> int:
    modules = model.weights.items()
    return (
        int(sum(prod(each.shape) * bits.get(path, 8 * plain_bytes) for path, each in modules)) // 8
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

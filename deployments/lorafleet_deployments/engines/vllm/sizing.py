"""Estimates what vLLM allocates for a pool, and from that how many slots the pool can have.

It needs only the model's configuration, so `lorafleet plan` gets the figures that a replica does.
"""

from math import inf

import torch
from rich.filesize import decimal

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.memory import MemoryEstimate, itemsize
from lorafleet_deployments.engines.vllm import arguments
from lorafleet_deployments.engines.vllm.quantization import (
    WeightFormat,
    kv_cache_bits,
    weight_format,
)
from lorafleet_deployments.engines.vllm.sharding import Sharding
from lorafleet_deployments.engines.vllm.slot_layout import has_slots
from lorafleet_deployments.models.files import stored_bytes
from lorafleet_deployments.models.shape import ModelShape
from lorafleet_deployments.protocol import EngineSettings

# For a pool that does not set `slots`.
SLOT_MEMORY_FRACTION = 0.4  # of what the weights leave. The KV cache gets the rest
MIN_SLOTS = 2
MAX_SLOTS = 128  # start-up and each step take a little longer for every slot
GAUDI_TOTAL_RANK = 256  # each of its steps multiplies by all slots at the full rank, used or not

# vLLM's defaults, on an H100.
UTILIZATION = {"cuda": 1.0, "hpu": 0.9}
STEP_TOKENS = 8192
STEPS_IN_FLIGHT = 2
PROMPT_LOGIT_ROWS = 1024

RUNTIME_BYTES = 3 * 2**30  # an allowance for the driver, the graphs and the collectives' buffers
# A rank loads an adapter whole, into pinned memory. torch rounds each tensor up to a power of two
# and keeps it for reuse, which can double the size. Those of smaller ranks can double it again.
PINNED_ADAPTERS = 4


def affordable_slots(settings: EngineSettings) -> int:
    """Return how many slots this machine's device has room for."""
    is_cuda = settings.device == "cuda"
    device_bytes = torch.cuda.get_device_properties(0).total_memory if is_cuda else None
    estimate = estimate_memory(settings, ModelShape.read(settings.model), device_bytes)
    # Only what is certain counts here. vLLM measures the rest, and says if it is too much.
    if device_bytes and not estimate.notes and estimate.weights + estimate.adapters > device_bytes:
        raise ConfigurationError(
            f"The weights take {decimal(estimate.weights)} of each device's "
            f"{decimal(device_bytes)}, and {estimate.slots} slots {decimal(estimate.adapters)}. "
            "Raise tensor_parallel, lower max_rank, or set `slots` yourself."
        )
    return estimate.slots


def estimate_memory(
    settings: EngineSettings, model: ModelShape, device_bytes: int | None
) -> MemoryEstimate:
    """Return what a replica takes of devices of this size. On a CPU, the size is None."""
    ranks = settings.tensor_parallel
    weights, notes = weight_bytes(settings, model)
    slot, context = slot_bytes(settings, model), context_bytes(settings, model)
    offloaded = min(weights, int(settings.number("cpu_offload_gb", 0) * 2**30))
    weights -= offloaded
    whole_adapter = slot_bytes(settings, model, Sharding(model, ranks=1))
    host = ranks * (PINNED_ADAPTERS * whole_adapter + offloaded)
    if device_bytes is None:
        working = 0
        slots = settings.slots or _default_slots(settings, arguments.CPU_KV_CACHE_BYTES, slot)
        kv_cache = settings.kv_cache_bytes or arguments.CPU_KV_CACHE_BYTES // ranks
        host += ranks * (weights + slots * slot + kv_cache)
    else:
        working = _working_bytes(settings, model) + _unused_bytes(settings, device_bytes)
        free = device_bytes - weights - working
        for_slots = min(SLOT_MEMORY_FRACTION * free, free - (settings.kv_cache_bytes or context))
        slots = settings.slots or _default_slots(settings, for_slots, slot)
        kv_cache = settings.kv_cache_bytes or max(0, free - slots * slot)
    return MemoryEstimate(
        weights=weights,
        adapters=slots * slot,
        working=working,
        kv_cache=kv_cache,
        context=context,
        slots=slots,
        host=host,
        checkpoint=_checkpoint_bytes(model),
        notes=notes,
    )


def weight_bytes(settings: EngineSettings, model: ModelShape) -> tuple[int, tuple[str, ...]]:
    """Return the size of one rank's weights, and a note if that is only an upper bound."""
    known = weight_format(model.quantization, settings.options)
    if not known and model.quantization and (files := stored_bytes(settings.model)):
        return files // settings.tensor_parallel, ()
    notes = () if known else ("Its quantization is not known here, so weights count in full.",)
    sharding, plain_bits = _sharding(settings, model), 8 * itemsize(settings)
    return _bytes_in(known or WeightFormat(), plain_bits, sharding), notes


def slot_bytes(
    settings: EngineSettings, model: ModelShape, sharding: Sharding | None = None
) -> int:
    """Return the size of one slot on one rank."""
    sharding = sharding or _sharding(settings, model)
    rank = arguments.slot_rank(settings)
    expert_rank = settings.number("max_expert_lora_rank", rank)
    values = sum(
        sharding.slot_values(path, module, int(expert_rank) if module.is_stack else rank)
        for path, module in model.modules.items()
        if has_slots(path, module, settings)
    )
    return values * itemsize(settings)


def context_bytes(settings: EngineSettings, model: ModelShape) -> int:
    """Return the KV cache that one rank needs for a request of the pool's whole context."""
    in_flight = STEPS_IN_FLIGHT * settings.number("max_num_batched_tokens", STEP_TOKENS)
    keeps_all = settings.device == "hpu" or settings.options.get("disable_hybrid_kv_cache_manager")
    values = 0.0
    for layer in model.attention_layers.values():
        reach = inf if keeps_all or not layer.window else layer.window + in_flight
        values += min(settings.context_length, reach) * layer.values(settings.tensor_parallel)
    bits = kv_cache_bits(model.quantization, settings.options) or 8 * itemsize(settings)
    return int(values * bits / 8)


def _default_slots(settings: EngineSettings, room: float, slot: int) -> int:
    if settings.device == "hpu":
        slots = max(1, GAUDI_TOTAL_RANK // arguments.slot_rank(settings))
    else:
        slots = max(MIN_SLOTS, int(room / max(slot, 1)))
    return min(slots, MAX_SLOTS, settings.max_requests)


def _checkpoint_bytes(model: ModelShape) -> int:
    """Return about how large the files of the decoder's weights are."""
    stored = weight_format(model.quantization, {}) or WeightFormat()
    return _bytes_in(stored, 8 * model.stored_itemsize, Sharding(model, ranks=1))


def _bytes_in(weights: WeightFormat, plain_bits: int, sharding: Sharding) -> int:
    bits = sum(
        sharding.weight_values(path, module) * (weights.bits(path, module) or plain_bits)
        for path, module in sharding.model.weights.items()
    )
    return int(bits / 8)


def _working_bytes(settings: EngineSettings, model: ModelShape) -> int:
    """Return an allowance for a full step: a few copies of its activations, and of its logits."""
    tokens = settings.number("max_num_batched_tokens", STEP_TOKENS)
    activations = tokens * 16 * model.config.hidden_size * itemsize(settings)
    rows = max(settings.max_requests, PROMPT_LOGIT_ROWS)
    logits = 2 * rows * model.config.vocab_size * torch.float32.itemsize
    return int(RUNTIME_BYTES + activations + logits)


def _unused_bytes(settings: EngineSettings, device_bytes: int) -> int:
    if settings.kv_cache_bytes:  # vLLM then ignores the utilization
        return 0
    utilization = settings.number("gpu_memory_utilization", UTILIZATION[settings.device])
    if not 0 < utilization <= 1:
        raise ConfigurationError("The option gpu_memory_utilization must be from 0 to 1.")
    return int(device_bytes * (1 - utilization))


def _sharding(settings: EngineSettings, model: ModelShape) -> Sharding:
    return Sharding(
        model,
        settings.tensor_parallel,
        fully_sharded_loras=bool(settings.options.get("fully_sharded_loras")),
        enable_expert_parallel=bool(settings.options.get("enable_expert_parallel")),
    )

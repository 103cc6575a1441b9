"""The settings and models that the built-in engine refuses by name.

These rules cover what `model_check` cannot see in a short run. The registry imports this, so it
must not import torch.
"""

from math import inf
from typing import Any, NamedTuple

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.models.families import get_family
from lorafleet_deployments.protocol import EngineSettings

DTYPES = {"cpu": ("float32",), "cuda": ("bfloat16", "float16")}
# The default, on the devices that speculate. A GPU's step starts before the last token is known.
SPECULATIVE_TOKENS = {"cpu": 16}
# Other types depend on the longest sequence in a batch, so one request would change another.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
UNSUPPORTED_FIELDS = {
    "add_cross_attention": "cross-attention",
    "is_encoder_decoder": "encoder-decoder models",
}
LAYER_TYPES = (
    "full_attention",
    "sliding_attention",
    "linear_attention",
    "conv",
    "hybrid",
    "mlp",
    "moe",
)
DEFAULT_HOST_BYTES = 2**30  # of the KV cache, on a CPU
SPARE_FRACTION = 0.1  # of a GPU, for activations, graphs and fragmentation
CANONICAL_RATIO = 2  # a canonical file is float32, and a GPU holds adapters in 16 bits


class DeviceMemory(NamedTuple):
    """How the bytes that the weights leave on a GPU are divided."""

    adapter_bytes: int
    kv_cache_bytes: int


def check_settings(settings: EngineSettings) -> None:
    """Reject a device, dtype or option that the engine does not support."""
    if (dtypes := DTYPES.get(settings.device)) is None:
        raise unsupported(f"the device {settings.device!r}", f"Use {' or '.join(DTYPES)}.")
    if settings.dtype not in dtypes:
        what = f"the dtype {settings.dtype!r} on {settings.device}"
        raise unsupported(what, f"Use {' or '.join(dtypes)}.")
    if settings.tensor_parallel > 1:
        raise unsupported("tensor parallelism", "Use the engine vllm.")
    if settings.speculative_tokens and settings.device not in SPECULATIVE_TOKENS:
        raise unsupported(f"speculation on {settings.device}", "Remove speculative_tokens.")
    if settings.options:
        raise unsupported(f"the options {sorted(settings.options)}", "It takes none.")


def check_architecture(config: Any, context_length: int) -> None:
    """Reject a transformers configuration that the engine cannot run exactly."""
    try:
        text = config.get_text_config()  # the same, unless the checkpoint is multimodal
    except ValueError:
        raise unsupported("a model with several text decoders") from None
    _check_quantization(getattr(config, "quantization_config", None) or {})
    for field, feature in UNSUPPORTED_FIELDS.items():
        if getattr(config, field, None) or getattr(text, field, None):
            raise unsupported(f"{feature} ({field})")
    # "vision" is between an image's tokens only.
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) not in (
        None,
        False,
        "vision",
    )
    if is_bidirectional or not getattr(text, "is_causal", True):
        raise unsupported("bidirectional attention")
    for layer_type in getattr(text, "layer_types", None) or ():
        if layer_type not in LAYER_TYPES:
            raise unsupported(f"layers of the type {layer_type!r}")
    rope = getattr(text, "rope_parameters", None) or {}
    for each in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        _check_positions(text, each, context_length)


def check_precision(config: Any, dtype: str) -> None:
    """Reject a dtype that the model overflows."""
    if dtype == "float16" and get_family(config.model_type).overflows_float16:
        raise unsupported(f"{config.model_type!r} in float16, which it overflows", "Use bfloat16.")


def divide_memory(
    settings: EngineSettings, device: tuple[int, int] | None, context_bytes: int
) -> DeviceMemory:
    """Size the KV cache and the loaded adapters, given any GPU's total and used bytes."""
    check_kv_cache_size(settings, context_bytes)
    if device:
        return divide_device_memory(settings, *device, context_bytes)
    return divide_host_memory(settings, context_bytes)


def divide_host_memory(settings: EngineSettings, context_bytes: int) -> DeviceMemory:
    """Size the KV cache and the loaded adapters on a CPU."""
    size = settings.kv_cache_bytes or max(context_bytes, DEFAULT_HOST_BYTES)
    return DeviceMemory(settings.adapter_bytes, size)


def check_kv_cache_size(settings: EngineSettings, context_bytes: int) -> None:
    """Reject a cache that is too small for one context."""
    if (size := settings.kv_cache_bytes) is not None and size < context_bytes:
        raise ConfigurationError(
            f"kv_cache is {size:,} bytes, but one context of {settings.context_length} tokens "
            f"takes {context_bytes:,}. Raise it, or lower context_length."
        )


def divide_device_memory(
    settings: EngineSettings, total_bytes: int, used_bytes: int, context_bytes: int
) -> DeviceMemory:
    """Divide a GPU's memory, given what the weights use and what one context's KV cache takes.

    Adapters get room for all of the host tier, but no more than half unless `kv_cache` is set.
    """
    free = int(total_bytes * (1 - SPARE_FRACTION)) - used_bytes
    least_kv_cache = settings.kv_cache_bytes or max(context_bytes, free // 2)
    if least_kv_cache >= free:
        raise ConfigurationError(
            f"The KV cache needs {least_kv_cache:,} bytes, and the device has {max(free, 0):,} "
            "beside the weights, for that and the adapters. Lower context_length or kv_cache, or "
            "use the engine vllm on several devices."
        )
    adapter_bytes = min(settings.adapter_bytes // CANONICAL_RATIO, free - least_kv_cache)
    return DeviceMemory(adapter_bytes, settings.kv_cache_bytes or free - adapter_bytes)


def _check_quantization(stated: dict[str, Any]) -> None:
    from lorafleet_deployments.models.checkpoint import READABLE_METHODS, method_of  # and NumPy

    method = method_of(stated)
    if method == "bitsandbytes" and not stated.get("load_in_4bit"):
        method = "bitsandbytes' LLM.int8"
    if stated and method not in READABLE_METHODS:
        raise unsupported(
            f"quantized checkpoints of the method {method or 'in its quantization_config'}",
            "It serves bitsandbytes' 4-bit checkpoints, GGUF files and gpt-oss's MXFP4. Use one of "
            "those, the unquantized model, or the engine vllm.",
        )


def _check_positions(config: Any, rope: dict[str, Any], context_length: int) -> None:
    if not rope:
        what, longest = "learned positions", getattr(config, "max_position_embeddings", inf)
    elif rope["rope_type"] == "longrope":  # it switches to other frequencies at this length
        what, longest = "'longrope' rope scaling", rope["original_max_position_embeddings"]
    elif rope["rope_type"] in ROPE_TYPES:
        return
    else:
        raise unsupported(f"{rope['rope_type']!r} rope scaling")
    if context_length > longest:
        raise unsupported(
            f"{what} past {longest} tokens", f"Set the context length to {longest} or less."
        )


def unsupported(
    what: str, remedy: str = "Use another engine for this model."
) -> ConfigurationError:
    return ConfigurationError(f"The built-in engine does not support {what}. {remedy}")


def summarize_error(error: Exception | None) -> str:
    """Return an error's type and first line, to quote in a refusal."""
    return f"{type(error).__name__}: {error}".partition("\n")[0]

"""Sizes the KV cache, and makes it."""

from typing import Any

import torch

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.kernels.interface import PAGE_SIZE
from lorafleet_deployments.engines.builtin.layers.layer import Context
from lorafleet_deployments.engines.contract import EngineSettings

DEFAULT_HOST_BYTES = 2**30


def check_cache_size(config: Any, settings: EngineSettings) -> None:
    """What can be told before the weights load."""
    size, needed = settings.kv_cache_bytes, _context_bytes(config, settings)
    if size is not None and size < needed:
        raise ConfigurationError(
            f"kv_cache is {size:,} bytes, but one context of {settings.context_length} tokens "
            f"takes {needed:,}. Raise it, or lower context_length."
        )


def make_caches(config: Any, settings: EngineSettings, context: Context) -> int:
    """Returns their number of pages. The weights must be on the device."""
    room = context.kernels.room_for_caches(settings.adapter_bytes)
    size = settings.kv_cache_bytes
    if size is None:
        size = max(_context_bytes(config, settings), DEFAULT_HOST_BYTES if room is None else room)
    if room is not None and size > room:
        raise ConfigurationError(
            f"The KV cache needs {size:,} bytes, and the device has {room:,} beside the weights "
            "and the adapters. Lower context_length, kv_cache or host_cache."
        )
    num_pages = size // _page_bytes(config, settings)
    for _ in range(config.num_hidden_layers):
        context.caches.append(context.kernels.new_cache(num_pages, *_heads(config)))
    return num_pages


def _context_bytes(config: Any, settings: EngineSettings) -> int:
    return -(-settings.context_length // PAGE_SIZE) * _page_bytes(config, settings)


def _page_bytes(config: Any, settings: EngineSettings) -> int:
    num_heads, head_size = _heads(config)
    num_values = 2 * config.num_hidden_layers * PAGE_SIZE * num_heads * head_size
    return int(num_values * getattr(torch, settings.dtype).itemsize)


def _heads(config: Any) -> tuple[int, int]:
    """The number and size of a layer's heads of keys."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return getattr(config, "num_key_value_heads", config.num_attention_heads), size

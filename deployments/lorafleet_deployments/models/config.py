"""Reads a base model's configuration, with its quantization wherever the checkpoint states it."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.models.checkpoint import method_of
from lorafleet_deployments.models.files import QUANTIZATION_CONFIG


def read_config(folder: Path) -> Any:
    """Returns transformers' configuration, whose `quantization_config` is what vLLM would find."""
    try:
        config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        quantization = _stated_quantization(config) or _modelopt_quantization(folder)
    except (OSError, ValueError, StrictDataclassError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigurationError(f"Cannot read the configuration in {folder}: {cause}") from error
    if quantization:
        config.quantization_config = quantization
    return config


def quantization_method(config: Any) -> str | None:
    """Returns the name of a checkpoint's quantization, or None if it has none."""
    return method_of(getattr(config, "quantization_config", None) or {})


def without_quantization(config: Any) -> Any:
    """Returns the configuration of the same model with its weights dequantized."""
    plain = deepcopy(config)
    for part in (plain, plain.get_text_config()):
        vars(part).pop("quantization_config", None)
    return plain


def layer_configs(config: Any) -> list[Any]:
    """Returns a decoder's configuration for each layer. Gemma 4's layers differ in their heads."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * int(config.num_hidden_layers)


def num_kv_heads(config: Any) -> int:
    """Returns the fewest key-value heads that any of a decoder's layers has."""
    return min(
        int(getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads)
        for layer in layer_configs(config)
    )


def _stated_quantization(config: Any) -> Any:
    places = (
        getattr(part, key, None)
        for part in (config, config.get_text_config())
        for key in ("quantization_config", "compression_config")
    )
    return next(filter(None, places), None)


def _modelopt_quantization(folder: Path) -> Any:
    if not (file := folder / QUANTIZATION_CONFIG).is_file():
        return None
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"its {QUANTIZATION_CONFIG} is no JSON object: {error}") from error

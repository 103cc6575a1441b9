"""Describes a base model as transformers sees it, without loading its weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from lorafleet.errors import ConfigurationError
from lorafleet_store.base_text import Warn, describe_text
from lorafleet_store.records import Base, Module, TokenizerChoice


def describe(
    base_id: str,
    folder: Path,
    commit: str | None,
    fingerprint: str,
    tokenizer_from: TokenizerChoice = "transformers",
    warn: Warn = lambda _: None,
) -> tuple[Base, bytes]:
    """The base's record, and the tokenizer.json that `Base.text.tokenizer` is the digest of."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = _without_weights(config)
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        text_config = config.get_text_config()
        context_length = text_config.max_position_embeddings
        num_heads = text_config.num_attention_heads
        text, tokenizer_json = describe_text(folder, tokenizer, text_config, tokenizer_from, warn)
    except (ValueError, OSError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigurationError(
            f"The base model {base_id} cannot be served. Choose a causal language model that "
            f"transformers loads without custom code. The cause: {cause}"
        ) from error

    base = Base(
        id=base_id,
        commit=commit,
        fingerprint=fingerprint,
        architecture=type(model).__name__,
        context_length=context_length,
        vocab_size=text_config.vocab_size,
        num_tokens=min(len(tokenizer), text_config.vocab_size),
        num_heads=num_heads,
        num_kv_heads=getattr(text_config, "num_key_value_heads", None) or num_heads,
        model_type=text_config.model_type,
        is_tied=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
        quantization=(getattr(config, "quantization_config", None) or {}).get("quant_method"),
        modules=dict(_modules(model)),
        text=text,
        tokenizer_from=tokenizer_from,
    )
    return base, tokenizer_json


def linear_modules(folder: Path) -> dict[str, Module]:
    """The decoder's linear layers as a trainer sees them, not as an engine fuses them."""
    model = _without_weights(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    return {path: module for path, module in _modules(model) if module.kind == "linear"}


def _without_weights(config: Any) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def _modules(model: Any) -> Iterator[tuple[str, Module]]:
    decoder = set(model.get_decoder().modules())  # leaves out vision and audio towers
    for path, module in model.named_modules():
        if module is model.get_output_embeddings():
            yield path, _module("head", module)
        elif module is model.get_input_embeddings():
            yield path, _module("embedding", module)
        elif module in decoder:
            yield from _decoder_parts(path, module)


def _decoder_parts(path: str, module: Any) -> Iterator[tuple[str, Module]]:
    if path.endswith(".experts"):
        is_transposed = getattr(module, "is_transposed", False)
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 3:
                shape = (parameter.mT if is_transposed else parameter).shape
                stack = Module(kind="experts", shape=shape, is_transposed=is_transposed)
                yield f"{path}.{name}", stack
    elif isinstance(module, torch.nn.Linear | Conv1D):
        yield path, _module("linear", module)
    elif isinstance(getattr(module, "weight", None), torch.Tensor):
        name = type(module).__name__
        kind = "norm" if "Norm" in name else "experts" if name.endswith("Router") else "other"
        yield path, _module(kind, module)


def _module(kind: Any, module: Any) -> Module:
    is_transposed = isinstance(module, Conv1D)
    return Module(
        kind=kind,
        shape=(module.weight.T if is_transposed else module.weight).shape,
        has_bias=isinstance(getattr(module, "bias", None), torch.Tensor),
        is_transposed=is_transposed,
    )

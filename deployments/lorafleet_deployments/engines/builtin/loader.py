"""Reads a base model's weights with transformers."""

from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.quantized_tensor import QuantizedTensor
from lorafleet_deployments.engines.builtin.skeleton import build_without_weights
from lorafleet_deployments.models.checkpoint import stored_tensors
from lorafleet_deployments.models.config import (
    quantization_method,
    read_config,
    without_quantization,
)
from lorafleet_deployments.models.describe import modules_of
from lorafleet_deployments.models.module_names import ModuleNames
from lorafleet_deployments.models.quantized import QuantizedWeight
from lorafleet_deployments.models.stored import (
    PlainTensor,
    StoredTensor,
    is_out_by_in,
    read_floats,
)

DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def read_model(folder: Path, pool_dtype: str = "float32") -> Any:
    """Load a base model with transformers, which may invent no weight, nor round past the pool.

    A quantized weight is a `QuantizedTensor`, which is read only when a layer packs it.
    """
    stated = read_config(folder)
    config = without_quantization(stated)
    skeleton = build_without_weights(config)
    try:
        stored = stored_tensors(folder)
        is_quantized = any(isinstance(tensor, QuantizedWeight) for tensor in stored.values())
        if is_quantized and not quantization_method(stated):  # or no reply would name it
            raise ValueError("they are quantized, and config.json states no quantization_config")
        dtype = _loading_dtype(stored.values(), pool_dtype)
        loaded: Any = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=_state_dict(stored, skeleton, dtype),
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # its own error names no tensor
        )
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        raise ConfigurationError(f"Cannot read the weights in {folder}: {error}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ConfigurationError(f"The checkpoint in {folder} lacks {', '.join(missing[:5])}.")
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, expected = mismatched[0]
        raise ConfigurationError(
            f"In the checkpoint in {folder}, {name} has the shape {list(found)}, where its "
            f"configuration gives {list(expected)}."
        )
    if model.dtype != torch.float32:
        _recompute_buffers(model, config)
    for name, tensor in stored.items():
        if isinstance(tensor, PlainTensor) and tensor.stays_wide:
            values = torch.from_numpy(read_floats(tensor))
            model.get_parameter(name).data = values.to(getattr(torch, pool_dtype))
    return model.eval().requires_grad_(False)


def _state_dict(
    stored: dict[str, StoredTensor], skeleton: Any, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the tensors as an unquantized checkpoint has them, for transformers to convert."""
    modules, model_type = dict(modules_of(skeleton)), skeleton.config.get_text_config().model_type
    names = ModuleNames(SimpleNamespace(modules=modules, model_type=model_type))
    open_file = cache(partial(safe_open, framework="pt"))

    def load(name: str, tensor: StoredTensor) -> Tensor:
        if isinstance(tensor, QuantizedWeight):
            values: Tensor = QuantizedTensor(tensor, dtype)
        elif tensor.file:
            values = open_file(tensor.file).get_tensor(name)  # which maps it, and copies nothing
        elif tensor.read_bytes:
            data = torch.from_numpy(tensor.read_bytes())
            values = data.view(DTYPES[tensor.dtype]).view(tensor.shape)
        else:
            values = torch.from_numpy(read_floats(tensor)).to(dtype)
        path = names.find(name.removesuffix(".weight"))
        is_transposed = path and modules[path].is_transposed and is_out_by_in(tensor)
        return values.mT if is_transposed else values

    return {name: load(name, tensor) for name, tensor in stored.items()}


def _recompute_buffers(model: Any, config: Any) -> None:
    """Compute in float32 the constants that are in no checkpoint, such as multipliers."""
    decoder, wide = model.get_decoder(), build_without_weights(config).get_decoder()
    names = dict(wide.named_buffers(remove_duplicate=False)).keys() - wide.state_dict().keys()
    for path, _, name in (each.rpartition(".") for each in names):
        module = wide.get_submodule(path)
        buffer = decoder.get_submodule(path).get_buffer(name).to(module.get_buffer(name).dtype)
        for owner in (module, decoder.get_submodule(path)):
            setattr(owner, name, buffer)
    wide.initialize_weights()  # which fills the buffers that the two now share


def _loading_dtype(tensors: Iterable[StoredTensor], pool_dtype: str) -> torch.dtype:
    """Return a dtype that holds every stored tensor. The configuration may name a narrower one."""
    plain = (tensor for tensor in tensors if isinstance(tensor, PlainTensor))
    dtypes = {tensor.dtype for tensor in plain if not tensor.stays_wide}
    if pool_dtype == "bfloat16" and "BF16" in dtypes:
        dtypes.discard("F32")  # or Qwen3.5's few such vectors would double the host's memory
    if dtypes == {"F16"}:
        return torch.float16
    return torch.bfloat16 if dtypes == {"BF16"} else torch.float32

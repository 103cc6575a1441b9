"""Reads a base model's weights with transformers."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin.skeleton import build_without_weights
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.models.describe import auto_class
from lorafleet_deployments.models.files import weight_files


def read_model(folder: Path, pool_dtype: str = "float32") -> Any:
    """Load a base model with transformers, which may invent no weight, nor round past the pool."""
    config = read_config(folder)
    try:
        loaded: Any = auto_class(config).from_pretrained(
            folder,
            dtype=_loading_dtype(folder, pool_dtype),
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise ConfigurationError(f"Cannot read the weights in {folder}: {error}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ConfigurationError(f"The checkpoint in {folder} lacks {', '.join(missing[:5])}.")
    if model.dtype != torch.float32:
        _recompute_buffers(model, config)
    return model.eval().requires_grad_(False)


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


def _loading_dtype(folder: Path, pool_dtype: str) -> torch.dtype:
    """Return a dtype that holds every stored tensor. The configuration may name a narrower one."""
    dtypes = set()
    for shard in weight_files(folder):
        with safe_open(folder / shard, framework="pt") as file:
            dtypes |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    if pool_dtype == "bfloat16" and "BF16" in dtypes:
        dtypes.discard("F32")  # or Qwen3.5's few such vectors would double the host's memory
    if dtypes == {"F16"}:
        return torch.float16
    return torch.bfloat16 if dtypes == {"BF16"} else torch.float32

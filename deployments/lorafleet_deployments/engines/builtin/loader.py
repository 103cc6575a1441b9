"""Reads a base model's weights with transformers."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.models.describe import auto_class
from lorafleet_deployments.models.files import weight_files


def read_model(folder: Path) -> Any:
    """Load a base model with transformers, which may neither round a weight nor invent one."""
    try:
        loaded: Any = auto_class(read_config(folder)).from_pretrained(
            folder,
            dtype=_lossless_dtype(folder),
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise ConfigurationError(f"Cannot read the weights in {folder}: {error}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ConfigurationError(f"The checkpoint in {folder} lacks {', '.join(missing[:5])}.")
    return model.eval().requires_grad_(False)


def _lossless_dtype(folder: Path) -> torch.dtype:
    """Return a dtype that holds every stored tensor. The configuration may name a narrower one."""
    dtypes = set()
    for shard in weight_files(folder):
        with safe_open(folder / shard, framework="pt") as file:
            dtypes |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    if dtypes == {"F16"}:
        return torch.float16
    return torch.bfloat16 if dtypes == {"BF16"} else torch.float32

"""Reading a base model's folder with transformers, without rounding or inventing a weight."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from lorafleet.errors import ConfigurationError
from lorafleet_store.base_files import weight_files


def read_config(folder: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ConfigurationError(f"Cannot read the configuration in {folder}: {error}") from error


def read_model(folder: Path, attention: str) -> Any:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=_lossless_dtype(folder),
            attn_implementation=attention,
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
    """Ask the tensors, since a configuration may name a narrower type than they have."""
    dtypes = set()
    for shard in weight_files(folder):
        with safe_open(folder / shard, framework="pt") as file:
            dtypes |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    if dtypes == {"F16"}:
        return torch.float16
    return torch.bfloat16 if dtypes == {"BF16"} else torch.float32

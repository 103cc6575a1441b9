"""How many bits vLLM keeps for a weight, and for a value in the KV cache."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from lorafleet_store.records import Module

SCALE_BITS = 16
# Four-bit floats share an eight-bit scale among 16 (NVIDIA's) or 32 (microscaling) weights.
NVFP4, MXFP4, MXFP8 = 4 + 8 / 16, 4 + 8 / 32, 8 + 8 / 32


@dataclass(frozen=True)
class WeightFormat:
    """The bits for each weight, its share of the scales included. None: it is not quantized."""

    linear: float | None = None
    experts: float | None = None
    skipped: tuple[str, ...] = ()  # parts of modules' paths, globs, or patterns after "re:"

    def bits(self, path: str, module: Module) -> float | None:
        bits = self.experts if module.is_stack else self.linear if module.kind == "linear" else None
        return None if bits is None or any(_matches(path, each) for each in self.skipped) else bits


# By the option `quantization`, for a checkpoint that is not quantized itself.
ON_LOADING = {
    "fp8": WeightFormat(8, 8),
    "fp8_per_tensor": WeightFormat(8, 8),
    "fp8_per_block": WeightFormat(8, 8),
    "fp8_per_channel": WeightFormat(8, 8),
    "mxfp8": WeightFormat(MXFP8, MXFP8),
    "mxfp4": WeightFormat(MXFP4, MXFP4),
    "mxfp4_hadamard32": WeightFormat(linear=MXFP4),
    "nvfp4_weight_only": WeightFormat(linear=NVFP4),
    "nvfp4_per_token": WeightFormat(experts=NVFP4),
    "experts_int8": WeightFormat(experts=8),
    "int8_per_channel_weight_only": WeightFormat(experts=8),
}
# By the start of ModelOpt's `quant_algo`.
MODELOPT = {"FP8": 8, "INT8": 8, "MXFP8": MXFP8, "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
SKIP_LISTS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")


def weight_format(checkpoint: Mapping[str, Any], options: Mapping[str, Any]) -> WeightFormat | None:
    """Return the format of a pool's weights, or None if it is not one that is known here.

    `checkpoint` is the model's `quantization_config`, and `options` are the pool's.
    """
    if checkpoint:
        return _stored_format(_flatten(checkpoint))
    if options.get("quantization_config"):  # it may give each layer a format of its own
        return None
    method = options.get("quantization")
    return ON_LOADING.get(str(method)) if method else WeightFormat()


def kv_cache_bits(checkpoint: Mapping[str, Any], options: Mapping[str, Any]) -> float | None:
    """Return the bits for each value in the KV cache, or None if it has the pool's dtype."""
    dtype = str(options.get("kv_cache_dtype", "auto"))
    if dtype == "auto":
        stated = _flatten(checkpoint)
        scheme = stated.get("kv_cache_scheme") or stated.get("kv_cache_quant_algo") or ""
        dtype = f"fp{scheme.get('num_bits')}" if isinstance(scheme, dict) else scheme.lower()
    return 8 if dtype.startswith(("fp8", "int8")) else NVFP4 if "fp4" in dtype else None


def _flatten(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """ModelOpt's own file has its settings one level down."""
    return {**checkpoint, **checkpoint.get("quantization", {})}


def _stored_format(stated: dict[str, Any]) -> WeightFormat | None:
    skipped = tuple(pattern for name in SKIP_LISTS for pattern in stated.get(name) or ())
    if stated.get("quant_method") == "mxfp4":
        return WeightFormat(experts=MXFP4, skipped=skipped)
    bits = _stored_bits(stated)
    return None if bits is None else WeightFormat(bits, bits, skipped)


def _stored_bits(stated: dict[str, Any]) -> float | None:
    match stated:
        case {"quant_algo": str(name)}:
            return next((bits for start, bits in MODELOPT.items() if name.startswith(start)), None)
        case {"quant_method": "fp8" | "fbgemm_fp8"}:
            return 8
        case {"quant_method": "awq" | "gptq" | "auto-round", "bits": int(bits)}:
            return _with_scales(bits, stated.get("group_size"), SCALE_BITS + bits)  # and zeros
        case {"quant_method": "compressed-tensors", "config_groups": dict(groups)}:
            schemes = (group["weights"] for group in groups.values() if group.get("weights"))
            found = set(map(_compressed_bits, schemes))
            return found.pop() if len(found) == 1 else None
    return None


def _compressed_bits(scheme: dict[str, Any]) -> float:
    bits = scheme["num_bits"]
    scale_bits = 8 if scheme.get("type") == "float" else SCALE_BITS
    zero_bits = 0 if scheme.get("symmetric", True) else bits
    return _with_scales(bits, scheme.get("group_size"), scale_bits + zero_bits)


def _with_scales(bits: int, group_size: int | None, bits_for_a_group: int) -> float:
    """A scale for a whole row or block is too little to count."""
    return bits + (bits_for_a_group / group_size if group_size and group_size > 0 else 0)


def _matches(path: str, pattern: str) -> bool:
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), path))
    # Whole parts only, so that a router's "mlp.gate" leaves "mlp.gate_proj" quantized.
    return fnmatchcase(f".{path}.", f"*.{pattern.strip('.')}.*")

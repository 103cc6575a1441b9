"""Quantized checkpoints, each beside the plain one that its own library dequantizes it to."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, BitsAndBytesConfig, Mxfp4Config
from transformers.pytorch_utils import Conv1D

from lorafleet_deployments.models.describe import auto_class
from tests.models import load_base
from tests.recent_families import make_recent_base

QLORA = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class QuantizedBase:
    folder: Path
    dequantized: Path  # in float32


def load_in_4_bits(base, dtype=torch.bfloat16, **settings):
    """As a QLoRA script does."""
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    loader = auto_class(AutoConfig.from_pretrained(base))
    return loader.from_pretrained(base, dtype=dtype, quantization_config=config, device_map="cpu")


def dequantize(packed, state):
    """Without the last step, which rounds to the type that the weight had before."""
    state.dtype = torch.float32
    return dequantize_4bit(packed, state)


@torch.no_grad()
def make_bitsandbytes_base(base, folder, max_shard_size="1GB", dtype=torch.bfloat16, **settings):
    """Has transformers quantize a base and save it."""
    made = _with_the_tokenizer_of(base, folder)
    model, plain = load_in_4_bits(base, dtype, **settings), load_base(base)
    model.save_pretrained(made.folder, max_shard_size=max_shard_size)
    for path, layer in model.named_modules():
        if isinstance(layer, Linear4bit):
            weight = dequantize(layer.weight.data, layer.weight.quant_state)
            twin = plain.get_submodule(path)
            twin.weight.copy_(weight.T if isinstance(twin, Conv1D) else weight)
    plain.save_pretrained(made.dequantized)
    return made


def quantize_tensors(base, folder, pattern, **options):
    """Quantizes what transformers no longer does, such as each expert, or in other blocks."""
    made = _with_the_tokenizer_of(base, folder)
    packed, plain = load_file(base / WEIGHTS), load_file(base / WEIGHTS)
    for name in filter(re.compile(pattern).search, plain):
        packed[name], state = quantize_4bit(plain[name], **options)
        packed |= {f"{name}.{key}": each for key, each in state.as_dict(packed=True).items()}
        plain[name] = dequantize(packed[name], state)
    _save(packed, base, made.folder, BitsAndBytesConfig(load_in_4bit=True).to_dict())
    _save(plain, base, made.dequantized)
    return made


def make_mxfp4_base(folder, **overrides):
    """A gpt-oss with random blocks for experts, in the published layout."""
    shape = {"hidden_size": 64, "intermediate_size": 96} | overrides
    base = make_recent_base(folder / "plain", "gpt_oss", **shape)
    made, tensors = _with_the_tokenizer_of(base, folder), load_file(base / WEIGHTS)
    for name in filter(re.compile(r"experts\.\w+_proj$").search, list(tensors)):
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, blocks, dtype=torch.uint8)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    _save(tensors, base, made.folder, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    model = auto_class(AutoConfig.from_pretrained(base)).from_pretrained(
        made.folder, quantization_config=Mxfp4Config(dequantize=True)
    )
    _save(model.state_dict(), base, made.dequantized)
    return made


def _with_the_tokenizer_of(base, folder):
    made = QuantizedBase(folder / "quantized", folder / "dequantized")
    for each in (made.folder, made.dequantized):
        shutil.copytree(base, each, ignore=shutil.ignore_patterns(WEIGHTS))
    return made


def _save(tensors, base, folder, quantization=None):
    save_file({k: t.contiguous() for k, t in tensors.items()}, folder / WEIGHTS, {"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    stated = {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config | stated))

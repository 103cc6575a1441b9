"""Writes a base model of a given shape with random bfloat16 weights, a shard at a time."""

import json
import math
from collections.abc import Mapping
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lorafleet_deployments.models.files import WEIGHTS_INDEX

SHARD_BYTES = 2**29  # a larger tensor has a shard to itself
SPECIAL_TOKENS = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}


def write(shape: Mapping[str, Any], folder: Path) -> None:
    config = AutoConfig.for_model(**shape, pad_token_id=0, eos_token_id=1, bos_token_id=2)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    _tokenizer(config.vocab_size).save_pretrained(folder)
    _write_weights(model, folder)


def _write_weights(model: Any, folder: Path) -> None:
    # Norms, gates and rates of decay start as the family starts them. Matrices stay on `meta`.
    for module in model.modules():
        if all(parameter.ndim <= 1 for parameter in module.parameters(recurse=False)):
            module.to_empty(device="cpu", recurse=False)
    torch.manual_seed(0)
    model.initialize_weights()
    bound = model.config.initializer_range * math.sqrt(3)  # the same spread, and quicker to draw

    def filled(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return torch.empty_like(tensor, device="cpu").uniform_(-bound, bound)
        return tensor

    tensors = {n: t for n, t in model.state_dict().items() if n not in model.all_tied_weights_keys}
    shards = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in shards.filename_to_tensors.items():
        save_file({name: filled(tensors[name]) for name in names}, folder / file, {"format": "pt"})
    index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index))


def _tokenizer(size: int) -> Any:
    """Return one whose tokens are runs of letters, so that each can be streamed as it comes."""
    runs = chain.from_iterable(product(ascii_lowercase, repeat=n) for n in range(1, 5))
    words = list(map("".join, islice(runs, size - len(SPECIAL_TOKENS))))
    vocabulary = {token: n for n, token in enumerate([*SPECIAL_TOKENS.values(), *words])}
    merges = [(word[:-1], word[-1]) for word in words if len(word) > 1]
    # For Gemma, llama.cpp's converter asks for a byte fallback and a sequence of decoders.
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL_TOKENS)

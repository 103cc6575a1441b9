"""Runs one of llama.cpp's converters, adjusted for the benchmark's bases.

Its arguments are the converter's script, and then a JSON list of arguments for each run of it.
"""

import json
import runpy
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from lorafleet_deployments.models.files import weight_files

PER_LAYER_EMBEDDINGS = "embed_tokens_per_layer.weight"
ROWS_AT_ONCE = 4096


def adjust() -> None:
    base, gemma, qwen = (import_module(f"conversion.{name}") for name in ("base", "gemma", "qwen"))
    # It refuses a tokenizer that it does not know, such as SmolLM2's in transformers 5.
    # Other bases' prompts are token ids, so any splitting will do for them.
    base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
    # llama-server cannot load an adapter for projections that the converter has merged.
    qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
    qwen.Qwen3_5TextModel.no_mtp = True  # a random base has no layer for drafts
    modify_tensors = gemma.Gemma4Model.modify_tensors

    def modify_in_chunks(self: Any, tensor: Any, name: str, layer: int | None) -> Any:
        """Whole and in float32, E2B's per-layer embeddings alone would take 9 GB."""
        if not name.endswith(PER_LAYER_EMBEDDINGS):
            return modify_tensors(self, tensor, name, layer)
        starts = range(0, tensor.shape[0], ROWS_AT_ONCE)
        chunks = [partial(_per_layer_embeddings, self.dir_model, start) for start in starts]
        table = base.gguf.LazyChunkedTensor(chunks, tensor.shape, np.float32)
        return [(self.map_tensor_name(name), table)]

    gemma.Gemma4Model.modify_tensors = modify_in_chunks


def _per_layer_embeddings(model: Path, start: int) -> Any:
    for file in weight_files(model):
        with safe_open(model / file, "pt") as shard:
            for name in shard.offset_keys():
                if name.endswith(PER_LAYER_EMBEDDINGS):
                    return shard.get_slice(name)[start : start + ROWS_AT_ONCE].float().numpy()
    raise KeyError(PER_LAYER_EMBEDDINGS)


def main() -> None:
    script, *runs = sys.argv[1:]
    source = Path(script).parent
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    adjust()
    for arguments in runs:
        sys.argv[1:] = json.loads(arguments)
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()

"""How far quantizing moves a model's predictions on real text, for lorafleet and for llama.cpp.

Run it from the repository's root: .venv/bin/python -m benchmarks.divergence --help
"""

import argparse
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.speed import others
from benchmarks.speed.assets import WORK, Assets
from benchmarks.speed.report import table
from benchmarks.speed.server import num_cores
from lorafleet_cluster.config import DEFAULT_MODEL
from lorafleet_deployments.engines.builtin.engine import load_model
from lorafleet_deployments.engines.builtin.lora_batch import LoraBatch
from lorafleet_deployments.engines.builtin.model_runner import start_kernels
from lorafleet_deployments.protocol import EngineSettings, QuantizationName

LENGTH = 256  # tokens in each passage
SCORED = slice(LENGTH // 2, LENGTH - 1)  # the positions that llama-perplexity saves
PEERS = ("Q8_0", "Q4_K_M")


def python_manual() -> str:
    """Return the start of each long chapter of the language reference that Python ships."""
    return "\n\n".join(text[:1200] for _, text in sorted(topics.items()) if len(text) > 5000)


def llama_logprobs(assets: Assets, flags: argparse.Namespace, dtype: str) -> tuple[Tensor, Tensor]:
    """Return the passages' tokens, and llama.cpp's log-probabilities, which it saves in 16 bits."""
    model = others.gguf_of(assets, flags.llama_server, flags.llama_source, dtype)
    with tempfile.TemporaryDirectory(dir=assets.folder) as folder:
        text, saved = Path(folder, "text"), Path(folder, "logits")
        text.write_text(flags.text.read_text() if flags.text else python_manual())
        program = flags.llama_server.with_name("llama-perplexity")
        sizes = "--ctx-size", LENGTH, "--chunks", flags.passages, "--threads", num_cores()
        others.run_tool(
            assets, program, "-m", model, "-f", text, *sizes, "--save-all-logits", saved
        )
        _, vocab_size, count = np.fromfile(saved, np.int32, 3, offset=8).tolist()
        tokens = np.fromfile(saved, np.int32, count * LENGTH, offset=20).reshape(count, LENGTH)
        row = [("step", "f4"), ("least", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)]
        rows = np.fromfile(saved, row, offset=20 + tokens.nbytes)
    logprobs = rows["steps"][:, :vocab_size] * rows["step"][:, None] + rows["least"][:, None]
    return torch.from_numpy(tokens).long(), torch.from_numpy(logprobs)


@torch.inference_mode()
def float32_logprobs(folder: Path, tokens: Tensor) -> Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return torch.cat([model(each[None]).logits[0, SCORED].log_softmax(-1) for each in tokens])


@torch.inference_mode()
def our_logprobs(folder: Path, tokens: Tensor, name: QuantizationName) -> tuple[Tensor, float]:
    """Return the built-in engine's log-probabilities, and the seconds that it took to load."""
    settings = EngineSettings(
        folder, "cpu", "float32", None, 1, LENGTH, num_cores(), quantization=name
    )
    kernels, began = start_kernels(settings), time.monotonic()
    model = load_model(settings, kernels)
    load_s, batch, logprobs = time.monotonic() - began, LoraBatch(kernels, [None] * LENGTH), []
    for each in tokens:
        with kernels.step([model.cache_spec.first_tokens(LENGTH)]) as metadata:
            hidden = model.replayer.run(each, torch.arange(LENGTH), batch, metadata)
            logprobs.append(model.head.logits(hidden[SCORED], batch.select(SCORED)).log_softmax(-1))
    kernels.close()
    return torch.cat(logprobs), load_s


def compare(expected: Tensor, found: Tensor) -> list[str]:
    divergences = (expected.exp() * (expected - found)).sum(-1)
    agreement = (expected.argmax(-1) == found.argmax(-1)).float().mean()
    figures = divergences.mean(), divergences.median(), divergences.quantile(0.99)
    return [*(f"{figure:.4f}" for figure in figures), f"{agreement:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL)
    add("--text", type=Path, help="by default, Python's language reference")
    add("--passages", type=int, default=16, help=f"of {LENGTH} tokens, of which half are scored")
    add("--work", type=Path, default=WORK, help="where models are kept between runs")
    add("--llama-server", type=Path, required=True, help="beside llama-quantize and -perplexity")
    add("--llama-source", type=Path, required=True, help="llama.cpp's source, for its converter")
    flags = parser.parse_args()
    assets, rows, expected = Assets(flags.model, flags.work), [], None
    for ours, theirs in zip(get_args(QuantizationName), PEERS, strict=True):
        tokens, found = llama_logprobs(assets, flags, theirs)
        expected = float32_logprobs(assets.model, tokens) if expected is None else expected
        rows.append([f"llama.cpp {theirs}", *compare(expected, found), ""])
        found, load_s = our_logprobs(assets.model, tokens, ours)
        rows.append([f"lorafleet {ours}", *compare(expected, found), f"{load_s:.1f}"])
    headings = ["Mean KL", "Median", "p99", "Same top token", "Load, s"]
    print(table([f"{len(found):,} tokens", *headings], rows))


if __name__ == "__main__":
    main()

"""A transformers model with its heavy layers swapped for our kernels, and its KV cache."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels, Span, Terms
from lorafleet_deployments.engines.builtin.kv_cache import check_cache_size, make_caches
from lorafleet_deployments.engines.builtin.layers import (
    PAGED_ATTENTION,
    AdaptableLayer,
    AdapterBuilder,
    ForwardContext,
    Head,
    LoraBatch,
    PreparedAdapter,
    swap_layers,
)
from lorafleet_deployments.engines.builtin.replay import checked_player, decode
from lorafleet_deployments.engines.builtin.scheduler import Chunk
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.models.files import weight_files
from lorafleet_deployments.protocol import EngineSettings
from lorafleet_store.tensors.canonical import ModuleUpdate

logger = logging.getLogger(__name__)

RATED_ROWS = 32  # of a prompt's logits, the most that are in memory at once


class ModelRunner:
    def __init__(self, settings: EngineSettings, kernels: AnyKernels) -> None:
        config = read_config(settings.model)
        support.check_architecture(config, settings.context_length)
        support.check_precision(config, settings.dtype)
        text_config = config.get_text_config()
        check_cache_size(text_config, settings)
        model = read_model(settings.model, PAGED_ATTENTION)
        self.context = ForwardContext(kernels)
        swap_layers(model, self.context)
        self.vocab_size: int = text_config.vocab_size
        self.num_pages = make_caches(text_config, settings, self.context)
        self.sites = {
            path: site for path, site in model.named_modules() if isinstance(site, AdaptableLayer)
        }
        self._decoder = model.get_decoder()  # without any vision tower
        self._head: Head = model.get_output_embeddings()
        self._player = checked_player(self._decoder, self.context)
        if not self._player:
            logger.warning("This model's step cannot be recorded, so small batches will be slow.")

    def pack(self, updates: Iterable[tuple[str, ModuleUpdate]]) -> PreparedAdapter:
        """The updates must fit their sites. Any thread may call this."""
        parts, vocab_size = AdapterBuilder(), self.vocab_size
        for path, update in updates:
            self.sites[path].take(update, parts)
            if update.row_ids is not None:  # they rise, and added tokens follow the base's
                vocab_size = max(vocab_size, int(update.row_ids[-1]) + 1)
        terms = [parts.terms.get(number, Terms()) for number in range(self.context.num_modules)]
        packed = self.context.kernels.pack_adapter(terms)
        return PreparedAdapter(packed, parts.own, vocab_size)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> list[Tensor]:
        """Run one step. Return the logits of each chunk's last token.

        A sequence that wants its prompt rated is given those logits on the way.
        """
        token_ids: list[int] = []
        positions: list[int] = []
        adapters: list[PreparedAdapter | None] = []
        spans, last_rows = [], []
        unrated: list[tuple[int, Sequence]] = []  # by row
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.rated:
                offset = len(token_ids) - chunk.start
                unrated += ((offset + at, sequence) for at in sequence.unrated(chunk.end))
            token_ids += sequence.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            adapters += map(sequence.adapter_at, range(chunk.start, chunk.end))
            spans.append(Span(chunk.start, chunk.end - chunk.start, sequence.pages))
            last_rows.append(len(token_ids) - 1)

        with self.context.step(adapters, spans) as batch:
            hidden = self._decode(token_ids, positions)
            for first in range(0, len(unrated), RATED_ROWS):
                self._rate(unrated[first : first + RATED_ROWS], hidden, batch)
            return self._head.logits(hidden[last_rows], batch.select(last_rows))

    def _decode(self, token_ids: list[int], positions: list[int]) -> Tensor:
        if self._player:
            return self._player.run(token_ids, positions)
        return decode(self._decoder, self.context, token_ids, positions)

    def _rate(self, unrated: list[tuple[int, Sequence]], hidden: Tensor, batch: LoraBatch) -> None:
        rows = [row for row, _ in unrated]
        logits = self._head.logits(hidden[rows], batch.select(rows))
        for (_, sequence), row_logits in zip(unrated, logits, strict=True):
            sequence.rate_next(row_logits.numpy())


# Reading a base model's folder with transformers, without rounding or inventing a weight.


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


# Which kernels run on which device.


def start_kernels(settings: EngineSettings) -> AnyKernels:
    """Each is imported only when wanted, since one needs Numba and the other Triton."""
    if settings.device == "cuda":
        from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels

        return CudaKernels(getattr(torch, settings.dtype))
    from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels

    return CpuKernels(settings.threads)

"""Loads a transformers model onto our kernels, and runs its forward passes."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM

from lorafleet.errors import ConfigurationError
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.kernels.interface import (
    AnyKernels,
    LoraWeights,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.kv_cache import allocate_kv_cache, check_kv_cache_size
from lorafleet_deployments.engines.builtin.layers import (
    PAGED_ATTENTION,
    AdaptableLayer,
    AdapterBuilder,
    ForwardContext,
    LMHead,
    LoraBatch,
    PreparedAdapter,
    swap_layers,
)
from lorafleet_deployments.engines.builtin.replay import build_replayer, run_eager
from lorafleet_deployments.engines.builtin.scheduler import ScheduledChunk
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.models.config import read_config
from lorafleet_deployments.models.files import weight_files
from lorafleet_deployments.protocol import EngineRequest, EngineSettings
from lorafleet_store.tensors.module_update import ModuleUpdate

logger = logging.getLogger(__name__)

MAX_PROMPT_LOGIT_ROWS = 32  # of a prompt's logits, the most that are in memory at once


class ModelRunner:
    """A transformers model with its heavy layers swapped for ours, and its KV cache's memory."""

    def __init__(self, settings: EngineSettings, kernels: AnyKernels) -> None:
        config = read_config(settings.model)
        support.check_architecture(config, settings.context_length)
        support.check_precision(config, settings.dtype)
        text_config = config.get_text_config()
        check_kv_cache_size(text_config, settings)
        model = read_model(settings.model, PAGED_ATTENTION)
        self.context = ForwardContext(kernels)
        swap_layers(model, self.context)
        self.vocab_size: int = text_config.vocab_size
        self.num_pages = allocate_kv_cache(text_config, settings, self.context)
        self.layers = {
            path: layer
            for path, layer in model.named_modules()
            if isinstance(layer, AdaptableLayer)
        }
        self._decoder = model.get_decoder()  # without any vision tower
        self._head: LMHead = model.get_output_embeddings()
        self._replayer = build_replayer(self._decoder, self.context)
        if not self._replayer:
            logger.warning("This model's step cannot be recorded, so small batches will be slow.")

    def pack(self, updates: Iterable[tuple[str, ModuleUpdate]]) -> PreparedAdapter:
        """Copy updates that fit their layers into one adapter. Any thread may call this."""
        builder, vocab_size = AdapterBuilder(), self.vocab_size
        for path, update in updates:
            self.layers[path].add_update(update, builder)
            if update.row_ids is not None:  # they ascend, and added tokens follow the base's
                vocab_size = max(vocab_size, int(update.row_ids[-1]) + 1)
        lora = [builder.lora.get(index, LoraWeights()) for index in range(self.context.num_modules)]
        packed = self.context.kernels.pack_adapter(lora)
        return PreparedAdapter(packed, builder.overrides, vocab_size)

    def warm_up(self) -> None:
        """Run one token with an adapter of zeros, so that no request is first to need a kernel."""
        shapes = {path: each.shape for path, each in self.layers.items() if each.kind == "linear"}
        adapter = self.pack((path, _zero_update(*shape)) for path, shape in shapes.items())
        request = EngineRequest("warm-up", tenant="", digest=None, prompt=(0,), max_tokens=1)
        sequence = Sequence(request, adapter)
        sequence.pages.append(0)
        if not self.forward([ScheduledChunk(sequence, 0, 1)])[0].isfinite().all():
            raise ConfigurationError(
                "The base model's logits are not finite. Check its weights, or use a wider dtype."
            )

    @torch.inference_mode()
    def forward(self, chunks: list[ScheduledChunk]) -> list[Tensor]:
        """Run one step, and return the logits of each chunk's last token.

        Sequences that want their prompt's log-probabilities are given them on the way.
        """
        token_ids: list[int] = []
        positions: list[int] = []
        adapters: list[PreparedAdapter | None] = []
        spans, last_rows = [], []
        logprob_rows: list[tuple[int, Sequence]] = []
        for chunk in chunks:
            sequence = chunk.sequence
            if sequence.prompt_logprobs:
                offset = len(token_ids) - chunk.start
                pending = sequence.pending_logprob_positions(chunk.end)
                logprob_rows += ((offset + position, sequence) for position in pending)
            token_ids += sequence.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            adapters += map(sequence.adapter_at, range(chunk.start, chunk.end))
            spans.append(TokenSpan(chunk.start, chunk.end - chunk.start, sequence.pages))
            last_rows.append(len(token_ids) - 1)

        with self.context.step(adapters, spans) as batch:
            hidden = self._hidden_states(token_ids, positions)
            for first in range(0, len(logprob_rows), MAX_PROMPT_LOGIT_ROWS):
                some = logprob_rows[first : first + MAX_PROMPT_LOGIT_ROWS]
                self._compute_prompt_logprobs(some, hidden, batch)
            return self._head.logits(hidden[last_rows], batch.select(last_rows))

    def _hidden_states(self, token_ids: list[int], positions: list[int]) -> Tensor:
        if self._replayer:
            return self._replayer.run(token_ids, positions)
        return run_eager(self._decoder, self.context, token_ids, positions)

    def _compute_prompt_logprobs(
        self, logprob_rows: list[tuple[int, Sequence]], hidden: Tensor, batch: LoraBatch
    ) -> None:
        rows = [row for row, _ in logprob_rows]
        logits = self._head.logits(hidden[rows], batch.select(rows))
        for (_, sequence), row_logits in zip(logprob_rows, logits, strict=True):
            sequence.append_prompt_logprob(row_logits.numpy())


def start_kernels(settings: EngineSettings) -> AnyKernels:
    """Return the device's kernels. The imports are lazy: one needs Numba, and the other Triton."""
    if settings.device == "cuda":
        from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels

        return CudaKernels(getattr(torch, settings.dtype))
    from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels

    return CpuKernels(settings.threads)


def read_model(folder: Path, attention: str) -> Any:
    """Load a base model with transformers, which may neither round a weight nor invent one."""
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
    """Return a dtype that holds every stored tensor. The configuration may name a narrower one."""
    dtypes = set()
    for shard in weight_files(folder):
        with safe_open(folder / shard, framework="pt") as file:
            dtypes |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    if dtypes == {"F16"}:
        return torch.float16
    return torch.bfloat16 if dtypes == {"BF16"} else torch.float32


def _zero_update(outputs: int, inputs: int) -> ModuleUpdate:
    return ModuleUpdate(a=np.zeros((1, inputs), np.float32), b=np.zeros((outputs, 1), np.float32))

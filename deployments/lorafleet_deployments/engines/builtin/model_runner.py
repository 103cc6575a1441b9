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
from lorafleet_deployments.engines.builtin.forward_context import (
    AdapterBuilder,
    ForwardContext,
    LoraBatch,
    PreparedAdapter,
)
from lorafleet_deployments.engines.builtin.kernels.interface import (
    AnyKernels,
    LoraWeights,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.kv_cache import (
    allocate_kv_cache,
    check_kv_cache_size,
    divide_memory,
)
from lorafleet_deployments.engines.builtin.layers import (
    PAGED_ATTENTION,
    AdaptableLayer,
    LMHead,
    swap_layers,
)
from lorafleet_deployments.engines.builtin.logprobs import compute_logprobs
from lorafleet_deployments.engines.builtin.replay import build_replayer, run_eager
from lorafleet_deployments.engines.builtin.sampler import HostSampler, Sampler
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
        self.adapter_bytes, kv_cache_bytes = divide_memory(text_config, settings, self.context)
        self.num_pages = allocate_kv_cache(text_config, settings, self.context, kv_cache_bytes)
        self.sampler = _start_sampler(settings, self.vocab_size)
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
        """Copy updates that fit their layers into an adapter on the host, from any thread."""
        builder, vocab_size = AdapterBuilder(), self.vocab_size
        for path, update in updates:
            self.layers[path].add_update(update, builder)
            if update.row_ids is not None:  # they ascend, and added tokens follow the base's
                vocab_size = max(vocab_size, int(update.row_ids[-1]) + 1)
        lora = [builder.lora.get(index, LoraWeights()) for index in range(self.context.num_modules)]
        packed = self.context.kernels.pack_adapter(lora, builder.has_expert_lora)
        return PreparedAdapter(packed, builder.overrides, vocab_size)

    def warm_up(self) -> None:
        """Run one token with an adapter of zeros, and capture graphs, so that no request must."""
        zeros = (
            (path, _zero_update(layer))
            for path, layer in self.layers.items()
            if layer.kind in ("linear", "head")
        )
        adapter = self.pack(zeros).to_device(self.context.kernels)
        if self._replayer:
            self._replayer.capture_graphs(adapter)
        request = EngineRequest("warm-up", tenant="", digest=None, prompt=(0,), max_tokens=1)
        sequence = Sequence(request, self.vocab_size, adapter)
        sequence.pages.append(0)
        logits = self.forward([ScheduledChunk(sequence, 0, 1)])
        if self.sampler.sample(logits, [sequence]).wait() == [None]:
            raise ConfigurationError(
                "The base model's logits are not finite. Check its weights, or use a wider dtype."
            )

    @torch.inference_mode()
    def forward(self, chunks: list[ScheduledChunk], drawn_ids: Tensor | None = None) -> Tensor:
        """Launch one step, and return the logits of each chunk's last token.

        Placeholders stand for rows of `drawn_ids`. Sequences that want their prompt's
        log-probabilities are given them on the way, which waits for the device.
        """
        token_ids: list[int] = []
        positions: list[int] = []
        adapters: list[PreparedAdapter | None] = []
        spans, last_rows = [], []
        for chunk in chunks:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            for position in range(start, end):
                token_ids.append(sequence.tokens[position])
                positions.append(position)
                adapters.append(sequence.adapter_at(position))
            spans.append(TokenSpan(start, end - start, sequence.pages))
            last_rows.append(len(token_ids) - 1)

        upload = self.context.kernels.upload
        ids, position_ids = upload([token_ids, positions])
        if drawn_ids is not None:
            ids = torch.where(ids < 0, drawn_ids[(~ids).clamp(min=0)], ids)
        with self.context.step(adapters, spans) as batch:
            hidden = self._hidden_states(ids, position_ids)
            for chunk, last_row in zip(chunks, last_rows, strict=True):
                if chunk.sequence.prompt_logprobs:
                    self._compute_prompt_logprobs(chunk, last_row, hidden, batch)
            if len(chunks) < len(token_ids):
                hidden, batch = hidden[upload(last_rows)], batch.select(last_rows)
            return self._head.logits(hidden, batch)

    def _hidden_states(self, ids: Tensor, positions: Tensor) -> Tensor:
        if self._replayer:
            return self._replayer.run(ids, positions)
        return run_eager(self._decoder, self.context, ids, positions)

    def _compute_prompt_logprobs(
        self, chunk: ScheduledChunk, last_row: int, hidden: Tensor, batch: LoraBatch
    ) -> None:
        """Add a chunk's part of its prompt's log-probabilities. Logits that overflow give NaN."""
        sequence, offset = chunk.sequence, last_row + 1 - chunk.end
        count = min(sequence.request.sampling.prompt_logprobs or 0, sequence.vocab_size)
        pending = sequence.pending_logprob_positions(chunk.end)
        for start in pending[::MAX_PROMPT_LOGIT_ROWS]:
            end = min(start + MAX_PROMPT_LOGIT_ROWS, pending.stop)
            rows = slice(offset + start, offset + end)
            logits = self._head.logits(hidden[rows], batch.select(rows))
            logits.masked_fill_(logits.isinf(), torch.nan)
            next_ids = self.context.kernels.upload(sequence.tokens[start + 1 : end + 1])
            logprobs = compute_logprobs(logits, next_ids, count)
            sequence.prompt_logprobs += logprobs.tokens([count] * len(logits))


def start_kernels(settings: EngineSettings) -> AnyKernels:
    """Return the device's kernels. The imports are lazy: one needs Numba, and the other Triton."""
    if settings.device == "cuda":
        from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels

        return CudaKernels(getattr(torch, settings.dtype))
    from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels

    return CpuKernels(settings.threads)


def _start_sampler(settings: EngineSettings, vocab_size: int) -> Sampler:
    if settings.device == "cuda":
        from lorafleet_deployments.engines.builtin.cuda_sampler import CudaSampler

        return CudaSampler(vocab_size)
    return HostSampler(vocab_size)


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


def _zero_update(layer: AdaptableLayer) -> ModuleUpdate:
    """Return LoRA of rank 1. A head also gets a row of its own, which kernels compile for anew."""
    outputs, inputs = layer.shape
    a, b = np.zeros((1, inputs), np.float32), np.zeros((outputs, 1), np.float32)
    if layer.kind == "head":
        return ModuleUpdate(a, b, row_ids=np.zeros(1, np.int64), rows=a)
    return ModuleUpdate(a, b)

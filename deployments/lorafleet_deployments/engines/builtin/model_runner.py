"""Runs a transformers model's forward passes on our kernels."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lorafleet.errors import AdapterRefusedError, ConfigurationError
from lorafleet_deployments.engines.builtin import support
from lorafleet_deployments.engines.builtin.cache_layout import CacheLayout, cache_dtype
from lorafleet_deployments.engines.builtin.kernels.interface import (
    AnyKernels,
    LoraWeights,
    TokenSpan,
)
from lorafleet_deployments.engines.builtin.layers.base import AdaptableLayer, Quantization
from lorafleet_deployments.engines.builtin.layers.swap import trace_model
from lorafleet_deployments.engines.builtin.logprobs import score_prompt
from lorafleet_deployments.engines.builtin.lora_batch import (
    AdapterBuilder,
    LoraBatch,
    PreparedAdapter,
)
from lorafleet_deployments.engines.builtin.replay import Replayer, Suspendable
from lorafleet_deployments.engines.builtin.sampler import HostSampler, Sampler
from lorafleet_deployments.engines.builtin.scheduler import ScheduledChunk
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.protocol import EngineRequest, EngineSettings
from lorafleet_store.tensors.module_update import ModuleUpdate

MAX_PROMPT_LOGIT_ROWS = 32  # of a prompt's logits, the most that are in memory at once


class ModelRunner:
    """A model's trace, with its weights and the memory of its caches."""

    def __init__(
        self,
        model: Any,
        settings: EngineSettings,
        kernels: AnyKernels,
        quantization: Quantization | None = None,
    ) -> None:
        """Take over a transformers model, which is of no other use afterwards."""
        self.kernels = kernels
        self.vocab_size: int = model.config.get_text_config().vocab_size
        with kernels.loading_base():
            traced = trace_model(model, kernels, quantization)
        self.layers, self.head = traced.layers, traced.head
        self._num_modules, self._takes_added_tokens = traced.num_modules, traced.takes_added_tokens

        layout = CacheLayout(
            traced.trace, settings.context_length, kernels.step_tokens, cache_dtype(settings)
        )
        # The weights are on the device by now, and the cache's default size is what they leave.
        memory = support.divide_memory(settings, kernels.memory(), layout.context_bytes)
        self.adapter_bytes = memory.adapter_bytes
        self.cache_spec, self.num_blocks = layout.spec, memory.kv_cache_bytes // layout.block_bytes
        self._blocks = layout.allocate(self.num_blocks, kernels)
        self.replayer = Replayer(layout.bind(self._blocks, kernels), kernels)
        self.sampler = _start_sampler(settings, self.vocab_size)

    def pack(self, updates: Iterable[tuple[str, ModuleUpdate]]) -> PreparedAdapter:
        """Copy updates that fit their layers into an adapter on the host, from any thread."""
        return self.finish(self.gather(updates))

    def gather(self, updates: Iterable[tuple[str, ModuleUpdate]]) -> AdapterBuilder:
        """Sort updates by layer: the first half of `pack`."""
        builder = AdapterBuilder(self.vocab_size)
        for path, update in updates:
            self.layers[path].add_update(update, builder)
            if update.row_ids is not None:  # they ascend, and added tokens follow the base's
                builder.vocab_size = max(builder.vocab_size, int(update.row_ids[-1]) + 1)
        if builder.vocab_size > self.vocab_size and not self._takes_added_tokens:
            raise AdapterRefusedError(
                "Added tokens have no rows in this model's per-layer embeddings."
            )
        return builder

    def finish(self, builder: AdapterBuilder) -> PreparedAdapter:
        """Copy what was gathered: the second half of `pack`."""
        nothing = LoraWeights()
        lora = [builder.lora.get(index, nothing) for index in range(self._num_modules)]
        packed = self.kernels.pack_adapter(lora, builder.has_expert_lora)
        return PreparedAdapter(packed, builder.overrides, builder.vocab_size)

    def copy_block(self, source: int, target: int) -> None:
        """Copy a block of the cache, after every step that has been launched."""
        self._blocks[target].copy_(self._blocks[source])

    def warm_up(self) -> None:
        """Run one token with an adapter of zeros, and capture graphs, so that no request must."""
        zeros = (
            (path, _zero_update(layer))
            for path, layer in self.layers.items()
            if layer.kind in ("linear", "head")
        )
        adapter = self.pack(zeros).to_device(self.kernels)
        span = self.cache_spec.first_tokens()
        self.replayer.capture_graphs(adapter, span)
        request = EngineRequest("warm-up", tenant="", digest=None, prompt=(0,), max_tokens=1)
        sequence = Sequence(request, self.vocab_size, adapter)
        sequence.cache.pages += (array("q", pages) for pages in span.pages)
        logits = self.forward([ScheduledChunk(sequence, 0, 1, span.states)])
        if self.sampler.sample(logits, [sequence]).wait() == [None]:
            raise ConfigurationError(
                "The base model's logits are not finite. Check its weights, or use a wider dtype."
            )

    @torch.inference_mode()
    def forward(
        self,
        chunks: list[ScheduledChunk],
        drawn_ids: Tensor | None = None,
        progress: Suspendable | None = None,
    ) -> Tensor:
        """Launch one step, and return the logits of each chunk's last token and of its drafts.

        A step with prompts has no drafts. Placeholders stand for rows of `drawn_ids`. Sequences
        that want their prompt's log-probabilities are given them, which waits for the device.
        With a `progress`, it may raise StepSuspendedError.
        """
        token_ids: list[int] = []
        positions: list[int] = []
        adapters: list[PreparedAdapter | None] = []
        spans, last_rows = [], []
        for chunk in chunks:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end + len(chunk.drafts)
            token_ids += sequence.tokens[start : chunk.end]
            last_rows.append(len(token_ids) - 1)
            token_ids += chunk.drafts
            positions += range(start, end)
            adapters += map(sequence.adapter_at, range(start, end))
            spans.append(TokenSpan(start, end - start, sequence.cache.pages, chunk.states))

        upload = self.kernels.upload
        ids, position_ids = upload([token_ids, positions])
        if drawn_ids is not None:
            ids = torch.where(ids < 0, drawn_ids[(~ids).clamp(min=0)], ids)
        batch = LoraBatch(self.kernels, adapters)
        has_prompts = any(chunk.end - chunk.start > 1 for chunk in chunks)
        is_scored = has_prompts and any(chunk.sequence.prompt_logprobs for chunk in chunks)
        if has_prompts and not (is_scored or self.replayer.graphs):
            with self.kernels.step(spans) as metadata:
                self.replayer.fill_caches(ids, position_ids, batch, metadata, progress)
            batch = batch.select(last_rows)
            ends = [TokenSpan(span.start + span.length - 1, 1, span.pages) for span in spans]
            with self.kernels.step(ends) as metadata:
                hidden = self.replayer.finish_rows(upload(last_rows), batch, metadata)
                return self.head.logits(hidden, batch)

        with self.kernels.step(spans) as metadata:
            hidden = self.replayer.run(ids, position_ids, batch, metadata, progress)
            for chunk, last_row in zip(chunks, last_rows, strict=True):
                if chunk.sequence.prompt_logprobs:
                    self._compute_prompt_logprobs(chunk, last_row, hidden, batch)
            if has_prompts:
                hidden, batch = hidden[upload(last_rows)], batch.select(last_rows)
            return self.head.logits(hidden, batch)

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
            logits = self.head.logits(hidden[rows], batch.select(rows))
            logits.masked_fill_(logits.isinf(), torch.nan)
            next_ids = self.kernels.upload(sequence.tokens[start + 1 : end + 1])
            sequence.prompt_logprobs += score_prompt(logits, next_ids, count)


def start_kernels(settings: EngineSettings) -> AnyKernels:
    """Return the device's kernels. The imports are lazy: one needs Numba, and the other Triton."""
    if settings.device == "cuda":
        from lorafleet_deployments.engines.builtin.kernels.cuda.backend import CudaKernels

        return CudaKernels(getattr(torch, settings.dtype), settings.threads)
    from lorafleet_deployments.engines.builtin.kernels.cpu.backend import CpuKernels

    return CpuKernels(settings.threads)


def _start_sampler(settings: EngineSettings, vocab_size: int) -> Sampler:
    if settings.device == "cuda":
        from lorafleet_deployments.engines.builtin.cuda_sampler import CudaSampler

        return CudaSampler(vocab_size)
    return HostSampler(vocab_size)


def _zero_update(layer: AdaptableLayer) -> ModuleUpdate:
    """Return LoRA of rank 1. A head also gets a row of its own, which kernels compile for anew."""
    outputs, inputs = layer.shape
    a, b = np.zeros((1, inputs), np.float32), np.zeros((outputs, 1), np.float32)
    if layer.kind == "head":
        return ModuleUpdate(a, b, row_ids=np.zeros(1, np.int64), rows=a)
    return ModuleUpdate(a, b)

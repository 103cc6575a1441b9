"""A transformers model with its heavy layers swapped for our kernels, and its KV cache."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin import checkpoint, support
from lorafleet_deployments.engines.builtin.batch import Adapter, Batch
from lorafleet_deployments.engines.builtin.caches import check_cache_size, make_caches
from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels, Span, Terms
from lorafleet_deployments.engines.builtin.layers.attention import PAGED_ATTENTION
from lorafleet_deployments.engines.builtin.layers.layer import Context, Parts, Site
from lorafleet_deployments.engines.builtin.layers.swap import swap_layers
from lorafleet_deployments.engines.builtin.layers.vocabulary import Head
from lorafleet_deployments.engines.builtin.replay.checking import checked_player, decode
from lorafleet_deployments.engines.builtin.scheduler import Chunk
from lorafleet_deployments.engines.builtin.sequence import Sequence
from lorafleet_deployments.engines.contract import EngineSettings
from lorafleet_store.formats.update import Update

logger = logging.getLogger(__name__)

RATED_ROWS = 32  # of a prompt's logits, the most that are in memory at once


class Model:
    def __init__(self, settings: EngineSettings, kernels: AnyKernels) -> None:
        config = checkpoint.read_config(settings.model)
        support.check_architecture(config, settings.context_length)
        support.check_precision(config, settings.dtype)
        text_config = config.get_text_config()
        check_cache_size(text_config, settings)
        model = checkpoint.read_model(settings.model, PAGED_ATTENTION)
        self.context = Context(kernels)
        swap_layers(model, self.context)
        self.vocab_size: int = text_config.vocab_size
        self.num_pages = make_caches(text_config, settings, self.context)
        self.sites = {path: site for path, site in model.named_modules() if isinstance(site, Site)}
        self._decoder = model.get_decoder()  # without any vision tower
        self._head: Head = model.get_output_embeddings()
        self._player = checked_player(self._decoder, self.context)
        if not self._player:
            logger.warning("This model's step cannot be recorded, so small batches will be slow.")

    def pack(self, updates: Iterable[tuple[str, Update]]) -> Adapter:
        """The updates must fit their sites. Any thread may call this."""
        parts, vocab_size = Parts(), self.vocab_size
        for path, update in updates:
            self.sites[path].take(update, parts)
            if update.row_ids is not None:  # they rise, and added tokens follow the base's
                vocab_size = max(vocab_size, int(update.row_ids[-1]) + 1)
        terms = [parts.terms.get(number, Terms()) for number in range(self.context.num_modules)]
        packed = self.context.kernels.pack_adapter(terms)
        return Adapter(packed, parts.own, vocab_size)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> list[Tensor]:
        """Run one step. Return the logits of each chunk's last token.

        A sequence that wants its prompt rated is given those logits on the way.
        """
        token_ids: list[int] = []
        positions: list[int] = []
        adapters: list[Adapter | None] = []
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

    def _rate(self, unrated: list[tuple[int, Sequence]], hidden: Tensor, batch: Batch) -> None:
        rows = [row for row, _ in unrated]
        logits = self._head.logits(hidden[rows], batch.select(rows))
        for (_, sequence), row_logits in zip(unrated, logits, strict=True):
            sequence.rate_next(row_logits.numpy())

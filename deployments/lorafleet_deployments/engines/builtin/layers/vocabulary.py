"""The layers that have a row for each token: the embedding and the head."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorafleet_deployments.engines.builtin.kernels.interface import LoraWeights
from lorafleet_deployments.engines.builtin.layers.base import (
    AdaptableLayer,
    LayerContext,
    lora_weights,
)
from lorafleet_deployments.engines.builtin.lora_batch import AdapterBuilder, LoraBatch
from lorafleet_deployments.engines.builtin.quantized_tensor import widen
from lorafleet_deployments.engines.builtin.support import unsupported
from lorafleet_deployments.engines.builtin.tracing import Call
from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS, Floats, ModuleUpdate

SMALL_LOGIT, HUGE_LOGIT = 2.0**-12, 1e20  # a soft cap leaves the one as it is, and caps the other


class TokenRows(NamedTuple):
    """An adapter's own rows of the embedding or the head, for retrained and added tokens."""

    ids: Tensor  # ascending
    weight: Any  # packed, [ids, hidden]


class EmbeddingOverride(NamedTuple):
    """All that an adapter changes in the embedding. The matrices are packed."""

    table: Any
    rows: TokenRows | None
    gain: Tensor | None
    factors: tuple[Any, Any] | None  # Aᵀ, which is a table too, and B


class VocabularyLayer(AdaptableLayer):
    """The embedding or the head. Each has its own updates, even where the base ties them."""

    def __init__(self, original: Any, packed: Any, context: LayerContext) -> None:
        super().__init__()
        self.shape = original.weight.shape
        self._vocab_size = self.shape[0]
        # Models read its dtype and device, and some the embedding of their pad token.
        self.weight = context.tracer.new(1, 1).expand(self.shape)
        self._packed = packed
        self._index = context.next_index()
        self._context = context

    def _pack(self, matrix: Floats) -> Any:
        return self._context.kernels.pack_weight(torch.from_numpy(matrix))

    def _token_rows(self, update: ModuleUpdate) -> TokenRows | None:
        if update.row_ids is None or update.rows is None:
            return None
        return TokenRows(torch.tensor(update.row_ids), self._pack(update.rows))


class Embedding(VocabularyLayer):
    """The token embedding. Any change to it is an override, even LoRA."""

    kind, is_switchable = "embedding", False

    def __init__(self, original: Any, packed: Any, context: LayerContext) -> None:
        super().__init__(original, packed, context)
        # Not the buffer `embed_scale`, which has the checkpoint's precision.
        self._scale: float = getattr(original, "scalar_embed_scale", 1)

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        a, b, gain, replacement = update.a, update.b, update.gain, update.replacement
        builder.overrides[self._index] = EmbeddingOverride(
            table=self._packed if replacement is None else self._pack(replacement),
            rows=self._token_rows(update),
            gain=None if gain is None else torch.tensor(gain),
            factors=None if a is None or b is None else (self._pack(a.T), self._pack(b)),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self._context.tracer.new(1, self.shape[1])
        self._context.tracer.record(Call(self._embed, [x.view(1), y]))
        return y[None] if self._scale == 1 else y[None] * self._scale

    def _embed(self, batch: LoraBatch, ids: Tensor, y: Tensor) -> None:
        y.copy_(self._look_up(ids, self._packed))
        for rows, override in batch.overrides_of(self._index):
            y[rows] = self._embed_with(override, ids[rows])

    def _look_up(self, ids: Tensor, table: Any) -> Tensor:
        """Return rows of a table. An added token gets the last, until its own row replaces that."""
        return self._context.kernels.embed(ids.clamp(max=self._vocab_size - 1), table)

    def _embed_with(self, override: EmbeddingOverride, ids: Tensor) -> Tensor:
        kernels = self._context.kernels
        y = self._look_up(ids, override.table)
        if rows := override.rows:
            indices = torch.searchsorted(rows.ids, ids).clamp(max=len(rows.ids) - 1)
            has_row = rows.ids[indices] == ids
            y = torch.where(has_row[:, None], kernels.embed(indices, rows.weight), y)
        if override.gain is not None:
            y *= override.gain
        if override.factors:
            y += kernels.linear(kernels.embed(ids, override.factors[0]), override.factors[1])
        return y


class TokenTable(nn.Module):
    """A further embedding, such as Gemma 4's for each layer. It is huge, so it stays as stored."""

    def __init__(self, original: Any, context: LayerContext) -> None:
        super().__init__()
        self._table = context.kernels.to_device(widen(original.weight).data)
        self._scale: float = original.scalar_embed_scale
        self._dtype = context.kernels.dtype

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.embedding(x, self._table).to(self._dtype) * self._scale


class LMHead(VocabularyLayer):
    """Computes logits. An adapter's own rows are a second, small head, whose logits win."""

    kind = "head"

    def __init__(self, original: Any, packed: Any, context: LayerContext) -> None:
        super().__init__(original, packed, context)
        self._scale = 1.0
        self._softcap: float | None = None
        self._bias = None  # with a zero at its end, for added tokens
        if original.bias is not None:
            self._bias = context.load_vector(nn.functional.pad(original.bias, (0, 1)))
        self._rows_index = context.next_index()

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        lora = lora_weights(update)
        builder.lora[self._index] = _select_outputs(lora, slice(self._vocab_size))
        if update.replacement is not None:
            builder.overrides[self._index] = self._pack(update.replacement)
        if rows := self._token_rows(update):
            builder.lora[self._rows_index] = _select_outputs(lora, rows.ids)
            builder.overrides[self._rows_index] = rows

    def forward(self, x: Tensor) -> Tensor:
        """Give the two logits by which `learn_transform` sees what the model does to them."""
        probe = nn.functional.pad(
            torch.tensor([SMALL_LOGIT, HUGE_LOGIT]), (0, self._vocab_size - 2)
        )
        return probe[None, None].to(x.device)

    def learn_transform(self, run_model: Callable[[], Tensor]) -> None:
        """Find the model's multiplier and soft cap, which its configuration may call anything."""
        logits = run_model().flatten()
        if (
            logits[2:].any() or len(logits) != self._vocab_size
        ):  # a miniature has too few to show it
            raise unsupported("a model that masks or shifts some of its logits")
        small, huge = logits[:2].tolist()
        self._scale = small / SMALL_LOGIT
        self._softcap = huge if huge < HUGE_LOGIT**0.5 else None

    def logits(self, x: Tensor, batch: LoraBatch) -> Tensor:
        """Return [rows, vocabulary] in float32, with -inf for tokens that only other rows have."""
        logits = self._finish(self._multiply(x, batch), slice(-1))
        own_rows = batch.overrides_of(self._rows_index)
        sizes = (
            adapter.vocab_size for rows, _ in own_rows if (adapter := batch.adapters[rows.start])
        )
        if num_added := max(sizes, default=self._vocab_size) - self._vocab_size:
            logits = nn.functional.pad(logits, (0, num_added), value=-torch.inf)
        for rows, (ids, weight) in own_rows:
            segments = batch.select(rows).segments
            y = self._context.kernels.lora_linear(x[rows], weight, self._rows_index, segments)
            logits[rows].index_copy_(1, ids, self._finish(y, ids.clamp(max=self._vocab_size)))
        return logits

    def _multiply(self, x: Tensor, batch: LoraBatch) -> Tensor:
        """Multiply each row by its own head, and by no other, since a head is large."""
        kernels = self._context.kernels
        if not (replaced := batch.overrides_of(self._index)):
            return kernels.lora_linear(x, self._packed, self._index, batch.segments)
        y, others = x.new_empty(len(x), self._vocab_size), set(range(len(x)))
        for rows, weight in replaced:
            y[rows] = kernels.lora_linear(x[rows], weight, self._index, batch.select(rows).segments)
            others.difference_update(range(rows.start, rows.stop))
        if rest := sorted(others):
            indices, segments = kernels.upload(rest), batch.select(rest).segments
            y[indices] = kernels.lora_linear(x[indices], self._packed, self._index, segments)
        return y

    def _finish(self, y: Tensor, ids: slice | Tensor) -> Tensor:
        """Add the bias of those tokens, and apply the multiplier and the soft cap."""
        y = y.float()
        if self._bias is not None:
            y += self._bias[ids]
        if self._scale == 1 and not self._softcap:
            return y
        cap = self._softcap
        scaled = torch.tanh(y * (self._scale / cap)).mul_(cap) if cap else y * self._scale
        # Neither may bring back a token that was cut from the vocabulary.
        return torch.where(y < MASKED_LOGIT_BIAS / 2, y, scaled)


def _select_outputs(lora: LoraWeights, outputs: slice | Tensor) -> LoraWeights:
    return LoraWeights(lora.a, *(None if part is None else part[outputs] for part in lora[1:]))

"""The embedding and the head. Each has its own updates, even where the base ties their weights."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lorafleet_deployments.engines.builtin.batch import Batch
from lorafleet_deployments.engines.builtin.kernels.interface import Terms
from lorafleet_deployments.engines.builtin.layers.layer import Context, Parts, Site
from lorafleet_deployments.engines.builtin.layers.linear import terms_of
from lorafleet_store.formats.update import NEVER, Floats, Update


@dataclass(frozen=True)
class OwnRows:
    ids: Tensor  # rising
    weight: Any  # packed, [ids, hidden]


@dataclass(frozen=True)
class OwnEmbedding:
    """The matrices are packed."""

    table: Any
    rows: OwnRows | None
    gain: Tensor | None
    factors: tuple[Any, Any] | None  # Aᵀ, which is a table too, and B


class TokenTable(Site):
    def __init__(self, original: Any, packed: Any, context: Context) -> None:
        super().__init__()
        self.shape = original.weight.shape
        self._vocab_size = self.shape[0]
        self._weight = packed
        self._number = context.new_number()
        self._context = context

    def _pack(self, matrix: Floats) -> Any:
        return self._context.kernels.pack_weight(torch.from_numpy(matrix))

    def _own_rows(self, update: Update) -> OwnRows | None:
        if update.row_ids is None or update.rows is None:
            return None
        return OwnRows(self._context.ids(update.row_ids), self._pack(update.rows))


class Embedding(TokenTable):
    kind = "embedding"

    def __init__(self, original: Any, packed: Any, context: Context) -> None:
        super().__init__(original, packed, context)
        # Not the buffer `embed_scale`, which has the checkpoint's precision.
        self._scale: float = getattr(original, "scalar_embed_scale", 1)

    def take(self, update: Update, parts: Parts) -> None:
        a, b, gain, replacement = update.a, update.b, update.gain, update.replacement
        parts.own[self._number] = OwnEmbedding(
            table=self._weight if replacement is None else self._pack(replacement),
            rows=self._own_rows(update),
            gain=None if gain is None else self._context.vector(torch.from_numpy(gain)),
            factors=None if a is None or b is None else (self._pack(a.T), self._pack(b)),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self._look_up(x, self._weight)
        for rows, own in self._context.batch.owners:
            if self._number in own:
                y[0, rows] = self._embed_own(x[0, rows], own[self._number])
        return y if self._scale == 1 else y.mul_(self._scale)

    def _look_up(self, ids: Tensor, table: Any) -> Tensor:
        """An added token gets the last row, until its adapter puts its own there."""
        return self._context.kernels.embed(ids.clamp(max=self._vocab_size - 1), table)

    def _embed_own(self, ids: Tensor, own: OwnEmbedding) -> Tensor:
        kernels = self._context.kernels
        y = self._look_up(ids, own.table)
        if own.rows:
            places = torch.searchsorted(own.rows.ids, ids).clamp(max=len(own.rows.ids) - 1)
            has_row = own.rows.ids[places] == ids
            y[has_row] = kernels.embed(places[has_row], own.rows.weight)
        if own.gain is not None:
            y *= own.gain
        if own.factors:
            y += kernels.linear(kernels.embed(ids, own.factors[0]), own.factors[1])
        return y


class Head(TokenTable):
    """An adapter's own rows are a second, small module, whose logits go over the first's."""

    kind = "head"

    def __init__(self, original: Any, packed: Any, cap: float | None, context: Context) -> None:
        super().__init__(original, packed, context)
        self._cap = cap
        self._bias = None  # with a zero at its end, for added tokens
        if original.bias is not None:
            self._bias = context.vector(torch.nn.functional.pad(original.bias, (0, 1)))
        self._rows_number = context.new_number()

    def take(self, update: Update, parts: Parts) -> None:
        terms = terms_of(update)
        parts.terms[self._number] = _for_outputs(terms, slice(self._vocab_size))
        if update.replacement is not None:
            parts.own[self._number] = self._pack(update.replacement)
        if rows := self._own_rows(update):
            parts.terms[self._rows_number] = _for_outputs(terms, rows.ids.cpu())
            parts.own[self._rows_number] = rows

    def logits(self, x: Tensor, batch: Batch) -> list[Tensor]:
        """On the host, in float32: a vector for each row, as long as its adapter's vocabulary."""
        rows_by_weight = defaultdict(list)  # so that no row meets a head that it does not use
        for row, adapter in enumerate(batch.adapters):
            own = adapter.own if adapter else {}
            rows_by_weight[own.get(self._number, self._weight)].append(row)

        multiply = self._context.kernels.lora_linear
        logits: dict[int, Tensor] = {}
        for weight, members in rows_by_weight.items():
            y = multiply(x[members], weight, self._number, batch.select(members).segments)
            logits.update(zip(members, self._finish(y, slice(-1)), strict=True))
        for rows, own in batch.owners:
            if own_rows := own.get(self._rows_number):
                segments = batch.select(rows).segments
                y = multiply(x[rows], own_rows.weight, self._rows_number, segments)
                y = self._finish(y, own_rows.ids.clamp(max=self._vocab_size))
                for row, values in enumerate(y, rows.start):
                    logits[row] = _overlaid(logits[row], own_rows.ids.cpu(), values)
        return [logits[row] for row in range(len(x))]

    def _finish(self, y: Tensor, ids: slice | Tensor) -> Tensor:
        y = y.float()
        if self._bias is not None:
            y += self._bias[ids]
        if self._cap:  # which must not bring back a token that was cut from the vocabulary
            y = torch.where(y < NEVER / 2, y, self._cap * torch.tanh(y / self._cap))
        return y.cpu()


def _for_outputs(terms: Terms, outputs: slice | Tensor) -> Terms:
    return Terms(terms.a, *(None if part is None else part[outputs] for part in terms[1:]))


def _overlaid(logits: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    num_added = max(0, int(ids[-1]) + 1 - len(logits))
    return torch.nn.functional.pad(logits, (0, num_added)).index_copy_(0, ids, values)

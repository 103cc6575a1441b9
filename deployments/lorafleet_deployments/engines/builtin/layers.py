"""Replacements for the layers of a transformers model that adapters change or our kernels run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lorafleet_deployments.engines.builtin.kernels.interface import AnyKernels, Span, Terms
from lorafleet_deployments.engines.builtin.kernels.operations import Scoring
from lorafleet_store.tensors.canonical import MASKED_LOGIT_BIAS, Floats, ModuleUpdate

# Adapters as the layers hold them, and which rows of a step each one has.


@dataclass(frozen=True, eq=False)
class PreparedAdapter:
    terms: Any  # the factors, gains and biases of its linear layers, as the kernels packed them
    own: dict[int, Any]  # by module number: what it has in place of the base's, such as a weight
    vocab_size: int  # with its added tokens
    activation_tokens: tuple[int, ...] = ()
    # What applies before those tokens. As in PEFT, that is all but the terms.
    dormant: "PreparedAdapter | None" = None


class LoraBatch:
    def __init__(self, kernels: AnyKernels, adapters: list[PreparedAdapter | None]) -> None:
        """`adapters` has an entry for each row."""
        self.adapters = adapters
        self.segments = kernels.segment([adapter and adapter.terms for adapter in adapters])
        # Runs of rows, and their adapter's `own`. Plain adapters and the base leave this empty.
        self.owners: list[tuple[slice, dict[int, Any]]] = []
        self._kernels = kernels
        end = 0
        for adapter, run in groupby(adapters):
            first, end = end, end + len(list(run))
            if adapter and adapter.own:
                self.owners.append((slice(first, end), adapter.own))

    def select(self, rows: slice | Iterable[int]) -> "LoraBatch":
        if isinstance(rows, slice):
            return LoraBatch(self._kernels, self.adapters[rows])
        return LoraBatch(self._kernels, [self.adapters[row] for row in rows])


# What the stand-ins share.


class ForwardContext:
    """One model's state. transformers hands a linear layer nothing but its input."""

    # Of the step under way.
    batch: LoraBatch
    plan: Any

    def __init__(self, kernels: AnyKernels) -> None:
        self.kernels = kernels
        self.caches: list[Any] = []  # by layer
        self.num_modules = 0

    def new_number(self) -> int:
        self.num_modules += 1
        return self.num_modules - 1

    def vector(self, values: Tensor) -> Tensor:
        """A copy of a bias or the like, as the kernels take it."""
        return values.to(self.kernels.device, torch.float32, copy=True)

    def ids(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.kernels.device)

    @contextmanager
    def step(
        self, adapters: list[PreparedAdapter | None], spans: list[Span]
    ) -> Iterator[LoraBatch]:
        self.batch = LoraBatch(self.kernels, adapters)
        with self.kernels.step(spans) as self.plan:
            yield self.batch
        del self.batch  # an idle engine must not keep its last adapters in memory

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, layer: int
    ) -> Tensor:
        return self.kernels.attend(query, key, value, scoring, self.caches[layer], self.plan)


@dataclass
class AdapterBuilder:
    """An adapter while its updates are being taken in. Both are by module number."""

    terms: dict[int, Terms] = field(default_factory=dict)
    own: dict[int, Any] = field(default_factory=dict)


class AdaptableLayer(nn.Module):
    """A module that adapters may change."""

    kind: Literal["linear", "embedding", "head", "experts", "norm"]  # as in a base's record
    shape: tuple[int, ...]

    def __call__(self, x: Tensor) -> Any:
        return self.forward(x)  # skips the search for hooks, hundreds of times a step

    def take(self, update: ModuleUpdate, parts: AdapterBuilder) -> None:
        """Add an update that fits it to an adapter's parts. Any thread may call this."""
        raise NotImplementedError


class ReplaceableLayer(AdaptableLayer):
    """A site whose work is one of the kernels' operations, except where it has been replaced."""

    number: int

    def amend(self, x: Tensor, y: Tensor, batch: LoraBatch) -> None:
        """Overwrite the rows of y whose adapters have their own weights for this module."""
        raise NotImplementedError


def as_tensor(values: Floats | None) -> Tensor | None:
    """In the adapter's mapped file, so copy what is to be kept."""
    return None if values is None else torch.from_numpy(values)


# Linear layers, which are also the pieces of the head, the router and the experts.


class Linear(ReplaceableLayer):
    def __init__(self, weight: Tensor, bias: Tensor | None, context: ForwardContext) -> None:
        """`weight` is [out, in]."""
        super().__init__()
        self.kind, self.shape = "linear", weight.shape
        self.weight = context.kernels.pack_weight(weight)
        self.bias = None if bias is None else context.vector(bias)
        self.number = context.new_number()
        self._context = context

    def take(self, update: ModuleUpdate, parts: AdapterBuilder) -> None:
        parts.terms[self.number] = terms_of(update)
        if update.replacement is not None:
            weight = torch.from_numpy(update.replacement)
            parts.own[self.number] = self._context.kernels.pack_weight(weight)

    def forward(self, x: Tensor, batch: LoraBatch | None = None) -> Tensor:
        """`batch` describes the rows of x, where they are not the whole step's."""
        batch = batch or self._context.batch
        y = self._multiply(x, self.weight, batch)
        self.amend(x, y, batch)
        return y

    def amend(self, x: Tensor, y: Tensor, batch: LoraBatch) -> None:
        for rows, own in batch.owners:
            if self.number in own:
                y[..., rows, :] = self._multiply(
                    x[..., rows, :], own[self.number], batch.select(rows)
                )

    def _multiply(self, x: Tensor, weight: Any, batch: LoraBatch) -> Tensor:
        y = self._context.kernels.lora_linear(x, weight, self.number, batch.segments)
        return y if self.bias is None else y.add_(self.bias)


def terms_of(update: ModuleUpdate) -> Terms:
    return Terms(*map(as_tensor, (update.a, update.b, update.gain, update.bias_delta)))


# Mixtures of experts. The choice of experts stays transformers' own.


class Router(Linear):
    """A router multiplies by its weight and then chooses. Given the identity, it only chooses."""

    def __init__(self, original: Any, context: ForwardContext) -> None:
        super().__init__(original.weight, None, context)
        self.kind = "experts"
        original.hidden_dim = len(original.weight)
        identity = torch.eye(original.hidden_dim).to(context.kernels.device, context.kernels.dtype)
        original.weight = nn.Parameter(identity, requires_grad=False)
        self._choose = original.forward

    def forward(self, x: Tensor, batch: LoraBatch | None = None) -> Any:
        return self._choose(super().forward(x, batch))


class Projections(AdaptableLayer):
    """The same projection of every expert. Each is a linear layer with a number of its own."""

    def __init__(self, weights: Tensor, context: ForwardContext) -> None:
        super().__init__()
        self.kind, self.shape = "experts", weights.shape
        self.by_expert = [Linear(weight, None, context) for weight in weights]

    def take(self, update: ModuleUpdate, parts: AdapterBuilder) -> None:
        stacked = {part: values for part, values in vars(update).items() if values is not None}
        for expert, linear in enumerate(self.by_expert):
            linear.take(
                ModuleUpdate(**{part: values[expert] for part, values in stacked.items()}), parts
            )


class Experts(nn.Module):
    def __init__(self, original: Any, context: ForwardContext) -> None:
        super().__init__()
        self.gate_up_proj = Projections(original.gate_up_proj, context)
        self.down_proj = Projections(original.down_proj, context)
        self._activate = original.act_fn.forward
        self._context = context

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """x is [rows, hidden]. The others are [rows, experts for each token]."""
        y = torch.zeros_like(x)
        for expert in chosen.unique().tolist():  # rising, so a row's sum ignores its neighbours
            rows, places = torch.where(chosen == expert)
            batch = self._context.batch.select(rows.tolist())
            gate, up = self.gate_up_proj.by_expert[expert].forward(x[rows], batch).chunk(2, dim=-1)
            output = self.down_proj.by_expert[expert].forward(self._activate(gate) * up, batch)
            y.index_add_(0, rows, output.mul_(shares[rows, places, None]))
        return y


# Norms: of whole rows, or of each attention head.


class Norm(ReplaceableLayer):
    def __init__(self, original: Any, context: ForwardContext) -> None:
        super().__init__()
        self.kind, self.shape = "norm", original.weight.shape
        self.epsilon = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self._offset = _weight_offset(original)
        self.weight = context.vector(original.weight) + self._offset
        bias = getattr(original, "bias", None)
        self.bias = None if bias is None else context.vector(bias)
        self.is_centred = isinstance(original, nn.LayerNorm)
        self._normalise = _layer_norm if self.is_centred else context.kernels.rms_norm
        self.number = context.new_number()
        self._context = context

    def take(self, update: ModuleUpdate, parts: AdapterBuilder) -> None:
        weight, bias, vector = self.weight, self.bias, self._context.vector
        if update.replacement is not None:
            weight = vector(torch.from_numpy(update.replacement)) + self._offset
        if update.bias_delta is not None:
            bias = vector(torch.from_numpy(update.bias_delta)) + (0 if bias is None else bias)
        parts.own[self.number] = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        y = self._compute(x, self.weight, self.bias)
        axis = _rows_axis(x, len(self._context.batch.adapters))
        self.amend(x.transpose(1, axis), y.transpose(1, axis), self._context.batch)
        return y

    def amend(self, x: Tensor, y: Tensor, batch: LoraBatch) -> None:
        for rows, own in batch.owners:
            if self.number in own:
                y[:, rows] = self._compute(x[:, rows], *own[self.number])

    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self._normalise(x, weight, self.epsilon)
        return y if bias is None else y.add_(bias)


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or type(module).__name__.endswith("RMSNorm")


def _rows_axis(x: Tensor, num_rows: int) -> int:
    """Some models put the heads first, in a view of the rows' memory."""
    axes = [axis for axis in range(1, x.dim() - 1) if x.shape[axis] == num_rows]
    return max(axes, key=x.stride)


def _layer_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return nn.functional.layer_norm(x.float(), weight.shape, weight, eps=epsilon).to(x.dtype)


def _weight_offset(norm: Any) -> int:
    """1 for a norm that scales by 1 + weight, as Gemma's does. Only its code says so, so ask it."""
    if isinstance(norm, nn.LayerNorm):
        return 0
    zeros = torch.zeros_like(norm.weight)
    return int(torch.func.functional_call(norm, {"weight": zeros}, zeros + 1).any())


# The embedding and the head. Each has its own updates, even where the base ties their weights.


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


class TokenTable(AdaptableLayer):
    def __init__(self, original: Any, packed: Any, context: ForwardContext) -> None:
        super().__init__()
        self.shape = original.weight.shape
        self._vocab_size = self.shape[0]
        self._weight = packed
        self._number = context.new_number()
        self._context = context

    def _pack(self, matrix: Floats) -> Any:
        return self._context.kernels.pack_weight(torch.from_numpy(matrix))

    def _own_rows(self, update: ModuleUpdate) -> OwnRows | None:
        if update.row_ids is None or update.rows is None:
            return None
        return OwnRows(self._context.ids(update.row_ids), self._pack(update.rows))


class Embedding(TokenTable):
    kind = "embedding"

    def __init__(self, original: Any, packed: Any, context: ForwardContext) -> None:
        super().__init__(original, packed, context)
        # Not the buffer `embed_scale`, which has the checkpoint's precision.
        self._scale: float = getattr(original, "scalar_embed_scale", 1)

    def take(self, update: ModuleUpdate, parts: AdapterBuilder) -> None:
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

    def __init__(
        self, original: Any, packed: Any, cap: float | None, context: ForwardContext
    ) -> None:
        super().__init__(original, packed, context)
        self._cap = cap
        self._bias = None  # with a zero at its end, for added tokens
        if original.bias is not None:
            self._bias = context.vector(torch.nn.functional.pad(original.bias, (0, 1)))
        self._rows_number = context.new_number()

    def take(self, update: ModuleUpdate, parts: AdapterBuilder) -> None:
        terms = terms_of(update)
        parts.terms[self._number] = _for_outputs(terms, slice(self._vocab_size))
        if update.replacement is not None:
            parts.own[self._number] = self._pack(update.replacement)
        if rows := self._own_rows(update):
            parts.terms[self._rows_number] = _for_outputs(terms, rows.ids.cpu())
            parts.own[self._rows_number] = rows

    def logits(self, x: Tensor, batch: LoraBatch) -> list[Tensor]:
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
            y = torch.where(y < MASKED_LOGIT_BIAS / 2, y, self._cap * torch.tanh(y / self._cap))
        return y.cpu()


def _for_outputs(terms: Terms, outputs: slice | Tensor) -> Terms:
    return Terms(terms.a, *(None if part is None else part[outputs] for part in terms[1:]))


def _overlaid(logits: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    num_added = max(0, int(ids[-1]) + 1 - len(logits))
    return torch.nn.functional.pad(logits, (0, num_added)).index_copy_(0, ids, values)


# Attention over the paged cache, registered with transformers.


PAGED_ATTENTION = "lorafleet_paged"


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    attend: Callable[[Tensor, Tensor, Tensor, Scoring, int], Tensor],
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers sees a step as one long sequence, and gives [1, heads, rows, size]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    scoring = Scoring(scaling, softcap, sliding_window)
    return attend(query, key, value, scoring, module.layer_idx), None


AttentionInterface.register(PAGED_ATTENTION, paged_attention)


# Puts the stand-ins into a transformers model.


def swap_layers(model: Any, context: ForwardContext) -> None:
    """Only in the text decoder, which ends up on the kernels' device."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    packed_head = context.kernels.pack_weight(head.weight)
    is_tied = embedding.weight is head.weight
    packed_table = packed_head if is_tied else context.kernels.pack_weight(embedding.weight)
    cap = getattr(model.config, "final_logit_softcapping", None)
    model.set_input_embeddings(Embedding(embedding, packed_table, context))
    model.set_output_embeddings(Head(head, packed_head, cap, context))
    _swap_children(model.get_decoder(), context)
    model.get_decoder().to(context.kernels.device)


def _swap_children(parent: nn.Module, context: ForwardContext) -> None:
    for name, child in list(parent.named_children()):
        if stand_in := _stand_in(name, child, context):
            setattr(parent, name, stand_in)
        else:
            _swap_children(child, context)


def _stand_in(name: str, module: Any, context: ForwardContext) -> nn.Module | None:
    if isinstance(module, nn.Linear):
        return Linear(module.weight, module.bias, context)
    if isinstance(module, Conv1D):
        return Linear(module.weight.T, module.bias, context)
    if isinstance(module, nn.Embedding):  # of positions
        return module.to(context.kernels.dtype)
    if isinstance(module, NewGELUActivation):  # the same function, in one operation
        return nn.GELU(approximate="tanh")
    if is_norm(module):
        return Norm(module, context)
    if type(module).__name__.endswith("TopKRouter"):
        return Router(module, context)
    if name == "experts":
        return Experts(module, context)
    return None


# Stand-ins for the parts of a transformers model that adapters change or our kernels run.

"""Replacements for the layers of a transformers model that adapters change or our kernels run.

An adapter changes a layer in one of two ways. Its LoRA weights (factors, gain and bias) are applied
by the kernels, to all rows at once. An override, such as a replaced weight or an added token's row,
is applied in Python afterwards, to that adapter's rows only. Both are found by the layer's index.
"""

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

from lorafleet_deployments.engines.builtin.kernels.interface import (
    AnyKernels,
    AttentionParams,
    LoraWeights,
    TokenSpan,
)
from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS, Floats, ModuleUpdate

PAGED_ATTENTION = "lorafleet_paged"  # the name under which transformers knows `paged_attention`


@dataclass(frozen=True, eq=False)
class PreparedAdapter:
    """An adapter in the form that the layers apply."""

    lora: Any  # its linear layers' factors, gains and biases, as the kernels packed them
    overrides: dict[int, Any]  # by layer index: what it has in place of the base's
    vocab_size: int  # with its added tokens
    activation_tokens: tuple[int, ...] = ()
    before_activation: "PreparedAdapter | None" = None  # as in PEFT, all of it but `lora`


@dataclass
class AdapterBuilder:
    """Collects an adapter's updates from the layers, by layer index."""

    lora: dict[int, LoraWeights] = field(default_factory=dict)
    overrides: dict[int, Any] = field(default_factory=dict)


class LoraBatch:
    """Which adapter each row of a batch has."""

    def __init__(self, kernels: AnyKernels, adapters: list[PreparedAdapter | None]) -> None:
        self.adapters = adapters  # by row
        self.segments = kernels.segment([adapter and adapter.lora for adapter in adapters])
        # Runs of rows with their adapter's overrides. Plain adapters and the base have no entry.
        self.override_rows: list[tuple[slice, dict[int, Any]]] = []
        self._kernels = kernels
        end = 0
        for adapter, run in groupby(adapters):
            first, end = end, end + len(list(run))
            if adapter and adapter.overrides:
                self.override_rows.append((slice(first, end), adapter.overrides))

    def select(self, rows: slice | Iterable[int]) -> "LoraBatch":
        """Return a batch of only these rows."""
        if isinstance(rows, slice):
            return LoraBatch(self._kernels, self.adapters[rows])
        return LoraBatch(self._kernels, [self.adapters[row] for row in rows])


class ForwardContext:
    """The state that one model's layers share, since transformers passes a layer only its input."""

    # Set for the length of a step.
    batch: LoraBatch
    attention_metadata: Any

    def __init__(self, kernels: AnyKernels) -> None:
        self.kernels = kernels
        self.kv_caches: list[Any] = []  # by decoder layer
        self.num_modules = 0

    def next_index(self) -> int:
        """Return the index under which a new layer finds its part of each adapter."""
        self.num_modules += 1
        return self.num_modules - 1

    def to_vector(self, values: Tensor) -> Tensor:
        """Copy a bias or a norm's weight to the device, in float32."""
        return values.to(self.kernels.device, torch.float32, copy=True)

    def to_ids(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.kernels.device)

    @contextmanager
    def step(
        self, adapters: list[PreparedAdapter | None], spans: list[TokenSpan]
    ) -> Iterator[LoraBatch]:
        """Set up a forward pass, with an adapter for each row."""
        self.batch = LoraBatch(self.kernels, adapters)
        with self.kernels.step(spans) as self.attention_metadata:
            yield self.batch
        del self.batch  # an idle engine must not keep its last adapters in memory

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, layer: int
    ) -> Tensor:
        cache = self.kv_caches[layer]
        return self.kernels.attend(query, key, value, params, cache, self.attention_metadata)


class AdaptableLayer(nn.Module):
    """A layer that adapters may change."""

    kind: Literal["linear", "embedding", "head", "experts", "norm"]  # as in a base's record
    shape: tuple[int, ...]

    def __call__(self, x: Tensor) -> Any:
        return self.forward(x)  # skips torch's search for hooks, hundreds of times a step

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        """Add an update that fits this layer to an adapter. Any thread may call this."""
        raise NotImplementedError


class ReplaceableLayer(AdaptableLayer):
    """A layer that is one kernel operation, except for rows whose adapter overrides it."""

    index: int

    def apply_overrides(self, x: Tensor, y: Tensor, batch: LoraBatch) -> None:
        """Recompute the rows of y whose adapters have their own weights for this layer."""
        raise NotImplementedError


class Linear(ReplaceableLayer):
    """A linear layer with LoRA. Routers and experts are made of these too."""

    def __init__(self, weight: Tensor, bias: Tensor | None, context: ForwardContext) -> None:
        """`weight` is [out, in]."""
        super().__init__()
        self.kind, self.shape = "linear", weight.shape
        self.weight = context.kernels.pack_weight(weight)
        self.bias = None if bias is None else context.to_vector(bias)
        self.index = context.next_index()
        self._context = context

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        builder.lora[self.index] = _lora_weights(update)
        if update.replacement is not None:
            weight = torch.from_numpy(update.replacement)
            builder.overrides[self.index] = self._context.kernels.pack_weight(weight)

    def forward(self, x: Tensor, batch: LoraBatch | None = None) -> Tensor:
        """Pass `batch` if x has only some of the step's rows."""
        batch = batch or self._context.batch
        y = self._multiply(x, self.weight, batch)
        self.apply_overrides(x, y, batch)
        return y

    def apply_overrides(self, x: Tensor, y: Tensor, batch: LoraBatch) -> None:
        for rows, overrides in batch.override_rows:
            if self.index in overrides:
                weight = overrides[self.index]
                y[..., rows, :] = self._multiply(x[..., rows, :], weight, batch.select(rows))

    def _multiply(self, x: Tensor, weight: Any, batch: LoraBatch) -> Tensor:
        y = self._context.kernels.lora_linear(x, weight, self.index, batch.segments)
        return y if self.bias is None else y.add_(self.bias)


def _lora_weights(update: ModuleUpdate) -> LoraWeights:
    """Return views of the adapter's mapped file. Whatever is kept must be copied."""
    parts = update.a, update.b, update.gain, update.bias_delta
    return LoraWeights(*(None if part is None else torch.from_numpy(part) for part in parts))


class ExpertRouter(Linear):
    """The router of a mixture of experts.

    transformers' router multiplies by its weight and then chooses experts. This layer does the
    multiplication, and gives that router the identity as its weight, so that it only chooses.
    """

    def __init__(self, original: Any, context: ForwardContext) -> None:
        super().__init__(original.weight, None, context)
        self.kind = "experts"
        original.hidden_dim = len(original.weight)
        identity = torch.eye(original.hidden_dim).to(context.kernels.device, context.kernels.dtype)
        original.weight = nn.Parameter(identity, requires_grad=False)
        self._choose = original.forward

    def forward(self, x: Tensor, batch: LoraBatch | None = None) -> Any:
        return self._choose(super().forward(x, batch))


class ExpertProjections(AdaptableLayer):
    """The same projection of every expert. Each is a linear layer with its own index."""

    def __init__(self, weights: Tensor, context: ForwardContext) -> None:
        super().__init__()
        self.kind, self.shape = "experts", weights.shape
        self.by_expert = [Linear(weight, None, context) for weight in weights]

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        stacked = {part: values for part, values in vars(update).items() if values is not None}
        for expert, linear in enumerate(self.by_expert):
            parts = {part: values[expert] for part, values in stacked.items()}
            linear.add_update(ModuleUpdate(**parts), builder)


class Experts(nn.Module):
    """The experts of a mixture, run one at a time on the rows that chose each."""

    def __init__(self, original: Any, context: ForwardContext) -> None:
        super().__init__()
        self.gate_up_proj = ExpertProjections(original.gate_up_proj, context)
        self.down_proj = ExpertProjections(original.down_proj, context)
        self._activate = original.act_fn.forward
        self._context = context

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """x is [rows, hidden]. The others are [rows, experts for each token]."""
        y = torch.zeros_like(x)
        # In ascending order, so that a row's sum does not depend on the other rows.
        for expert in topk_ids.unique().tolist():
            rows, choices = torch.where(topk_ids == expert)
            batch = self._context.batch.select(rows.tolist())
            gate, up = self.gate_up_proj.by_expert[expert].forward(x[rows], batch).chunk(2, dim=-1)
            output = self.down_proj.by_expert[expert].forward(self._activate(gate) * up, batch)
            y.index_add_(0, rows, output.mul_(topk_weights[rows, choices, None]))
        return y


class Norm(ReplaceableLayer):
    """An RMS norm or a layer norm, of whole rows or of each attention head."""

    def __init__(self, original: Any, context: ForwardContext) -> None:
        super().__init__()
        self.kind, self.shape = "norm", original.weight.shape
        self.epsilon = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self._offset = _weight_offset(original)
        self.weight = context.to_vector(original.weight) + self._offset
        bias = getattr(original, "bias", None)
        self.bias = None if bias is None else context.to_vector(bias)
        self.is_centred = isinstance(original, nn.LayerNorm)
        self._normalise = _layer_norm if self.is_centred else context.kernels.rms_norm
        self.index = context.next_index()
        self._context = context

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        weight, bias, to_vector = self.weight, self.bias, self._context.to_vector
        if update.replacement is not None:
            weight = to_vector(torch.from_numpy(update.replacement)) + self._offset
        if update.bias_delta is not None:
            bias = to_vector(torch.from_numpy(update.bias_delta)) + (0 if bias is None else bias)
        builder.overrides[self.index] = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        y = self._compute(x, self.weight, self.bias)
        axis = _rows_axis(x, len(self._context.batch.adapters))
        self.apply_overrides(x.transpose(1, axis), y.transpose(1, axis), self._context.batch)
        return y

    def apply_overrides(self, x: Tensor, y: Tensor, batch: LoraBatch) -> None:
        for rows, overrides in batch.override_rows:
            if self.index in overrides:
                y[:, rows] = self._compute(x[:, rows], *overrides[self.index])

    def _compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = self._normalise(x, weight, self.epsilon)
        return y if bias is None else y.add_(bias)


def _rows_axis(x: Tensor, num_rows: int) -> int:
    """Return the axis of x that holds the rows. Some models put the heads first, in a view."""
    axes = [axis for axis in range(1, x.dim() - 1) if x.shape[axis] == num_rows]
    return max(axes, key=x.stride)


def _layer_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return nn.functional.layer_norm(x.float(), weight.shape, weight, eps=epsilon).to(x.dtype)


def _weight_offset(norm: Any) -> int:
    """Return 1 for a norm that scales by 1 + weight, as Gemma's does, and otherwise 0.

    No configuration says which, so this runs the norm with a weight of zeros.
    """
    if isinstance(norm, nn.LayerNorm):
        return 0
    zeros = torch.zeros_like(norm.weight)
    return int(torch.func.functional_call(norm, {"weight": zeros}, zeros + 1).any())


@dataclass(frozen=True)
class TokenRows:
    """An adapter's own rows of the embedding or the head, for retrained and added tokens."""

    ids: Tensor  # ascending
    weight: Any  # packed, [ids, hidden]


@dataclass(frozen=True)
class EmbeddingOverride:
    """All that an adapter changes in the embedding. The matrices are packed."""

    table: Any
    rows: TokenRows | None
    gain: Tensor | None
    factors: tuple[Any, Any] | None  # Aᵀ, which is a table too, and B


class VocabularyLayer(AdaptableLayer):
    """The embedding or the head. Each has its own updates, even where the base ties them."""

    def __init__(self, original: Any, packed: Any, context: ForwardContext) -> None:
        super().__init__()
        self.shape = original.weight.shape
        self._vocab_size = self.shape[0]
        self._weight = packed
        self._index = context.next_index()
        self._context = context

    def _pack(self, matrix: Floats) -> Any:
        return self._context.kernels.pack_weight(torch.from_numpy(matrix))

    def _token_rows(self, update: ModuleUpdate) -> TokenRows | None:
        if update.row_ids is None or update.rows is None:
            return None
        return TokenRows(self._context.to_ids(update.row_ids), self._pack(update.rows))


class Embedding(VocabularyLayer):
    """The token embedding. Any change to it is an override, even LoRA."""

    kind = "embedding"

    def __init__(self, original: Any, packed: Any, context: ForwardContext) -> None:
        super().__init__(original, packed, context)
        # Not the buffer `embed_scale`, which has the checkpoint's precision.
        self._scale: float = getattr(original, "scalar_embed_scale", 1)

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        a, b, gain, replacement = update.a, update.b, update.gain, update.replacement
        builder.overrides[self._index] = EmbeddingOverride(
            table=self._weight if replacement is None else self._pack(replacement),
            rows=self._token_rows(update),
            gain=None if gain is None else self._context.to_vector(torch.from_numpy(gain)),
            factors=None if a is None or b is None else (self._pack(a.T), self._pack(b)),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self._look_up(x, self._weight)
        for rows, overrides in self._context.batch.override_rows:
            if self._index in overrides:
                y[0, rows] = self._embed_with(overrides[self._index], x[0, rows])
        return y if self._scale == 1 else y.mul_(self._scale)

    def _look_up(self, ids: Tensor, table: Any) -> Tensor:
        """Return rows of a table. An added token gets the last, until its own row replaces that."""
        return self._context.kernels.embed(ids.clamp(max=self._vocab_size - 1), table)

    def _embed_with(self, override: EmbeddingOverride, ids: Tensor) -> Tensor:
        kernels = self._context.kernels
        y = self._look_up(ids, override.table)
        if rows := override.rows:
            indices = torch.searchsorted(rows.ids, ids).clamp(max=len(rows.ids) - 1)
            has_row = rows.ids[indices] == ids
            y[has_row] = kernels.embed(indices[has_row], rows.weight)
        if override.gain is not None:
            y *= override.gain
        if override.factors:
            y += kernels.linear(kernels.embed(ids, override.factors[0]), override.factors[1])
        return y


class LMHead(VocabularyLayer):
    """Computes logits. An adapter's own rows are a second, small head, whose logits win."""

    kind = "head"

    def __init__(
        self, original: Any, packed: Any, softcap: float | None, context: ForwardContext
    ) -> None:
        super().__init__(original, packed, context)
        self._softcap = softcap
        self._bias = None  # with a zero at its end, for added tokens
        if original.bias is not None:
            self._bias = context.to_vector(nn.functional.pad(original.bias, (0, 1)))
        self._rows_index = context.next_index()

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        lora = _lora_weights(update)
        builder.lora[self._index] = _select_outputs(lora, slice(self._vocab_size))
        if update.replacement is not None:
            builder.overrides[self._index] = self._pack(update.replacement)
        if rows := self._token_rows(update):
            builder.lora[self._rows_index] = _select_outputs(lora, rows.ids.cpu())
            builder.overrides[self._rows_index] = rows

    def logits(self, x: Tensor, batch: LoraBatch) -> list[Tensor]:
        """Return each row's logits in float32 on the host, as many as its adapter has tokens."""
        rows_by_weight = defaultdict(list)  # so that no row meets a head that it does not use
        for row, adapter in enumerate(batch.adapters):
            overrides = adapter.overrides if adapter else {}
            rows_by_weight[overrides.get(self._index, self._weight)].append(row)

        multiply = self._context.kernels.lora_linear
        logits: dict[int, Tensor] = {}
        for weight, members in rows_by_weight.items():
            y = multiply(x[members], weight, self._index, batch.select(members).segments)
            logits.update(zip(members, self._finish(y, slice(-1)), strict=True))
        for rows, overrides in batch.override_rows:
            if token_rows := overrides.get(self._rows_index):
                segments = batch.select(rows).segments
                y = multiply(x[rows], token_rows.weight, self._rows_index, segments)
                y = self._finish(y, token_rows.ids.clamp(max=self._vocab_size))
                for row, values in enumerate(y, rows.start):
                    logits[row] = _overlay(logits[row], token_rows.ids.cpu(), values)
        return [logits[row] for row in range(len(x))]

    def _finish(self, y: Tensor, ids: slice | Tensor) -> Tensor:
        """Add the bias of those tokens, apply the soft cap, and copy to the host."""
        y = y.float()
        if self._bias is not None:
            y += self._bias[ids]
        if cap := self._softcap:  # it must not bring back a token that was cut from the vocabulary
            y = torch.where(y < MASKED_LOGIT_BIAS / 2, y, cap * torch.tanh(y / cap))
        return y.cpu()


def _select_outputs(lora: LoraWeights, outputs: slice | Tensor) -> LoraWeights:
    return LoraWeights(lora.a, *(None if part is None else part[outputs] for part in lora[1:]))


def _overlay(logits: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    """Return the logits with those of `ids` replaced, and extended for added tokens."""
    num_added = max(0, int(ids[-1]) + 1 - len(logits))
    return nn.functional.pad(logits, (0, num_added)).index_copy_(0, ids, values)


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    attend: Callable[[Tensor, Tensor, Tensor, AttentionParams, int], Tensor],
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend over the paged KV cache, as one of transformers' attention functions.

    transformers sees a step as one long sequence, and passes [1, heads, rows, size].
    """
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    params = AttentionParams(scaling, softcap, sliding_window)
    return attend(query, key, value, params, module.layer_idx), None


AttentionInterface.register(PAGED_ATTENTION, paged_attention)


def swap_layers(model: Any, context: ForwardContext) -> None:
    """Swap our layers into a model's text decoder and head, and move those to the device."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    packed_head = context.kernels.pack_weight(head.weight)
    is_tied = embedding.weight is head.weight
    packed_table = packed_head if is_tied else context.kernels.pack_weight(embedding.weight)
    softcap = getattr(model.config, "final_logit_softcapping", None)
    model.set_input_embeddings(Embedding(embedding, packed_table, context))
    model.set_output_embeddings(LMHead(head, packed_head, softcap, context))
    _swap_children(model.get_decoder(), context)
    model.get_decoder().to(context.kernels.device)


def _swap_children(parent: nn.Module, context: ForwardContext) -> None:
    for name, child in list(parent.named_children()):
        if replacement := _replacement_for(name, child, context):
            setattr(parent, name, replacement)
        else:
            _swap_children(child, context)


def _replacement_for(name: str, module: Any, context: ForwardContext) -> nn.Module | None:
    if isinstance(module, nn.Linear):
        return Linear(module.weight, module.bias, context)
    if isinstance(module, Conv1D):
        return Linear(module.weight.T, module.bias, context)
    if isinstance(module, nn.Embedding):  # of positions
        return module.to(context.kernels.dtype)
    if isinstance(module, NewGELUActivation):  # the same function, in one operation
        return nn.GELU(approximate="tanh")
    if isinstance(module, nn.LayerNorm) or type(module).__name__.endswith("RMSNorm"):
        return Norm(module, context)
    if type(module).__name__.endswith("TopKRouter"):
        return ExpertRouter(module, context)
    if name == "experts":
        return Experts(module, context)
    return None

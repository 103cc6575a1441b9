"""Replacements for the layers of a transformers model that adapters change or our kernels run."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lorafleet_deployments.engines.builtin.forward_context import (
    AdapterBuilder,
    ForwardContext,
    LoraBatch,
)
from lorafleet_deployments.engines.builtin.kernels.interface import AttentionParams, LoraWeights
from lorafleet_store.tensors.module_update import MASKED_LOGIT_BIAS, Floats, ModuleUpdate

PAGED_ATTENTION = "lorafleet_paged"  # the name under which transformers knows `paged_attention`


class AdaptableLayer(nn.Module):
    """A layer that adapters may change."""

    kind: Literal["linear", "embedding", "head", "experts", "norm"]  # as in a base's record
    shape: tuple[int, ...]
    index: int

    def __call__(self, x: Tensor) -> Any:
        return self.forward(x)  # skips torch's search for hooks, hundreds of times a step

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        """Add an update that fits to an adapter on the host. Any thread may call this."""
        raise NotImplementedError


class ReplaceableLayer(AdaptableLayer):
    """A layer that is one kernel operation, except for rows whose adapter overrides it."""

    def apply_overrides(self, x: Tensor, y: Tensor, batch: LoraBatch) -> None:
        """Recompute the rows of y whose adapters have their own weights for this layer."""
        raise NotImplementedError


class Linear(ReplaceableLayer):
    """A linear layer with LoRA."""

    def __init__(self, weight: Tensor, bias: Tensor | None, context: ForwardContext) -> None:
        """`weight` is [out, in]."""
        super().__init__()
        self.kind, self.shape = "linear", weight.shape
        self.weight = context.load_weight(weight)
        self.bias = None if bias is None else context.load_vector(bias)
        self.index = context.next_index()
        self._context = context

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        builder.lora[self.index] = _lora_weights(update)
        if update.replacement is not None:
            weight = torch.from_numpy(update.replacement)
            builder.overrides[self.index] = self._context.kernels.pack_weight(weight)

    def forward(self, x: Tensor) -> Tensor:
        batch = self._context.batch
        y = self._multiply(x, self.weight, batch)
        self.apply_overrides(x, y, batch)
        return y

    def apply_overrides(self, x: Tensor, y: Tensor, batch: LoraBatch) -> None:
        for rows, weight in batch.overrides_of(self.index):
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

    def forward(self, x: Tensor) -> Any:
        return self._choose(super().forward(x))


class ExpertProjections(AdaptableLayer):
    """The same projection of every expert. Each expert's LoRA has an index of its own."""

    def __init__(self, weights: Tensor, context: ForwardContext) -> None:
        super().__init__()
        self.kind, self.shape = "experts", weights.shape
        self.index = context.next_index(len(weights))
        self._kernels = context.kernels
        self._weights = self._kernels.to_device(self._kernels.pack_experts(weights))

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        stacked = _lora_weights(update)
        for expert in range(self.shape[0]):
            parts = (None if part is None else part[expert] for part in stacked)
            builder.lora[self.index + expert] = LoraWeights(*parts)
        builder.has_expert_lora = True
        if update.replacement is not None:
            weights = torch.from_numpy(update.replacement)
            builder.overrides[self.index] = self._kernels.pack_experts(weights)

    def project(self, x: Tensor, expert_ids: Tensor, routing: Any, batch: LoraBatch) -> Tensor:
        """Multiply [rows, choices, in], each choice by its own expert."""
        y = self._kernels.expert_linear(x, self._weights, self.index, routing)
        for rows, weights in batch.overrides_of(self.index):
            own = self._kernels.route(expert_ids[rows], self.shape[0], batch.select(rows).segments)
            y[rows] = self._kernels.expert_linear(x[rows], weights, self.index, own)
        return y


class Experts(nn.Module):
    """The experts of a mixture."""

    def __init__(self, original: Any, context: ForwardContext) -> None:
        super().__init__()
        self.gate_up_proj = ExpertProjections(original.gate_up_proj, context)
        self.down_proj = ExpertProjections(original.down_proj, context)
        self._activate = original.act_fn.forward
        self._context = context

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """x is [rows, hidden]. The others are [rows, choices]."""
        batch, num_experts = self._context.batch, self.down_proj.shape[0]
        routing = self._context.kernels.route(topk_ids, num_experts, batch.segments)
        inputs = x[:, None].expand(*topk_ids.shape, -1)
        gate, up = self.gate_up_proj.project(inputs, topk_ids, routing, batch).chunk(2, dim=-1)
        outputs = self.down_proj.project(self._activate(gate) * up, topk_ids, routing, batch)
        return outputs.mul_(topk_weights[..., None]).sum(1)


class Norm(ReplaceableLayer):
    """An RMS norm or a layer norm, of whole rows or of each attention head."""

    def __init__(self, original: Any, context: ForwardContext) -> None:
        super().__init__()
        self.kind, self.shape = "norm", original.weight.shape
        self.epsilon = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self._offset = _weight_offset(original)
        self.weight = context.load_vector(original.weight.float() + self._offset)
        bias = getattr(original, "bias", None)
        self.bias = None if bias is None else context.load_vector(bias)
        self.is_centred = isinstance(original, nn.LayerNorm)
        self._normalise = _layer_norm if self.is_centred else context.kernels.rms_norm
        self.index = context.next_index()
        self._context = context

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        weight, bias = self.weight, self.bias
        if update.replacement is not None:
            weight = torch.from_numpy(update.replacement) + self._offset
        if update.bias_delta is not None:
            bias = torch.from_numpy(update.bias_delta) + (0 if bias is None else bias.cpu())
        builder.overrides[self.index] = weight, bias

    def forward(self, x: Tensor) -> Tensor:
        y = self._compute(x, self.weight, self.bias)
        axis = _rows_axis(x, len(self._context.batch.adapters))
        self.apply_overrides(x.transpose(1, axis), y.transpose(1, axis), self._context.batch)
        return y

    def apply_overrides(self, x: Tensor, y: Tensor, batch: LoraBatch) -> None:
        for rows, (weight, bias) in batch.overrides_of(self.index):
            y[:, rows] = self._compute(x[:, rows], weight, bias)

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

    def __init__(self, original: Any, packed: Any, context: ForwardContext) -> None:
        super().__init__()
        self.shape = original.weight.shape
        self._vocab_size = self.shape[0]
        self._weight = packed
        self.index = context.next_index()
        self._context = context

    def _pack(self, matrix: Floats) -> Any:
        return self._context.kernels.pack_weight(torch.from_numpy(matrix))

    def _token_rows(self, update: ModuleUpdate) -> TokenRows | None:
        if update.row_ids is None or update.rows is None:
            return None
        return TokenRows(torch.tensor(update.row_ids), self._pack(update.rows))


class Embedding(VocabularyLayer):
    """The token embedding. Any change to it is an override, even LoRA."""

    kind = "embedding"

    def __init__(self, original: Any, packed: Any, context: ForwardContext) -> None:
        super().__init__(original, packed, context)
        # Not the buffer `embed_scale`, which has the checkpoint's precision.
        self._scale: float = getattr(original, "scalar_embed_scale", 1)

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        a, b, gain, replacement = update.a, update.b, update.gain, update.replacement
        builder.overrides[self.index] = EmbeddingOverride(
            table=self._weight if replacement is None else self._pack(replacement),
            rows=self._token_rows(update),
            gain=None if gain is None else torch.tensor(gain),
            factors=None if a is None or b is None else (self._pack(a.T), self._pack(b)),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self._look_up(x, self._weight)
        for rows, override in self._context.batch.overrides_of(self.index):
            y[0, rows] = self._embed_with(override, x[0, rows])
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
            y = torch.where(has_row[:, None], kernels.embed(indices, rows.weight), y)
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
            self._bias = context.load_vector(nn.functional.pad(original.bias, (0, 1)))
        self._rows_index = context.next_index()

    def add_update(self, update: ModuleUpdate, builder: AdapterBuilder) -> None:
        lora = _lora_weights(update)
        builder.lora[self.index] = _select_outputs(lora, slice(self._vocab_size))
        if update.replacement is not None:
            builder.overrides[self.index] = self._pack(update.replacement)
        if rows := self._token_rows(update):
            builder.lora[self._rows_index] = _select_outputs(lora, rows.ids)
            builder.overrides[self._rows_index] = rows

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
        if not (replaced := batch.overrides_of(self.index)):
            return kernels.lora_linear(x, self._weight, self.index, batch.segments)
        y, others = x.new_empty(len(x), self._vocab_size), set(range(len(x)))
        for rows, weight in replaced:
            y[rows] = kernels.lora_linear(x[rows], weight, self.index, batch.select(rows).segments)
            others.difference_update(range(rows.start, rows.stop))
        if rest := sorted(others):
            indices, segments = kernels.upload(rest), batch.select(rest).segments
            y[indices] = kernels.lora_linear(x[indices], self._weight, self.index, segments)
        return y

    def _finish(self, y: Tensor, ids: slice | Tensor) -> Tensor:
        """Add the bias of those tokens, and apply the soft cap."""
        y = y.float()
        if self._bias is not None:
            y += self._bias[ids]
        if cap := self._softcap:  # it must not bring back a token that was cut from the vocabulary
            y = torch.where(y < MASKED_LOGIT_BIAS / 2, y, cap * torch.tanh(y / cap))
        return y


def _select_outputs(lora: LoraWeights, outputs: slice | Tensor) -> LoraWeights:
    return LoraWeights(lora.a, *(None if part is None else part[outputs] for part in lora[1:]))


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
    packed_head = context.load_weight(head.weight)
    is_tied = embedding.weight is head.weight
    packed_table = packed_head if is_tied else context.load_weight(embedding.weight)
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

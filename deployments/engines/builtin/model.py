"""A transformers model with its heavy layers swapped for our kernels, and its KV cache."""

from typing import Any

import torch
from torch import Tensor, nn

from deployments.engines.builtin import checkpoint, layers, support
from deployments.engines.builtin.kernels.interface import PAGE_SIZE, Span
from deployments.engines.builtin.scheduler import Chunk
from deployments.engines.contract import EngineSettings
from lorafleet.errors import ConfigurationError

DEFAULT_CACHE_BYTES = 2**30


class Model:
    def __init__(self, settings: EngineSettings, kernels: layers.AnyKernels) -> None:
        config = checkpoint.read_config(settings.model)
        support.check_architecture(config, settings.context_length)
        self.vocab_size: int = config.vocab_size

        num_layers, num_heads = config.num_hidden_layers, config.num_key_value_heads
        head_size = getattr(config, "head_dim", None) or (
            config.hidden_size // config.num_attention_heads
        )
        token_bytes = 2 * num_layers * num_heads * head_size * torch.float32.itemsize
        self.num_pages = _count_pages(settings, PAGE_SIZE * token_bytes)
        caches = [
            kernels.new_cache(self.num_pages, num_heads, head_size) for _ in range(num_layers)
        ]
        self._context = layers.Context(kernels, caches)

        original = checkpoint.read_model(settings.model, layers.PAGED_ATTENTION)
        table, head = (
            original.get_input_embeddings().weight,
            original.get_output_embeddings().weight,
        )
        self._head = kernels.pack_weight(head)
        packed_table = self._head if table is head else kernels.pack_weight(table)
        original.set_input_embeddings(layers.Embedding(packed_table, kernels))
        self._decoder = original.base_model
        # [out, in] of each layer that adapters may change, by path, in order of module number.
        self.linear_shapes: dict[str, tuple[int, int]] = {}
        for path, module in list(self._decoder.named_modules(prefix=original.base_model_prefix)):
            if replacement := self._stand_in(path, module):
                original.set_submodule(path, replacement)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> Tensor:
        """Run one step. Return a row of logits for each chunk that is its sequence's last."""
        token_ids: list[int] = []
        positions: list[int] = []
        spans, last_rows = [], []
        for chunk in chunks:
            sequence = chunk.sequence
            token_ids += sequence.tokens[chunk.start : chunk.end]
            positions += range(chunk.start, chunk.end)
            spans.append(
                Span(chunk.start, chunk.end - chunk.start, sequence.pages, sequence.adapter)
            )
            if chunk.is_last:
                last_rows.append(len(token_ids) - 1)

        kernels = self._context.kernels
        with kernels.step(spans) as self._context.plan:
            hidden = self._decoder(
                input_ids=torch.tensor([token_ids]),
                position_ids=torch.tensor([positions]),
                use_cache=False,
                context=self._context,
            ).last_hidden_state
            if not last_rows:
                return torch.empty(0, self.vocab_size)
            return kernels.linear(hidden[0, last_rows], self._head)

    def _stand_in(self, path: str, module: Any) -> nn.Module | None:
        if isinstance(module, nn.Linear):
            number = len(self.linear_shapes)
            self.linear_shapes[path] = module.out_features, module.in_features
            return layers.LoraLinear(module, number, self._context)
        if type(module).__name__.endswith("RMSNorm"):  # the supported families all define it alike
            return layers.RmsNorm(module, self._context.kernels)
        return None


def _count_pages(settings: EngineSettings, page_bytes: int) -> int:
    needed = -(-settings.context_length // PAGE_SIZE)
    if settings.kv_cache_bytes is None:
        return max(needed, DEFAULT_CACHE_BYTES // page_bytes)
    if settings.kv_cache_bytes < needed * page_bytes:
        raise ConfigurationError(
            f"kv_cache_bytes is {settings.kv_cache_bytes}, but one context of "
            f"{settings.context_length} tokens takes {needed * page_bytes}. "
            "Raise it, or shorten the context."
        )
    return settings.kv_cache_bytes // page_bytes

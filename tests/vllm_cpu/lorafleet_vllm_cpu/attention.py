"""Causal attention over vLLM's paged cache, one request at a time."""

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionType, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl


class Backend(CPUAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @staticmethod
    def get_impl_cls():
        return Attention


class Attention(CPUAttentionBackendImpl):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        plain = self.alibi_slopes is None and not self.logits_soft_cap
        if not plain or self.attn_type != AttentionType.DECODER:
            raise NotImplementedError("This platform has only plain causal attention.")

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        rows = (slot_mapping >= 0).nonzero().flatten()  # the others are padding
        _by_token(kv_cache)[slot_mapping[rows]] = torch.stack((key[rows], value[rows]), dim=1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, *_, **__):
        if attn_metadata is None:  # a warm-up run
            return output
        plans, window = attn_metadata.scheduler_metadata, self.sliding_window
        if window not in plans:
            plans[window] = list(_plan(attn_metadata, kv_cache.shape[2], window))
        for rows, places, visible in plans[window]:
            keys, values = _by_token(kv_cache)[places].permute(1, 2, 0, 3)
            queries = query[rows].transpose(0, 1)
            if self.sinks is not None:  # one more token, whose score is given and whose value is 0
                keys, values = (pad(each, (0, 0, 0, 1)) for each in (keys, values))
                sinks = self.sinks.to(query.dtype)[:, None, None].expand(-1, len(visible), 1)
                scores = torch.where(visible, 0, -torch.inf).to(sinks).expand(len(sinks), -1, -1)
                visible = torch.cat([scores, sinks], dim=-1)
            attended = scaled_dot_product_attention(
                queries[None], keys[None], values[None], visible, scale=self.scale, enable_gqa=True
            )
            output[rows] = attended[0].transpose(0, 1).reshape(output[rows].shape)
        return output


def _by_token(kv_cache):
    """The cache's memory as [token, key or value, head, feature]."""
    num_blocks, num_heads, block_size, width = kv_cache.shape
    return kv_cache.view(num_blocks * block_size, 2, num_heads, width // 2)


def _plan(metadata, block_size, window):
    """Each request's rows in the batch, its places in the cache, and which sees which."""
    starts = metadata.query_start_loc.tolist()
    for index, length in enumerate(metadata.seq_lens.tolist()[: len(starts) - 1]):
        start, end = starts[index : index + 2]
        if start < end:
            positions = torch.arange(length)
            blocks = metadata.block_table[index, positions // block_size].long()
            distance = positions[start - end :, None] - positions
            visible = (distance >= 0) & (distance < (window if window > 0 else length))
            yield slice(start, end), blocks * block_size + positions % block_size, visible

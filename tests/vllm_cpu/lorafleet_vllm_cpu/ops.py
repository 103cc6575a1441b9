"""The bookkeeping that vLLM's CPU model runner does in C++, and its latent attention.

`requests` maps a place in the batch to a row of the runner's tables, and `starts` gives each
request's first token in the flattened batch.
"""

import numpy as np
import torch


def _spans(requests, starts):
    bounds = starts.tolist()
    return [(request, *bounds[i : i + 2]) for i, request in enumerate(requests.tolist())]


def new_attention_plans(**_):
    return {}  # one step's layers share it


def gather_block_table(table, out, requests, num_blocks, num_padded):
    used = torch.arange(table.shape[1]) < num_blocks[requests][:, None]
    out[: len(requests)] = table[requests] * used


def compute_slot_mapping(table, slots, requests, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for request, start, end in _spans(requests, starts):
        if enabled and request >= 0:
            blocks = table[request, positions[start:end] // block_size].long()
            slots[start:end] = blocks * block_size + positions[start:end] % block_size


def prepare_prefill_inputs(input_ids, lookahead, requests, starts, tokens, prefill_len, computed):
    for request, start, end in _spans(requests, starts):
        remaining = tokens[request, int(computed[request]) : int(prefill_len[request])]
        if len(remaining):
            input_ids[start:end] = remaining[: end - start]
            following = remaining[end - start :][: len(lookahead)]
            lookahead[:, request] = 0
            lookahead[: len(following), request] = following


def prepare_positions(requests, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for index, (request, start, end) in enumerate(_spans(requests, starts)):
        first = int(computed[request])
        positions[start:end] = torch.arange(first, first + end - start)
        seq_lens[index] = first + end - start


def prepare_mrope_positions(positions, _prefill, _deltas, requests, starts, _lengths, computed):
    """A token of text has the same position in every dimension."""
    for request, start, end in _spans(requests, starts):
        positions[:, start:end] = torch.arange(end - start) + computed[request]


def feed_back_sampled_tokens(input_ids, requests, last, starts, seq_lens, prefill_len, *_):
    """Returns the rows whose logits are wanted."""
    for index, (request, _start, end) in enumerate(_spans(requests, starts)):
        if seq_lens[index] > prefill_len[request]:
            input_ids[end - 1] = last.view(-1)[request]
    return starts[1 : len(requests) + 1].long() - 1


def record_step(
    requests, computed, last, counts, sampled, num_sampled, num_rejected, starts, tokens, lengths
):
    for index, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        scheduled = 0 if starts is None else starts[index + 1] - starts[index]
        computed[request] += scheduled - num_rejected[index]
        if num_sampled[index]:
            token = int(sampled[index, 0])
            last.view(-1)[request] = tokens[request, lengths[request]] = token
            lengths[request] += 1
            if counts is not None:
                counts[request, token] += 1


def gumbel_sample(logits, requests, temperatures, seeds, positions, apply_temperature, *_):
    """As on a GPU, the noise depends on the seed and the position alone."""
    scores = logits.double().numpy().copy()
    for row, request, position in zip(scores, requests.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[request]):
            if apply_temperature:
                row /= temperature
            noise = np.random.default_rng([int(seeds[request]) % 2**64, position])
            row += noise.gumbel(size=len(row))
    return torch.from_numpy(scores.argmax(-1))


def apply_logit_bias(
    logits, requests, positions, _num_allowed, _allowed, counts, ids, biases, *rest
):
    """Applies min_tokens too, as the GPU's kernel does. The engine never asks for allowed ids."""
    min_lengths, num_stops, may_restore, stops, _ = rest
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        count = counts[request]
        row[ids[request, :count].long()] += biases[request, :count]
        if position + 1 < min_lengths[request]:
            without = row.index_fill(0, stops[request, : num_stops[request]].long(), -torch.inf)
            if without.isfinite().any() or not may_restore[request]:
                row[:] = without


def next_prompt_tokens(num_tokens, starts, requests, computed, tokens):
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for request, start, end in _spans(requests, starts):
        known = tokens[request, int(computed[request]) + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following


def attend_to_latents(out, queries, cache, scale, tables, lengths):
    for row, query, blocks, length in zip(out, queries, tables.long(), lengths, strict=True):
        latents = cache[blocks].reshape(-1, cache.shape[-1])[:length]
        row[:] = (query @ latents.T * scale).softmax(-1) @ latents[:, : row.shape[-1]]


REPLACEMENTS = {
    "mla_decode_kvcache_cpu": attend_to_latents,
    "cpu_attn_get_scheduler_metadata": new_attention_plans,
    "gather_block_table_cpu": gather_block_table,
    "compute_slot_mapping_cpu": compute_slot_mapping,
    "prepare_prefill_inputs_cpu": prepare_prefill_inputs,
    "prepare_pos_seq_lens_cpu": prepare_positions,
    "prepare_mrope_positions_cpu": prepare_mrope_positions,
    "combine_sampled_and_draft_tokens_cpu": feed_back_sampled_tokens,
    "post_update_cpu": record_step,
    "gumbel_sample_cpu": gumbel_sample,
    "apply_logit_bias_cpu": apply_logit_bias,
    "get_prompt_logprobs_token_ids_cpu": next_prompt_tokens,
}

"""Log-probabilities of chosen tokens and of their likeliest alternatives, on any device."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lorafleet_deployments.protocol import Token


class Logprobs(NamedTuple):
    """Each row's chosen token in its first column, and then the likeliest, by rank."""

    ids: Tensor
    values: Tensor

    def tokens(self, num_alternatives: Iterable[int]) -> Iterator[Token]:
        """Return each row's token, with that many alternatives. This waits for the device."""
        rows = zip(self.ids.tolist(), self.values.tolist(), num_alternatives, strict=True)
        for (token_id, *ids), (logprob, *values), count in rows:
            yield Token(token_id, logprob, tuple(zip(ids[:count], values[:count], strict=True)))


def compute_logprobs(logits: Tensor, token_ids: Tensor, num_alternatives: int) -> Logprobs:
    """Rank [rows, vocabulary] logits. Of equally likely tokens, the lower id comes first."""
    top_ids = logits.topk(min(num_alternatives, logits.shape[1])).indices.sort().values
    ranking = logits.gather(1, top_ids).argsort(descending=True, stable=True)
    ids = torch.column_stack([token_ids, top_ids.gather(1, ranking)])
    return Logprobs(ids, logits.log_softmax(1).gather(1, ids))


def score_prompt(logits: Tensor, token_ids: Tensor, num_alternatives: int) -> list[Token]:
    """Return a prompt's tokens, which also have their ranks. This waits for the device."""
    ranks = (logits > logits.gather(1, token_ids[:, None].long())).sum(1) + 1
    logprobs = compute_logprobs(logits, token_ids, num_alternatives)
    tokens = logprobs.tokens([num_alternatives] * len(logits))
    return [replace(token, rank=rank) for token, rank in zip(tokens, ranks.tolist(), strict=True)]

"""What a request does to the model's logits before a token is drawn."""

import numpy as np

from lorafleet_deployments.engines.builtin.sampler import Logits
from lorafleet_deployments.engines.constraint import Constraint, Vocabulary
from lorafleet_deployments.engines.contract import Request, Sampling
from lorafleet_deployments.engines.json_schema import to_grammar


def is_steered(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
        or sampling.logit_bias
        or sampling.json_schema is not None
    )


class Steering:
    """One answer's schema, biases and penalties."""

    def __init__(self, request: Request, vocab_size: int, vocabulary: Vocabulary) -> None:
        """Blocks if the request has a schema."""
        self._sampling = request.sampling
        biases = dict(request.sampling.logit_bias)
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._is_seen = np.zeros(vocab_size, np.bool_)  # in the prompt or the answer
        self._is_seen[list(request.prompt)] = True
        self._counts = np.zeros(vocab_size, np.float32)  # in the answer
        self._constraint: Constraint | None = None
        if (schema := request.sampling.json_schema) is not None:
            grammar, tags = to_grammar(schema, self._sampling.reasoning), self._sampling.tag_tokens
            self._constraint = vocabulary.constrain(grammar, request.stop_token_ids, tags)
        for token_id in request.generated:
            self.advance(token_id)
        if self._constraint:
            self._constraint.allowed(vocab_size)  # the first costs most, and is kept

    def apply(self, logits: Logits) -> Logits:
        """Returns a copy. Raises InvalidRequestError if the schema cannot go on."""
        sampling, logits = self._sampling, logits.copy()
        logits[self._biased] += self._biases

        seen = np.flatnonzero(self._is_seen)
        values, counts, penalty = logits[seen], self._counts[seen], sampling.repetition_penalty
        values = np.where(values > 0, values / penalty, values * penalty)
        values -= sampling.frequency_penalty * counts + sampling.presence_penalty * np.sign(counts)
        logits[seen] = values

        if self._constraint:
            logits[~self._constraint.allowed(len(logits))] = -np.inf
        return logits

    def advance(self, token_id: int) -> None:
        self._is_seen[token_id] = True
        self._counts[token_id] += 1
        if self._constraint:
            self._constraint.advance(token_id)

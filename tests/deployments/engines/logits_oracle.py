"""What sampling options and a schema must do to PEFT's logits. None of it uses llguidance."""

import json
from collections import Counter

import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.deployments.engines.harness import IS_16_BIT, TOLERANCE, ids
from tests.models import VOCAB_SIZE, make_tokenizer

TOKENIZER = make_tokenizer()
END, START = TOKENIZER.convert_tokens_to_ids(["<|end|>", "<|start|>"])
NEAR_TIE = 0.5 if IS_16_BIT else TOLERANCE  # logits this close may be swapped by rounding

# A forced tool call. It has few enough values to list them all.
TOOL_CALL = json.dumps(
    {
        "anyOf": [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": {"enum": arguments}},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for name, arguments in [("an", [1, 12, True]), ("at", ["<|end|>", "oh"])]
        ]
    }
)
TOOL_CALLS = {
    f'{{"name":{a}"{name}",{b}"arguments":{c}{argument}}}'
    for name, arguments in [("an", ["1", "12", "true"]), ("at", ['"<|end|>"', '"oh"'])]
    for argument in arguments
    for a in ("", " ")
    for b in ("", " ")
    for c in ("", " ")
}
_SPELLINGS = {i: TOKENIZER.decode([i]) for i in range(VOCAB_SIZE) if i not in (END, START)}


def _allowed(texts, answer, stop_ids):
    so_far = TOKENIZER.decode(answer)
    rests = [text.removeprefix(so_far) for text in texts if text.startswith(so_far)]
    going_on = {i for i, piece in _SPELLINGS.items() if any(r.startswith(piece) for r in rests)}
    return sorted(going_on - stop_ids | (stop_ids if "" in rests else set()))


@torch.inference_mode()
def _processed_rows(tokens, model, request, texts):
    """Returns PEFT's logits for each token, after biases, penalties, the schema and min_tokens."""
    sampling, answer = request.sampling, ids(tokens)
    rows = model(torch.tensor([[*request.prompt, *answer[:-1]]])).logits[0, -len(answer) :]
    repetition = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    for n, logits in enumerate(rows):
        for token_id, bias in sampling.logit_bias:
            logits[token_id] += bias
        [logits] = repetition(torch.tensor([[*request.prompt, *answer[:n]]]), logits[None])
        for token_id, count in Counter(answer[:n]).items():
            logits[token_id] -= count * sampling.frequency_penalty + sampling.presence_penalty
        if texts:
            allowed = _allowed(texts, answer[:n], request.stop_token_ids)
            logits[sorted({*range(len(logits))} - {*allowed})] = -torch.inf
        if n < sampling.min_tokens:
            logits[sorted(request.stop_token_ids)] = -torch.inf
        rows[n] = logits
    return rows


def assert_processed(tokens, model, request, texts=None):
    """Each token is the greedy choice. `texts` is all that the request's schema allows."""
    for n, logits in enumerate(_processed_rows(tokens, model, request, texts)):
        assert logits.max() - logits[tokens[n].id] <= NEAR_TIE, f"Token {n} is not the best."


def assert_processed_logprobs(tokens, model, request, texts=None):
    """Each token has the log-probabilities that transformers' own processors give."""
    sampling, rows = request.sampling, _processed_rows(tokens, model, request, texts)
    if sampling.temperature:
        warpers = [
            TemperatureLogitsWarper(float(sampling.temperature)),
            MinPLogitsWarper(sampling.min_p),
            TopKLogitsWarper(sampling.top_k or VOCAB_SIZE),
            TopPLogitsWarper(sampling.top_p),
        ]
        rows = LogitsProcessorList(warpers)(None, rows)
    for token, expected in zip(tokens, rows.log_softmax(1), strict=True):
        named, found = zip((token.id, token.logprob), *token.top, strict=True)
        best = expected.topk(sampling.logprobs).values
        torch.testing.assert_close(torch.tensor(found), expected[[*named]], atol=NEAR_TIE, rtol=0)
        torch.testing.assert_close(torch.tensor(found[1:]), best, atol=NEAR_TIE, rtol=0)

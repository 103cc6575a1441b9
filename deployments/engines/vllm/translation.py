"""Requests into vLLM's terms, and its outputs into ours."""

import math
from typing import Any

from deployments.engines.contract import Output, Request, Token
from lorafleet.errors import InvalidRequestError, LorafleetError

MAX_TEMPERATURE = 2.0  # vLLM's limit
GREEDY_BELOW = 1e-5  # vLLM would raise such a temperature to 0.01


def check_request(request: Request, vocab_size: int, context_length: int) -> None:
    # Callers check these too, but an id that slipped through would end the engine.
    tokens = request.prompt + request.generated
    if not request.prompt or not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise InvalidRequestError("A prompt must be one or more ids from the vocabulary.")
    if not len(tokens) < len(request.prompt) + request.max_tokens <= context_length:
        raise InvalidRequestError("max_tokens must leave a token to make, and fit the context.")
    if request.sampling.temperature > MAX_TEMPERATURE:
        raise InvalidRequestError(f"temperature must be {MAX_TEMPERATURE:g} or less on this model.")


def to_prompt(request: Request) -> Any:
    from vllm.inputs.engine import tokens_input

    # Without a salt, a fast reply would tell one tenant what another has asked the base model.
    salt = f"tenant:{request.tenant}"
    return tokens_input([*request.prompt, *request.generated], cache_salt=salt)


def to_sampling_params(request: Request, vocab_size: int) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = request.sampling
    return SamplingParams(
        max_tokens=request.max_tokens - len(request.generated),
        temperature=sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0,
        top_k=min(sampling.top_k or 0, vocab_size),
        top_p=sampling.top_p,
        seed=sampling.seed % 2**63,  # to vLLM, -1 means no seed
        logprobs=sampling.logprobs or 0,  # always, since nothing else shows a NaN
        stop_token_ids=sorted(request.stop_token_ids),
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
    )


def to_output(completion: Any, num_alternatives: int | None) -> Output:
    if completion.finish_reason not in (None, "stop", "length"):
        raise LorafleetError(f"vLLM ended the request: {completion.finish_reason}.")
    tokens = tuple(
        _to_token(token_id, logprobs, num_alternatives)
        for token_id, logprobs in zip(completion.token_ids, completion.logprobs or (), strict=True)
    )
    return Output(tokens, completion.finish_reason)


def _to_token(token_id: int, logprobs: dict[int, Any], num_alternatives: int | None) -> Token:
    logprob = logprobs[token_id].logprob
    if not math.isfinite(logprob):
        raise LorafleetError(
            "The model's output is not finite: its weights overflow this pool's dtype on this "
            "prompt. Check the adapter's scale."
        )
    if num_alternatives is None:
        return Token(token_id)
    # vLLM adds the chosen token to the alternatives, even when it is not one of the likeliest.
    ranked = sorted(logprobs.items(), key=lambda item: (-item[1].logprob, item[1].rank))
    return Token(token_id, logprob, tuple((i, p.logprob) for i, p in ranked[:num_alternatives]))

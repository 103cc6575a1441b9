"""Translates requests into vLLM's terms, and its outputs into ours.

A new sampling option is passed on in `to_sampling_params`, and refused in `why_not_sample` wherever
vLLM cannot honour it. Gateways import this, so it must not import torch or vLLM at the top.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile
from typing import Any

from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.protocol import (
    EngineOutput,
    EngineRequest,
    LoraTarget,
    SamplingParams,
    Token,
)

MAX_TEMPERATURE = 2.0
LEAST_TEMPERATURE = 0.01  # vLLM raises a lower one to this
GREEDY_BELOW = 1e-5
NOT_FINITE = (
    "The model's output is not finite: its weights overflow this pool's dtype on this prompt. "
    "Check the adapter's scale."
)


class NonFiniteError(LorafleetError):
    """A request's logits held NaN."""


def check_sampling(sampling: SamplingParams, device: str, lora_on: Collection[LoraTarget]) -> None:
    """Reject options that vLLM cannot honour in a pool."""
    if reason := why_not_sample(sampling, device, lora_on):
        raise InvalidRequestError(reason)


def why_not_sample(
    sampling: SamplingParams, device: str, lora_on: Collection[LoraTarget]
) -> str | None:
    """Return why vLLM cannot honour these options, or None. Gateways then route elsewhere."""
    if sampling.temperature > MAX_TEMPERATURE:
        return f"temperature must be {MAX_TEMPERATURE:g} or less on this model."
    if sampling.reports_processed and 0 < sampling.temperature < LEAST_TEMPERATURE:
        return (
            f"With processed_logprobs, temperature must be 0, or {LEAST_TEMPERATURE:g} or more, "
            "on this model."
        )
    if sampling.prompt_logprobs is not None and "head" in lora_on:
        # vLLM knows which adapter a row of logits is for only if a token is sampled from it.
        return (
            "This model's pool has head in its lora_on, so it cannot give a prompt's "
            "log-probabilities. Send the request without, or add a pool without that setting."
        )
    if device == "hpu" and (names := _unsupported_on_gaudi(sampling)):
        return (
            f"This model runs on Intel Gaudi, which does not support {' or '.join(names)}. "
            "Send the request without."
        )
    return None


def _unsupported_on_gaudi(sampling: SamplingParams) -> list[str]:
    """Name the options in use that vllm-gaudi accepts without complaint, and gets wrong.

    Every entry is inferred from its source. None has run on a Gaudi.
    """
    is_used = {
        # Its batch never tells the logits processors of a request.
        "logit_bias": bool(sampling.logit_bias),
        # The source makes min-p a logits processor too. So it should be ignored in the same way,
        # but that is an inference which has never run on a Gaudi.
        "min_p": sampling.min_p != 0,
        "min_tokens": sampling.min_tokens != 0,  # likewise
        # Scheduling asynchronously, its worker keeps no record of the answer's tokens.
        "presence_penalty": sampling.presence_penalty != 0,
        "frequency_penalty": sampling.frequency_penalty != 0,
        "repetition_penalty": sampling.repetition_penalty != 1,
        # A step with a schema in it can sample each row with another request's settings.
        "a JSON schema, a forced call or a strict tool": sampling.json_schema is not None,
        "structured_outputs": sampling.grammar is not None,
        # A prompt that sits out a step loses those that it has, and gets stray values instead.
        "a prompt's log-probabilities": sampling.prompt_logprobs is not None,
        # Its worker has another sampler than the one that `logprobs.py` wraps.
        "processed_logprobs": sampling.reports_processed,
    }
    return [name for name in is_used if is_used[name]]


def to_prompt(request: EngineRequest, cache_epoch: int) -> Any:
    """Return vLLM's prompt for a request, which finds only what was cached in the same epoch."""
    from vllm.inputs.engine import tokens_input

    # Without a salt, a fast reply would tell one tenant what another has asked the base model.
    salt = f"{cache_epoch}:tenant:{request.cache_scope}"
    as_prompt, _ = _split_generated(request)
    return tokens_input([*request.prompt, *as_prompt], cache_salt=salt)


def to_sampling_params(request: EngineRequest, vocab_size: int, structured_outputs: Any) -> Any:
    """Return vLLM's SamplingParams for a request."""
    from vllm.sampling_params import RequestOutputKind
    from vllm.sampling_params import SamplingParams as VllmSamplingParams

    sampling = request.sampling
    as_prompt, as_output = _split_generated(request)
    return VllmSamplingParams(
        max_tokens=request.max_tokens - len(as_prompt),
        min_tokens=max(min(sampling.min_tokens, request.max_tokens) - len(as_prompt), 0),
        temperature=sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0,
        top_k=min(sampling.top_k or 0, vocab_size),
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        seed=sampling.seed % 2**63,  # to vLLM, -1 means no seed
        logprobs=sampling.logprobs or 0,  # always, since nothing else shows a NaN
        prompt_logprobs=sampling.prompt_logprobs,  # vLLM then reads nothing from its prefix cache
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=dict(sampling.logit_bias) or None,
        structured_outputs=structured_outputs,
        # A model's configuration may name one outside its vocabulary, which vLLM would refuse.
        stop_token_ids=sorted(i for i in request.stop_token_ids if 0 <= i < vocab_size),
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        # For our code in vLLM's processes, which reads them with the functions below.
        extra_args={
            "tenant": request.tenant,
            "weight": request.weight,
            "is_background": request.is_background,
            "output": [*as_output],
            "reports_processed": sampling.reports_processed,
        },
    )


def _split_generated(request: EngineRequest) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return a resumed request's earlier tokens as (more prompt, vLLM's own output). One is empty.

    They are output only if a penalty must tell them from the prompt.
    """
    if request.sampling.presence_penalty or request.sampling.frequency_penalty:
        return (), request.generated
    return request.generated, ()


def read_share(vllm_request: Any) -> Share:
    """Return the share of a request in vLLM's core."""
    extra_args = vllm_request.sampling_params.extra_args
    return Share(*(extra_args[name] for name in Share._fields))


def reports_processed(vllm_params: Any) -> bool:
    """Return whether a worker must report a request's log-probabilities after its options."""
    return bool(vllm_params.extra_args["reports_processed"])


def pop_earlier_output(vllm_request: Any) -> list[int]:
    """Take the tokens that vLLM's core must treat as a request's own output so far."""
    output: list[int] = vllm_request.sampling_params.extra_args.pop("output")
    return output


def withhold_only_own_stops(vllm_request: Any) -> None:
    """Keep min_tokens from ruling out the base's end token where that does not end the answer."""
    params = vllm_request.sampling_params
    params.all_stop_token_ids.intersection_update(params.stop_token_ids)


def to_output(result: Any, request: EngineRequest, is_first: bool) -> EngineOutput:
    """Translate one of vLLM's RequestOutputs up to its first NaN, or raise its error."""
    completion, sampling = result.outputs[0], request.sampling
    pairs = zip(completion.token_ids, completion.logprobs or (), strict=True)
    finite = takewhile(lambda pair: _is_finite(*pair), pairs)
    tokens = tuple(_to_token(*pair, sampling.logprobs) for pair in finite)
    finish_reason = completion.finish_reason if len(tokens) == len(completion.token_ids) else None
    if completion.finish_reason == "error" and sampling.is_constrained:
        from lorafleet_deployments.engines.grammar import GRAMMAR_FAILED  # it imports transformers

        raise InvalidRequestError(GRAMMAR_FAILED)
    if completion.finish_reason not in (None, "stop", "length"):
        raise LorafleetError(f"vLLM ended the request: {completion.finish_reason}.")
    if not is_first:
        return EngineOutput(tokens, finish_reason)
    prompt = () if sampling.prompt_logprobs is None else _to_prompt_logprobs(result, request)
    return EngineOutput(tokens, finish_reason, prompt, result.num_cached_tokens or 0)


def _to_prompt_logprobs(result: Any, request: EngineRequest) -> tuple[Token, ...]:
    if len(result.prompt_logprobs or ()) != request.num_input_tokens:
        raise LorafleetError("vLLM left out some of the prompt's log-probabilities. Try again.")
    first, *rest = request.prompt
    pairs = zip(rest, result.prompt_logprobs[1:], strict=False)  # leaves out what was generated
    count = request.sampling.prompt_logprobs
    return Token(first), *(replace(_to_token(i, p, count), rank=p[i].rank) for i, p in pairs)


def _is_finite(token_id: int, logprobs: dict[int, Any]) -> bool:
    return math.isfinite(logprobs[token_id].logprob)


def _to_token(token_id: int, logprobs: dict[int, Any], num_alternatives: int | None) -> Token:
    if not _is_finite(token_id, logprobs):
        raise NonFiniteError(NOT_FINITE)
    if num_alternatives is None:
        return Token(token_id)
    # vLLM adds the chosen token to the alternatives, even when it is not one of the likeliest.
    ranked = sorted(logprobs.items(), key=lambda item: (-item[1].logprob, item[1].rank))
    top = tuple((i, p.logprob) for i, p in ranked[:num_alternatives])
    return Token(token_id, logprobs[token_id].logprob, top)

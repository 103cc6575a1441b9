"""Requests into vLLM's terms, and its outputs into ours."""

import math
from typing import Any

from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet_deployments.engines import checks
from lorafleet_deployments.engines.constraint import CANNOT_GO_ON
from lorafleet_deployments.engines.contract import EngineSettings, Output, Request, Token
from lorafleet_deployments.engines.vllm import notes
from lorafleet_deployments.engines.vllm.sampling_limits import why_not_sample

GREEDY_BELOW = 1e-5  # vLLM would raise such a temperature to 0.01


def check_request(request: Request, vocab_size: int, settings: EngineSettings) -> None:
    checks.check_request(request, vocab_size, settings.context_length)
    if reason := why_not_sample(request.sampling, settings.device):
        raise InvalidRequestError(reason)


def to_prompt(request: Request) -> Any:
    from vllm.inputs.engine import tokens_input

    # Without a salt, a fast reply would tell one tenant what another has asked the base model.
    salt = f"tenant:{request.tenant}"
    return tokens_input([*request.prompt, *_as_prompt(request)], cache_salt=salt)


def to_sampling_params(request: Request, vocab_size: int, structured_outputs: Any) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    sampling = request.sampling
    return SamplingParams(
        max_tokens=request.max_tokens - len(_as_prompt(request)),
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
        # A model's configuration may name one that it cannot make, which vLLM would refuse.
        stop_token_ids=sorted(i for i in request.stop_token_ids if 0 <= i < vocab_size),
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args=notes.write(request),
    )


def to_output(result: Any, request: Request, is_first: bool) -> Output:
    completion, sampling = result.outputs[0], request.sampling
    tokens = tuple(
        _to_token(token_id, logprobs, sampling.logprobs)
        for token_id, logprobs in zip(completion.token_ids, completion.logprobs or (), strict=True)
    )
    if completion.finish_reason == "error" and sampling.json_schema is not None:
        raise InvalidRequestError(CANNOT_GO_ON)
    if completion.finish_reason not in (None, "stop", "length"):
        raise LorafleetError(f"vLLM ended the request: {completion.finish_reason}.")
    if not is_first or sampling.prompt_logprobs is None:
        return Output(tokens, completion.finish_reason)
    return Output(tokens, completion.finish_reason, _to_prompt_tokens(result, request))


def _as_prompt(request: Request) -> tuple[int, ...]:
    return () if notes.as_output(request) else request.generated


def _to_prompt_tokens(result: Any, request: Request) -> tuple[Token, ...]:
    if len(result.prompt_logprobs or ()) != request.num_given:
        raise LorafleetError("vLLM left out some of the prompt's log-probabilities. Try again.")
    first, *rest = request.prompt
    pairs = zip(rest, result.prompt_logprobs[1:], strict=False)  # leaves out what was generated
    return Token(first), *(_to_token(*pair, request.sampling.prompt_logprobs) for pair in pairs)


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

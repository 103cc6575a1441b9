"""Requests into vLLM's terms, and its outputs into ours."""

import math
from typing import Any

from lorafleet.errors import InvalidRequestError, LorafleetError
from lorafleet_deployments.engines import checks
from lorafleet_deployments.fairness.policy import Share
from lorafleet_deployments.protocol import (
    EngineOutput,
    EngineRequest,
    EngineSettings,
    SamplingParams,
    Token,
)

GREEDY_BELOW = 1e-5  # vLLM would raise such a temperature to 0.01


def check_request(request: EngineRequest, vocab_size: int, settings: EngineSettings) -> None:
    checks.check_request(request, vocab_size, settings.context_length)
    if reason := why_not_sample(request.sampling, settings.device):
        raise InvalidRequestError(reason)


def to_prompt(request: EngineRequest) -> Any:
    from vllm.inputs.engine import tokens_input

    # Without a salt, a fast reply would tell one tenant what another has asked the base model.
    salt = f"tenant:{request.tenant}"
    return tokens_input([*request.prompt, *_as_prompt(request)], cache_salt=salt)


def to_sampling_params(request: EngineRequest, vocab_size: int, structured_outputs: Any) -> Any:
    from vllm.sampling_params import RequestOutputKind
    from vllm.sampling_params import SamplingParams as VllmSamplingParams

    sampling = request.sampling
    return VllmSamplingParams(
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
        extra_args=_to_extra_args(request),
    )


def to_output(result: Any, request: EngineRequest, is_first: bool) -> EngineOutput:
    completion, sampling = result.outputs[0], request.sampling
    tokens = tuple(
        _to_token(token_id, logprobs, sampling.logprobs)
        for token_id, logprobs in zip(completion.token_ids, completion.logprobs or (), strict=True)
    )
    if completion.finish_reason == "error" and sampling.json_schema is not None:
        from lorafleet_deployments.engines.grammar import GRAMMAR_FAILED

        raise InvalidRequestError(GRAMMAR_FAILED)
    if completion.finish_reason not in (None, "stop", "length"):
        raise LorafleetError(f"vLLM ended the request: {completion.finish_reason}.")
    if not is_first or sampling.prompt_logprobs is None:
        return EngineOutput(tokens, completion.finish_reason)
    return EngineOutput(tokens, completion.finish_reason, _to_prompt_tokens(result, request))


def _as_prompt(request: EngineRequest) -> tuple[int, ...]:
    return () if as_output(request) else request.generated


def _to_prompt_tokens(result: Any, request: EngineRequest) -> tuple[Token, ...]:
    if len(result.prompt_logprobs or ()) != request.num_input_tokens:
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


# The options that vLLM cannot honour. Gateways ask too, and route such a request elsewhere.


MAX_TEMPERATURE = 2.0


def why_not_sample(sampling: SamplingParams, device: str) -> str | None:
    if sampling.temperature > MAX_TEMPERATURE:
        return f"temperature must be {MAX_TEMPERATURE:g} or less on this model."
    if device == "hpu" and (names := _wrong_on_gaudi(sampling)):
        return (
            f"This model runs on Intel Gaudi, which does not support {' or '.join(names)}. "
            "Send the request without."
        )
    return None


def _wrong_on_gaudi(sampling: SamplingParams) -> list[str]:
    """vllm-gaudi takes all of these without complaint."""
    asked = {
        # Its batch never tells the logits processors of a request.
        "logit_bias": bool(sampling.logit_bias),
        "min_p": sampling.min_p != 0,
        # Scheduling asynchronously, its worker keeps no record of the answer's tokens.
        "presence_penalty": sampling.presence_penalty != 0,
        "frequency_penalty": sampling.frequency_penalty != 0,
        "repetition_penalty": sampling.repetition_penalty != 1,
        # A step with a schema in it can sample each row with another request's settings.
        "a JSON schema or a forced tool call": sampling.json_schema is not None,
        # The head's LoRA mask does not fit a prompt's rows, and that ends vLLM.
        "a prompt's log-probabilities": sampling.prompt_logprobs is not None,
    }
    return [name for name, is_asked in asked.items() if is_asked]


# What our code in vLLM's core needs to know of a request. vLLM carries it as `extra_args`.


def _to_extra_args(request: EngineRequest) -> dict[str, Any]:
    return {"tenant": request.tenant, "weight": request.weight, "output": as_output(request)}


def as_output(request: EngineRequest) -> list[int]:
    """What was generated, if vLLM must take it for its own. Otherwise it extends the prompt."""
    sampling = request.sampling
    return [*request.generated] if sampling.presence_penalty or sampling.frequency_penalty else []


def read_share(vllm_request: Any) -> Share:
    notes = vllm_request.sampling_params.extra_args
    return Share(notes["tenant"], notes["weight"])


def take_output(vllm_request: Any) -> list[int]:
    output: list[int] = vllm_request.sampling_params.extra_args.pop("output")
    return output

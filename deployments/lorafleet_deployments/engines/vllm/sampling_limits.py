"""The options that vLLM cannot honour. Gateways ask too, and route such a request elsewhere."""

from lorafleet_deployments.engines.contract import Sampling

MAX_TEMPERATURE = 2.0


def why_not_sample(sampling: Sampling, device: str) -> str | None:
    if sampling.temperature > MAX_TEMPERATURE:
        return f"temperature must be {MAX_TEMPERATURE:g} or less on this model."
    if device == "hpu" and (names := _wrong_on_gaudi(sampling)):
        return (
            f"This model runs on Intel Gaudi, which does not support {' or '.join(names)}. "
            "Send the request without."
        )
    return None


def _wrong_on_gaudi(sampling: Sampling) -> list[str]:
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

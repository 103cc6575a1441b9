"""What no engine may be handed. Callers check it too, but one slip could stop every request."""

from lorafleet.errors import InvalidRequestError
from lorafleet_deployments.engines.contract import Request, Sampling

MAX_BIASES = 1024  # one more ends vLLM


def check_request(request: Request, vocab_size: int, context_length: int) -> None:
    tokens = request.prompt + request.generated
    if not request.prompt or not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise InvalidRequestError("A prompt must be one or more ids from the vocabulary.")
    if not len(tokens) < len(request.prompt) + request.max_tokens <= context_length:
        raise InvalidRequestError("max_tokens must leave a token to make, and fit the context.")
    _check_sampling(request.sampling, vocab_size)
    stops = request.stop_token_ids
    if request.sampling.json_schema is not None and not (
        stops and 0 <= min(stops) <= max(stops) < vocab_size
    ):
        raise InvalidRequestError(
            "An answer to a JSON schema ends with a stop token from the vocabulary. "
            "Turn ignore_eos off, or drop the schema."
        )


def _check_sampling(sampling: Sampling, vocab_size: int) -> None:
    if not (-2 <= sampling.presence_penalty <= 2 and -2 <= sampling.frequency_penalty <= 2):
        raise InvalidRequestError("presence_penalty and frequency_penalty must be from -2 to 2.")
    if not 1e-6 <= sampling.repetition_penalty <= 1e6:  # so that logits stay finite
        raise InvalidRequestError("repetition_penalty must be from 0.000001 to 1,000,000.")
    if not 0 <= sampling.min_p <= 1:
        raise InvalidRequestError("min_p must be from 0 to 1.")
    if not all(0 <= i < vocab_size for i, _ in sampling.tag_tokens):
        raise InvalidRequestError("The tags around reasoning must be in the vocabulary.")
    if len(sampling.logit_bias) > MAX_BIASES:
        raise InvalidRequestError(f"logit_bias must have {MAX_BIASES} entries or fewer.")
    if not all(0 <= i < vocab_size and -100 <= bias <= 100 for i, bias in sampling.logit_bias):
        raise InvalidRequestError(
            "logit_bias must give ids from the vocabulary biases from -100 to 100."
        )

"""Gives vLLM's `sampling_mask`: for each token, the candidates that it was drawn from.

They are its alternatives that no sampling option has ruled out, if `top_k` leaves no more than the
fleet reports.
"""

from lorafleet.errors import InvalidRequestError
from lorafleet.proxy.guard import Json

MAX_ALTERNATIVES = 20  # that the fleet reports
RULED_OUT = -9999  # the log-probability that stands for minus infinity


def with_all_candidates(body: Json) -> Json:
    """Returns a completion's body that asks for every candidate, or refuses one with too many."""
    if not (
        body["top_k"] in range(1, MAX_ALTERNATIVES + 1)
        and body["temperature"] != 0
        and body["logprobs_mode"] == "processed_logprobs"
    ):
        raise InvalidRequestError(
            f"With --return-sampling-mask, a request needs a top_k from 1 to {MAX_ALTERNATIVES}, "
            "a temperature above 0, and processed_logprobs.",
            param="sampling_params",
        )
    if body.get("logprobs", 0) not in range(MAX_ALTERNATIVES + 1):
        return body  # which the fleet refuses
    return body | {"logprobs": MAX_ALTERNATIVES}


def with_masks(reply: Json, body: Json) -> Json:
    """Returns the token route's reply with masks, and as many alternatives as `body` asks for."""
    return reply | {"choices": [_masked(each, body.get("logprobs")) for each in reply["choices"]]}


def _masked(choice: Json, alternatives: int | None) -> Json:
    tokens = choice["logprobs"]["content"] if choice["logprobs"] else []
    masks = [
        [each["token_id"] for each in token["top_logprobs"] if each["logprob"] > RULED_OUT]
        for token in tokens
    ]
    if alternatives is None:
        return choice | {"sampling_mask": masks, "logprobs": None}
    content = [_with_fewer(token, alternatives) for token in tokens]
    return choice | {"sampling_mask": masks, "logprobs": {"content": content}}


def _with_fewer(token: Json, alternatives: int) -> Json:
    """Keeps the likeliest alternatives, and the token itself."""
    kept = [
        each
        for rank, each in enumerate(token["top_logprobs"])
        if rank < alternatives or each["token_id"] == token["token_id"]
    ]
    return token | {"top_logprobs": kept}

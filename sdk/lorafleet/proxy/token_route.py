"""Translates vLLM's `/inference/v1/generate`, from token ids to token ids, into a completion."""

from lorafleet.errors import InvalidRequestError
from lorafleet.proxy.guard import Json

_CARRIED = ("model", "cache_salt", "priority")
_READ = ("token_ids", "sampling_params", "request_id", "return_token_ids", *_CARRIED)
_INSIDE_VLLM = ("output_kind", "detokenize")  # sampling options that change no token


def to_completion(body: Json) -> Json:
    """Returns the body for `/v1/completions`, which checks the sampling options."""
    for field, value in body.items():
        if value and field not in _READ and (field, value) != ("output_mode", "tokens"):
            raise InvalidRequestError(
                f"{field!r:.100} is not supported here. This route takes token ids and gives "
                "whole answers. To stream, use /v1/completions.",
                param=field,
            )
    prompt, options = body.get("token_ids"), body.get("sampling_params")
    if not (isinstance(prompt, list) and all(isinstance(each, int) for each in prompt)):
        raise InvalidRequestError("token_ids must be a list of integers.", param="token_ids")
    if not isinstance(options, dict):
        raise InvalidRequestError("sampling_params must be an object.", param="sampling_params")
    return {
        **{name: value for name, value in options.items() if name not in _INSIDE_VLLM},
        **{field: body.get(field) for field in _CARRIED},
        "prompt": prompt,
        "echo": False,
        "stream": False,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def from_completion(completion: Json, body: Json) -> Json:
    """Returns the reply to `body`."""
    choices = completion["choices"]
    return {
        "request_id": body.get("request_id") or completion["id"],
        **{field: completion[field] for field in ("model", "created", "usage", "served")},
        "output_mode": "tokens",
        "choices": list(map(_choice, choices)),
        "prompt_token_ids": body["token_ids"] if body.get("return_token_ids") else None,
        "prompt_logprobs": choices[0].get("prompt_logprobs"),
    }


def _choice(choice: Json) -> Json:
    logprobs = None
    if columns := choice["logprobs"]:
        rows = zip(
            columns["tokens"], columns["token_logprobs"], columns["top_logprobs"], strict=True
        )
        content = [
            _entry(token, logprob) | {"top_logprobs": [_entry(*each) for each in top.items()]}
            for token, logprob, top in rows
        ]
        logprobs = {"content": content}
    kept = {field: choice[field] for field in ("index", "token_ids", "finish_reason")}
    return kept | {"logprobs": logprobs}


def _entry(token: str, logprob: float) -> Json:
    """vLLM has `token_id` from 0.32 on, and `token` before."""
    return {"token_id": int(token.removeprefix("token_id:")), "token": token, "logprob": logprob}

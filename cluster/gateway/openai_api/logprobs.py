"""Log-probabilities, in the two shapes that OpenAI has for them."""

from cluster.gateway.request import Json
from lorafleet.v1 import inference_pb2 as pb


def chat_logprobs(part: pb.Generation) -> Json | None:
    content = [
        _entry(token) | {"top_logprobs": list(map(_entry, token.top))} for token in part.logprobs
    ]
    return {"content": content, "refusal": None} if content else None


def completion_logprobs(part: pb.Generation) -> Json | None:
    tokens = [*part.prompt_logprobs, *part.logprobs]
    if not tokens:
        return None
    logprobs: list[float | None] = [token.logprob for token in tokens]
    tops: list[Json | None] = list(map(_top, tokens))
    if part.prompt_logprobs:  # nothing comes before a prompt's first token
        logprobs[0] = tops[0] = None
    return {
        "tokens": list(map(_name, tokens)),
        "token_logprobs": logprobs,
        "top_logprobs": tops,
        "text_offset": [token.text_offset for token in tokens],
    }


def _entry(token: pb.TokenLogprob) -> Json:
    return {"token": _name(token), "logprob": token.logprob, "bytes": list(token.utf8)}


def _top(token: pb.TokenLogprob) -> Json:
    """With the chosen token too. The likeliest wins where two are spelt alike."""
    top: Json = {}
    for each in (*token.top, token):
        top.setdefault(_name(each), each.logprob)
    return top


def _name(token: pb.TokenLogprob) -> str:
    if token.text.encode() == token.utf8:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.utf8)  # part of a character

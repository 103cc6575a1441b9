"""Log-probabilities, in the two shapes that OpenAI has for them."""

from collections.abc import Callable

from lorafleet.v1 import inference_pb2 as pb
from lorafleet_cluster.gateway.openai_api.json_pieces import Batches, written
from lorafleet_cluster.gateway.request import Json
from lorafleet_cluster.gateway.text.parts import Part

NEED_CONTEXT = ("token_logprobs", "top_logprobs")  # so a prompt's first token has neither


def chat_logprobs(part: Part) -> Json | None:
    content = (list(map(_with_its_top, tokens)) for tokens in part.logprobs())
    return {"content": content, "refusal": None} if part.has_logprobs else None


class CompletionLogprobs:
    """Of one request. A prompt's are written once, however many answers repeat them."""

    def __init__(self) -> None:
        self._written: dict[tuple[str, bytes, bool], str] = {}

    def of(self, part: Part) -> Json | None:
        return {name: self._column(name, part) for name in COLUMNS} if part.has_logprobs else None

    def _column(self, name: str, part: Part) -> Batches:
        for number, block in enumerate(part.of_the_prompt):
            starts_blank = name in NEED_CONTEXT and not number
            if (key := (name, block, starts_blank)) not in self._written:
                values = list(map(COLUMNS[name], pb.Generation.FromString(block).prompt_logprobs))
                self._written[key] = written([None, *values[1:]] if starts_blank else values)
            yield self._written[key]
        for tokens in part.logprobs():
            yield list(map(COLUMNS[name], tokens))


def _with_its_top(token: pb.TokenLogprob) -> Json:
    return _entry(token) | {"top_logprobs": list(map(_entry, token.top))}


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


COLUMNS: dict[str, Callable[[pb.TokenLogprob], object]] = {
    "tokens": _name,
    "token_logprobs": lambda token: token.logprob,
    "top_logprobs": _top,
    "text_offset": lambda token: token.text_offset,
}
